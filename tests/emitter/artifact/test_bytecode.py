"""Weights stay in the artifact's file, and markers stand for them in its module."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.emitter.frontend import artifact
from jax2tflite.emitter.frontend.artifact import bytecode
from jax2tflite.files import file_types
from jax2tflite.schemas.options import Options
from tests.support import check, export, rand


def read(content, folder):
    (folder / "model.jaxexport").write_bytes(content)
    return artifact.read(folder / "model.jaxexport")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "uint16"])
def test_weights_are_views_of_the_file_for_the_model_and_for_the_reference(dtype, tmp_path):
    first, second = (jnp.asarray(np.abs(rand(200, 100, seed=seed)) * 99, dtype) for seed in range(2))

    def function(rows):
        return first[rows], second[rows]

    check(function, np.int32([0, 199, 31]), tol=0)
    weights = read(export(function, np.int32([0])), tmp_path).weights.values()
    assert {each.tobytes() for each in weights} == {np.asarray(each).tobytes() for each in (first, second)}
    assert not any(each.flags.owndata for each in weights)
    report = emitter.convert(tmp_path / "model.jaxexport", tmp_path / "model.tflite", Options(backend="direct"))
    assert report.verdict == "pass"


@pytest.mark.parametrize("dtype", ["int8", "bool", "complex64"])
def test_weights_of_other_widths_stay_in_the_module(dtype, tmp_path):
    table = jnp.asarray((rand(2000, 100) * 2).astype(np.int8), dtype)
    check(lambda rows: table[rows], np.int32([0, 1999]))
    assert not read(export(lambda rows: table[rows], np.int32([0])), tmp_path).weights


def test_a_splat_is_never_taken_for_a_marker(tmp_path):
    weights = jnp.asarray(rand(200, 100))
    (marker,) = read(export(lambda x: x * weights, rand(200, 100)), tmp_path).weights
    splat = np.full((200, 100), np.frombuffer(marker, np.int32)[0])
    check(lambda x, n: (x * weights, n + splat), rand(200, 100), np.ones((200, 100), np.int32), tol=0)


@pytest.mark.parametrize("tail", [b"\x0f\0", b"\x0dname\0\x82\x03\x11\0", b"\x0dname\0\x02\x21short", b""])
def test_a_newer_or_broken_layout_is_left_whole(tail):
    code = file_types.MAGIC + tail
    assert bytecode.split(np.frombuffer(code, np.uint8)) == (code, {})
