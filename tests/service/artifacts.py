"""Small artifacts, and a check of the models made from them."""

import io
import itertools
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tests.support import export

X = np.arange(6, dtype=np.float32).reshape(2, 3)
_factors = itertools.count(2)


class Scaler:
    """y = factor * x, with a factor that no other has, so that no cache holds it."""

    def __init__(self):
        self.factor = factor = next(_factors)
        self.artifact = export(lambda x: {"y": factor * x}, X)

    def check(self, model, signature="serving_default"):
        np.testing.assert_array_equal(run(model, signature, x=X)["y"], self.factor * X)


def affine():
    """y = x * params['scale'] + params['shift'], and weights for it."""
    params = {"scale": np.float32([1, 2, 3]), "shift": np.float32([4, 5, 6])}
    artifact = export(lambda params, x: {"y": x * params["scale"] + params["shift"]}, params, X)
    return artifact, npz(**{f"params/{name}": value for name, value in params.items()}), X * [1, 2, 3] + [4, 5, 6]


def endless():
    return export(lambda x: jax.lax.while_loop(lambda x: jnp.sin(x) < 2, jnp.cos, x), np.float32(0))


def with_host_callback():
    def logged(x):
        return jax.ffi.ffi_call("xla_ffi_python_cpu_callback", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    allowed = [jax.export.DisabledSafetyCheck.custom_call("xla_ffi_python_cpu_callback")]
    return bytes(jax.export.export(jax.jit(logged), disabled_checks=allowed)(X).serialize())


def npz(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def run(model, signature="serving_default", **inputs):
    return Interpreter(model_content=model).get_signature_runner(signature)(**inputs)


TEXT_FILES = {"labels.csv": b"id;name\r\n1;good\r\n0;bad\r\n", "vocab.txt": b"[UNK]\r\n[CLS]\r\n[SEP]"}


def text_classifier():
    return export(lambda ids, mask, types: ids[:, :2] / 2, *[np.int32([[1, 0, 2]])] * 3)


def assert_has_text_files(model):
    archive = zipfile.ZipFile(io.BytesIO(model))
    assert (archive.read("labels.txt"), archive.read("vocab.txt")) == (b"bad\ngood\n", b"[UNK]\n[CLS]\n[SEP]\n")
