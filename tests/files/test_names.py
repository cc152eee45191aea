"""Class names and vocabularies, as people save them."""

import json

import pytest

from jax2tflite.files.folders import files_of
from jax2tflite.files.names import read_class_names, read_vocabulary
from jax2tflite.schemas.problem import Refusal

NAMES = ["tench, Tinca", "café", "1 star"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", '"', "#", "##é", "a\N{LINE SEPARATOR}b"]


def saved(folder, content):
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    (path := folder / "file").write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        "tench, Tinca\ncafé\n1 star",
        "\N{BYTE ORDER MARK}tench, Tinca \r\n\r\ncafé\r\n1 star\r\n\r\n",
        'label\n"tench, Tinca"\ncafé\n1 star\n',
        'index,mid,display_name\n1,/m/1,café\n0,/m/0,"tench, Tinca"\n2,/m/2,1 star\n,,\n',
        "Class Name;Label\ncafé;1\ntench, Tinca;0\n1 star;2\n",
        'sep=;\nid;name\n0;"tench,\nTinca"\n1;café\n2;1 star',
        "0: tench, Tinca\n2: 1 star\n1: café\n",
        '0,"tench, Tinca"\n1,café\n2,1 star\n',
        '"tench, Tinca", café, 1 star',
        NAMES,
        {"architectures": [], "id2label": {"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]}},
        {str(i): [f"n0{i}", name] for i, name in enumerate(NAMES)},
        {NAMES[1]: 1, NAMES[2]: 2, NAMES[0]: 0},
    ],
)
def test_class_names(tmp_path, content):
    assert read_class_names(saved(tmp_path, content), 3, "y") == NAMES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("background\na\nb\nc", "4 names, from 'background' to 'c', and y has 3"),
        ("", "0 names"),
        ("a\nb\nc".encode("utf-16"), "not text in UTF-8"),
        ("id,name\n1,a\n2,b\n3,c", "index 1 where 0 belongs"),
        ("id,name\n0,a\n1,b,c\n2,d", "header's columns"),
        ("{0: 'a', 1: 'b', 2: 'c'}", "not valid JSON"),
        ({"hidden_size": 1.5}, "no list of names"),
        (["a", "", "c"], "entry 2 is empty"),
    ],
)
def test_class_names_that_are_refused(tmp_path, content, message):
    with pytest.raises(Refusal, match=message):
        read_class_names(saved(tmp_path, content), 3, "y")


INDICES = {token: TOKENS.index(token) for token in sorted(TOKENS)}


@pytest.mark.parametrize(
    "content", ["\r\n".join([*TOKENS, "", ""]), TOKENS, INDICES, {"model": {"type": "WordPiece", "vocab": INDICES}}]
)
def test_a_vocabulary(tmp_path, content):
    assert read_vocabulary(saved(tmp_path, content)) == TOKENS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n".join(["", *TOKENS]), "entry 1 is empty"),  # MediaPipe would skip the line, and shift every ID
        ([*TOKENS, "Paris"], "lowercases"),
        ("<s>\n</s>", r"lacks \[CLS\]"),
        ({"model": {"type": "BPE"}}, "only WordPiece"),
    ],
)
def test_a_vocabulary_that_is_refused(tmp_path, content, message):
    with pytest.raises(Refusal, match=message):
        read_vocabulary(saved(tmp_path, content))


def test_a_folder_stands_for_the_file_that_is_named_so(tmp_path):
    for name in ("config.json", "tokenizer.json", "classifier_vocab.txt", "labels.npy", "._labels.txt"):
        (tmp_path / name).touch()
    assert files_of("class_names", tmp_path) == [tmp_path / "config.json"]
    assert files_of("vocabulary", tmp_path) == [tmp_path / "classifier_vocab.txt"]
    (tmp_path / "Labels.TXT").touch()
    assert files_of("class_names", tmp_path) == [tmp_path / "Labels.TXT"]
    (tmp_path / "classes.csv").touch()
    with pytest.raises(Refusal, match="several files"):
        files_of("class_names", tmp_path)
