"""The gate and `compare`, static arguments, batches of samples and progress, from Python."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax2tflite
from jax2tflite.api import statics, tasks
from tests.support import rand

W, X = rand(16, 4), rand(1, 16)


def test_the_gate_and_compare(monkeypatch, capsys):
    old = jax2tflite.convert(lambda x: x @ W, X, parity="off")
    monkeypatch.setattr(tasks, "_SILENT_SECONDS", 0)
    with pytest.raises(jax2tflite.GateError, match="drifts by") as error:
        jax2tflite.convert(lambda x: x @ -W, X, samples=rand(8, 16), baseline=old, max_drift=0.5)
    report = error.value.report
    assert (report.verdict, report.baseline.outputs[0].samples) == ("pass", 8)
    assert "s  check\n" in capsys.readouterr().err

    found = jax2tflite.compare(bytes(old), old, samples=X, progress=False)
    assert "identical on 1 sample" in str(found) and capsys.readouterr().err == ""
    with pytest.raises(jax2tflite.GateError, match="over the `max_size` of 1 bytes"):
        jax2tflite.compare(old, old, max_size=1)
    assert jax2tflite.inspect(old).model.sha256 == found.new.sha256


def test_static_arguments_and_strings_are_fixed_in_the_model():
    @partial(jax.jit, static_argnums=0, static_argnames="mode")
    def tiled(times, x, *, mode):
        return jnp.pad(jnp.tile(x, times), 1, mode)

    given = {"example_kwargs": {"mode": "edge"}, "shapes": (None, "b, _", None), "samples": (2, rand(3, 16))}
    model = jax2tflite.convert(tiled, 2, X, **given)
    assert [x.name for x in model.report.signatures[0].inputs] == ["x"]
    for got in (model(X), model(2, X, mode="edge")):
        np.testing.assert_array_equal(got, tiled(2, X, mode="edge"))
    with pytest.raises(ValueError, match="made for 2, not 3"):
        model(3, X)


class Net(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(16, 4, rngs=nnx.Rngs(0))

    @nnx.jit(static_argnums=2)
    def __call__(self, x, times):
        return jnp.tile(self.dense(x), times)

    def activated(self, config, x):
        return getattr(jax.nn, config["activation"])(self.dense(x))


def test_a_module_takes_static_arguments_too():
    net = Net()
    for function, args in ((net, (X, 2)), (net.activated, ({"activation": "relu"}, X))):
        np.testing.assert_allclose(jax2tflite.convert(function, *args, parity="off")(X), function(*args), atol=1e-5)


def test_which_arguments_are_static():
    jitted = jax.jit(lambda a, b, c, d=0: a, static_argnames="c")
    assert statics.statics_of(jitted, (X, 1.0, 2, None), {}) == {2: 2}
    assert statics.statics_of(partial(jitted, X), (1.0, 2), {"d": 3}) == {1: 2}
    assert statics.statics_of(jnp.sum, (X,), {"dtype": jnp.float32}) == {"dtype": jnp.float32}
    assert statics.statics_of(lambda *_: 0, (True, [1, 2], "same", jax.nn.relu), {}) == {2: "same", 3: jax.nn.relu}
