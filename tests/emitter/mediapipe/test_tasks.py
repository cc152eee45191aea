"""A small model of each task runs in MediaPipe itself, and a model that does not fit is refused with its remedy."""

import json
import subprocess
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.schemas import Options
from jax2tflite.schemas.problem import Refusal
from tests.support import export, rand

PYTHON = Path(__file__).parents[3] / ".tools/mediapipe/bin/python"
NAMES = ["tench, Tinca tinca", "café", "犬"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cat", "##s", "!"]
SENTENCE, IDS = "The cats purr!", np.int32([[2, 4, 5, 6, 1, 7, 3, 0, 0]])
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3), np.uint8)
IMAGE, SOUND, MASK = np.float32(PIXELS / 127.5 - 1), rand(1, 400) / 4, np.int32(IDS > 0)
SCALED = {"image_mean": 127.5, "image_std": 127.5}


def segment(image):
    return jax.nn.softmax(image @ rand(3, 3))


def embed(image):
    return (image @ rand(3, 16)).reshape(1, -1) @ (rand(768, 3) / 50)


def classify(image):
    return jax.nn.softmax(embed(image))


def two_heads(pixels):
    return classify(pixels / 127.5 - 1), classify(pixels / 255)[:, :2]


def listen(sound):
    return jax.nn.softmax(sound @ (rand(400, 3) / 5))


def read(attention_mask, token_type_ids, input_ids):
    vectors = jnp.asarray(rand(8, 3))[input_ids] + jnp.asarray(rand(2, 3))[token_type_ids]
    return (vectors * attention_mask[..., None]).sum(1)


def judge(ids, unused, mask):
    return jax.nn.softmax(read(mask, 0 * ids, ids) / 4)


def convert(folder, function, *args, names=None, shapes=None, **options):
    """The model's path and its report. `names` has a list for each output."""
    folder.mkdir(exist_ok=True)
    (folder / "f.jaxexport").write_bytes(export(function, *args, shapes=shapes))
    files = {"class_names": [folder / f"{number}.txt" for number, _ in enumerate(names or [])]}
    for path, each in zip(files["class_names"], names or []):
        path.write_text("\n".join(each), "utf-8")
    if options["task"].startswith("text"):
        files["vocabulary"] = folder / "vocab.txt"
        files["vocabulary"].write_text("\n".join(TOKENS))
    if "quantize" in options:
        np.savez(folder / "samples.npz", *args)
        files["samples"] = [folder / "samples.npz"]
    options = Options.parse({"backend": "direct", "parity": "off", **options})
    return folder / "f.tflite", emitter.convert(folder / "f.jaxexport", folder / "f.tflite", options, **files)


