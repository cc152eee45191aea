"""Convert to a format other than .tflite, and run the result as a user would, without the parity check's code."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow as tf

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from tests.support import as_array, assert_matches, export

ROOT = Path(__file__).parents[3]
TFJS = Path(os.environ.get("JAX2TFLITE_TFJS", ROOT / ".tools/tfjs"))


def needs_tfjs():
    if not (shutil.which("node") and (TFJS / "node_modules/@tensorflow/tfjs").exists()):
        pytest.skip("needs Node and TF.js: run .ci/install-formats")


class Converted:
    """`artifacts` is one serialized artifact, or several by signature."""

    def __init__(self, folder, artifacts, format, *, weights=None, **options):
        folder.mkdir(exist_ok=True)
        named = artifacts if isinstance(artifacts, dict) else {"serving_default": artifacts}
        paths = {name: folder / f"{name}.jaxexport" for name in named}
        for name, path in paths.items():
            path.write_bytes(named[name])
        self.file, self.folder = folder / f"{format}.model", folder / format
        options = Options(**{"format": format, "parity": "off", **options})
        self.report = emitter.convert(paths, self.file, options, weights=weights)
        if zipfile.is_zipfile(self.file):
            shutil.unpack_archive(self.file, self.folder, "zip")


def in_saved_model(model, samples):
    loaded = tf.saved_model.load(model.folder)
    results = (loaded.signatures["serving_default"](**jax.tree.map(tf.constant, sample)) for sample in samples)
    return [{name: x.numpy() for name, x in result.items()} for result in results]


def in_tf2onnx(model, samples):
    from tf2onnx import convert

    path = str(model.folder / "model.onnx")
    with mock.patch.object(sys, "argv", ["", "--saved-model", str(model.folder), "--opset", "18", "--output", path]):
        convert.main()
    return _in_onnx_runtime(path, samples)


def in_onnx(model, samples):
    import onnx

    onnx.checker.check_model(model.file, full_check=True)
    return _in_onnx_runtime(model.file, samples)


def _in_onnx_runtime(path, samples):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return [dict(zip((x.name for x in session.get_outputs()), session.run(None, sample))) for sample in samples]


def in_tfjs(model, samples):
    needs_tfjs()
    given = jax.tree.map(lambda x: [x.ravel().tolist(), x.shape, x.dtype.name], samples)
    command = ["node", Path(__file__).with_name("predict.js"), model.folder]
    environment = {**os.environ, "NODE_PATH": str(TFJS / "node_modules")}
    run = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    return [
        {name: np.array(values, float).astype(dtype).reshape(shape) for name, (values, shape, dtype) in result.items()}
        for result in json.loads(run.stdout)
    ]


RUNTIMES = {
    "tensorflow": ("saved_model", in_saved_model),
    "tf2onnx": ("saved_model", in_tf2onnx),
    "tfjs": ("tfjs", in_tfjs),
    "onnx": ("onnx", in_onnx),
}


def check(folder, runtime, function, *samples, shapes=None, **options):
    """Assert that a runtime gives what JAX gives. Samples and results are dicts of arrays, by name."""
    format, run = RUNTIMES[runtime]
    specs = shapes and [shapes.get(name, "...") for name in samples[0]]
    model = Converted(folder, export(function, *samples[0].values(), shapes=specs), format, **options)
    for sample, got in zip(samples, run(model, jax.tree.map(as_array, list(samples))), strict=True):
        wanted = jax.jit(function)(**sample)
        assert sorted(got) == sorted(wanted)
        for name, want in wanted.items():
            try:
                assert_matches([np.asarray(got[name])], want)
            except AssertionError as error:
                raise AssertionError(f"{name} differs") from error
    return model
