"""The guides' `sh`, `python` and `js` blocks, run as they stand. Their `console` blocks are not."""

import functools
import http.server
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow as tf

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from tests.emitter.formats.support import ROOT, TFJS, needs_tfjs
from tests.support import assert_matches

FEATURES = np.float32([[1, 2, 3, 4]])


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def command(words):
    """In this process, where the libraries are loaded already."""
    match words:
        case ["jax2tflite", "convert", artifact, *flags, "-o", output]:
            options = {flag.removeprefix("--"): value for flag, value in zip(flags[::2], flags[1::2])}
            emitter.convert(Path(artifact), Path(output), Options(**options, parity="off"))
        case ["python", "-m", module, *arguments]:
            with mock.patch.object(sys, "argv", [module, *arguments]):
                runpy.run_module(module, run_name="__main__")
        case _:
            pytest.fail(f"unknown command {words}")


def follow(page):
    variables = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, variables)
        for line in code.splitlines() if language == "sh" else ():
            command(shlex.split(line))
    return variables


@pytest.fixture
def predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return follow("from-jax2tf.md")["predict"]


def test_tensorflow(predict):
    found, wanted = follow("tf-serving.md"), predict(FEATURES)
    assert_matches([found["scores"].numpy()], wanted)
    assert_matches([found["frozen_scores"]], wanted)
    assert_matches([found["slope"].numpy()], jax.grad(lambda x: predict(x)["scores"][0, 0])(FEATURES))

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], "models/predict/1").signature_def[
            "serving_default"
        ]
        served = session.run(signature.outputs["scores"].name, {signature.inputs["features"].name: FEATURES})
    assert_matches([served], wanted)


def test_onnx(predict):
    assert_matches([follow("onnx.md")["scores"]], predict(FEATURES))


def test_browser(predict):
    """Under Node, which fetches the files as a page would."""
    needs_tfjs()
    follow("browser.md")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = dict(blocks("browser.md"))["js"].replace('"model/', f'"http://127.0.0.1:{server.server_port}/model/')
        script = f'const tf = require("@tensorflow/tfjs"); (async () => {{ {page} }})()'
        environment = {**os.environ, "NODE_PATH": str(TFJS / "node_modules")}
        run = subprocess.run(["node", "-e", script], capture_output=True, text=True, env=environment)
        server.shutdown()
    assert run.returncode == 0, run.stderr
    assert_matches([np.float32(json.loads(run.stdout))], predict(FEATURES))