CASES = {
    "image": ("image_classification", classify, [IMAGE], {"names": [NAMES], **SCALED}),
    "int8": ("image_classification", classify, [IMAGE], {"names": [NAMES], "quantize": "int8", **SCALED}),
    "bytes": ("image_classification", two_heads, [PIXELS], {"names": [NAMES, ["a", "b"]]}),
    "embedding": ("image_embedding", embed, [IMAGE], SCALED),
    "masks": ("image_segmentation", segment, [IMAGE], {"names": [NAMES], **SCALED}),
    "audio": ("audio_classification", listen, [SOUND], {"names": [NAMES], "sample_rate": 8000}),
    "text": ("text_classification", judge, [IDS, IDS, MASK], {"names": [NAMES], "parity": "enforce", "backend": "tf"}),
    "sentence": ("text_embedding", read, [MASK, 0 * IDS, IDS], {}),
    "any_length": ("text_embedding", read, [MASK, 0 * IDS, IDS], {"shapes": ["1, t"] * 3}),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """What MediaPipe gives for each case. It sends usage metrics, so it runs without a network."""
    if not PYTHON.exists():
        pytest.skip("needs MediaPipe: run .ci/install-mediapipe")
    given, requests = {"image": PIXELS[0].tolist(), "audio": [*SOUND[0].tolist()] * 2, "text": SENTENCE}, {}
    for name, (task, function, args, options) in CASES.items():
        path, report = convert(tmp_path_factory.mktemp(name), function, *args, task=task, **options)
        assert report.verdict == ("pass" if "parity" in options else "off"), report.summary
        requests[name] = (task, str(path), given[task.partition("_")[0]])
    command = ["unshare", "--map-root-user", "--net", PYTHON, Path(__file__).with_name("run_tasks.py")]
    run = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def named(scores, names=NAMES, tolerance=1e-4):
    return pytest.approx(dict(zip(names, scores[0].tolist())), abs=tolerance)


def test_images(found):
    assert found["image"]["result"] == [named(classify(IMAGE))]
    assert found["int8"]["result"] == [named(classify(IMAGE), tolerance=0.02)]
    assert found["bytes"]["result"] == [named(x, names) for x, names in zip(two_heads(PIXELS), (NAMES, "ab"))]
    np.testing.assert_allclose(found["embedding"]["result"], embed(IMAGE)[0], atol=1e-4)
    assert found["masks"]["result"] == [NAMES, segment(IMAGE)[0].argmax(-1).tolist()]


def test_audio(found):
    assert found["audio"]["result"] == [[named(listen(SOUND))]] * 2


def test_text(found):
    assert found["text"]["result"] == [named(judge(IDS, IDS, MASK))]
    for name in ("sentence", "any_length"):
        np.testing.assert_allclose(found[name]["result"], read(MASK, 0 * IDS, IDS)[0], atol=1e-5)


def test_the_published_schema_reads_the_metadata(found):
    (image,), (sound,) = (
        found[x]["metadata"]["subgraphMetadata"][0]["inputTensorMetadata"] for x in ("masks", "audio")
    )
    assert image["processUnits"] == [{"optionsType": 1, "options": {"mean": [127.5], "std": [127.5]}}]
    assert sound["content"]["contentProperties"] == {"sampleRate": 8000, "channels": 1}
    (masks,) = found["masks"]["metadata"]["subgraphMetadata"][0]["outputTensorMetadata"]
    assert (masks["content"]["range"], masks["associatedFiles"][0]["name"]) == ({"min": 1, "max": 2}, "labels.txt")
    assert found["masks"]["metadata"]["minParserVersion"] == "1.5.0"


def test_the_bytes_are_reproducible(tmp_path):
    saved = (NAMES, [f"\N{BYTE ORDER MARK}{NAMES[0]}\r", *NAMES[1:], "", ""])
    first, second = (
        convert(tmp_path / f"{n}", classify, IMAGE, task="image_classification", names=[x], **SCALED)[0]
        for n, x in enumerate(saved)
    )
    assert first.read_bytes() == second.read_bytes()
    assert [(x.filename, x.date_time[0]) for x in zipfile.ZipFile(first).infolist()] == [("labels.txt", 1980)]


def test_notes_name_missing_names_and_samples_of_another_range(tmp_path):
    options = {"task": "image_classification", "quantize": "int8_weights", "image_mean": 0, "image_std": 255}
    notes = " ".join(convert(tmp_path, classify, IMAGE, **options)[1].notes)
    assert "no names" in notes and "pixels from 0 to 1, but the samples run from -" in notes


def looping(image):
    return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, embed(image))


@pytest.mark.parametrize(
    ("task", "function", "args", "options", "message"),
    [
        ("image_embedding", embed, [IMAGE], {}, "Pass both on that scale"),
        ("image_embedding", embed, [IMAGE], {"image_mean": 0.5, "image_std": 0.5}, "Pass both on that scale"),
        ("image_embedding", embed, [IMAGE], {"image_mean": "123.7,116.3,103.5"}, "Normalize each channel in the"),
        ("image_embedding", embed, [PIXELS], SCALED, "pixels as they are"),
        ("image_embedding", embed, [IMAGE], {"names": [NAMES], **SCALED}, "`class_names` has no effect"),
        ("image_embedding", embed, [IMAGE], {"quantize": "int8", "quantize_io": "integer"}, "Leave `quantize_io` out"),
        ("image_embedding", embed, [IMAGE], {"format": "c_header"}, "`task` has no effect without format=tflite"),
        ("image_embedding", looping, [IMAGE], SCALED, r"(?s)test_tasks.py.*loop or a branch|loop or a.*test_tasks.py"),
        ("image_embedding", jnp.add, [IMAGE, IMAGE], SCALED, "one input"),
        ("image_embedding", jnp.sin, [rand(1, 3, 8, 8)], SCALED, r"\[1, height, width, 3\]"),
        ("image_segmentation", segment, [IMAGE], {"shapes": ["b, ..."], **SCALED}, "Pass `dims=b=1`"),
        ("image_segmentation", lambda x: x.argmax(-1), [IMAGE], SCALED, r"\[1, height, width, classes\]"),
        ("image_classification", classify, [IMAGE], {"names": [["a", "b"]], **SCALED}, "2 names.* has 3 classes"),
        ("image_classification", two_heads, [PIXELS], {"names": [NAMES]}, "one for each output"),
        ("audio_classification", listen, [SOUND], {}, "`sample_rate`"),
        ("text_embedding", lambda a, b, c: read(a, b, c), [IDS] * 3, {}, "tells apart by name"),
        ("text_embedding", lambda ids: read(ids, ids, ids), [IDS], {}, "Take all three"),
        ("text_embedding", judge, [IDS, IDS, MASK > 0], {}, "input mask as int32"),
    ],
)
def test_a_misfit_is_refused_with_its_remedy(tmp_path, task, function, args, options, message):
    with pytest.raises(Refusal, match=message):
        convert(tmp_path, function, *args, task=task, **options)
