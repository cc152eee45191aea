"""Class names and a vocabulary give the same model from the command, a project file and Python."""

from pathlib import Path

import numpy as np

import jax2tflite
from jax2tflite.cli import main
from tests.service.artifacts import TEXT_FILES, assert_has_text_files, text_classifier

PROJECT = """\
[models.a]
artifacts = "a.jaxexport"
task = "text_classification"
class_names = "labels.csv"
vocabulary = "."
parity = "off"
"""


def test_each_gives_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX2TFLITE_BACKEND", "direct")
    monkeypatch.delenv("JAX2TFLITE_SERVER", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name, content in {"a.jaxexport": text_classifier(), "jax2tflite.toml": PROJECT.encode(), **TEXT_FILES}.items():
        Path(name).write_bytes(content)
    flags = "--task text_classification --class-names labels.csv --vocabulary vocab.txt --parity off"
    assert (main(f"convert a.jaxexport -o a.tflite {flags}".split()), main(["build"])) == (0, 0)
    names = {"class_names": np.array(["bad", "good"]), "vocabulary": {"[SEP]": 2, "[UNK]": 0, "[CLS]": 1}}
    model = jax2tflite.convert("a.jaxexport", task="text_classification", parity="off", **names)

    assert_has_text_files(content := Path("a.tflite").read_bytes())
    assert content == Path("build/a.tflite").read_bytes() == model.path.read_bytes()
    assert model(*[np.int32([[2, 4, 0]])] * 3).tolist() == [[1, 2]]
