import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, Unsupported
from tests.emitter.quantize.models import Subject, cnn, language_model
from tests.service.harness import needs
from tests.support import BACKENDS, convert, export, rand

WEIGHTS = rand(6, 6)


def attention(x):
    q, k, v = jnp.moveaxis(jnp.tile(x @ WEIGHTS, 3).reshape(2, 4, 3, 2, 3), 2, 0)
    return jax.nn.dot_product_attention(q, k, v)


def many_axes(x):
    y = x.reshape(2, 2, 2, 3, 2).transpose(4, 2, 0, 3, 1)
    y = jnp.concatenate([jnp.tanh(y), y * y.sum(1, keepdims=True)], 2)
    return jax.nn.softmax(jnp.cumsum(y[:, :, 1:, ::-1], 3)).reshape(4, -1)


def suppressed(overlaps, scores):
    """Greedy non-maximum suppression."""

    def step(alive, _):
        best = jnp.argmax(jnp.where(alive, scores, -1e9))
        return (alive & ~overlaps.T[best]).at[best].set(False), jnp.where(alive[best], best, -1)

    return jax.lax.scan(step, scores > -1, length=5)[1]


def on_integers(n):
    reduced = n.sum(1), (n > 0).sum(), n.max(0), n.prod(1), n.argmax(1), n.cumsum(1)
    return reduced, divmod(n, 7), divmod(n, n[::-1]), -n, n >> 3, n.T, n[n[0] % 2]


def for_micro(x, counts, pixels):
    return {
        "pixels": (pixels / 255, pixels.astype(jnp.int32).sum(0), pixels),
        "integers": on_integers(counts),
        "prod": x.prod(1),
        "suppressed": suppressed(x[0].T @ x[1] > 1, x[0, 0]),
        "sorted": (jnp.argsort(x[0] * np.float32([1e-30, 0, 1, -0.0, 1e30, 1])), jax.lax.top_k(x[1], 2)),
        "attention": attention(x),
        "many_axes": many_axes(x),
        "gelu": (jax.nn.gelu(x * 4), jax.nn.gelu(x * 4, approximate=False)),
        "sign": jnp.sign(x),
        "power": jnp.abs(x) ** 1.5,
        "any": (x > 1.5).any(-1),
        "chosen": (jnp.where(counts > 1, counts, -7), jnp.where(x > 0.1, x, jnp.sin(x))),
        "joined": jnp.concatenate([x * n for n in range(2, 25)]),
        "loop": jax.lax.while_loop(lambda y: y.sum() < 500, lambda y: y * 2, jnp.abs(x)),
    }


@pytest.fixture
def tflite_micro():
    needs(importlib.util.find_spec("tflite_micro"), "tflite-micro")


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_does_not_fit_is_refused_by_line(backend, tmp_path):
    def function(x):
        scrambled = x.astype(jnp.int32) ^ 5
        return jnp.fft.rfft(x), scrambled

    artifact, first = export(function, rand(3, 4)), function.__code__.co_firstlineno
    for target in ("gpu", "micro"):
        with pytest.raises(Unsupported) as refusal:
            convert(artifact, target=target, backend=backend)
        found = {(each.op, each.source.file, each.source.line) for each in refusal.value.obstacles}
        assert {("BITWISE_XOR", __file__, first + 1), ("BITCAST", __file__, first + 2)} <= found

    (tmp_path / "artifact").write_bytes(artifact)
    inspected = emitter.inspect(tmp_path / "artifact", Options(target="micro", backend=backend))
    assert inspected.obstacles == refusal.value.obstacles


def test_a_refusal_names_the_users_line_however_deep_a_library_calls():
    layers = "inner = lambda x, depth: inner(x, depth - 1) if depth else x ^ 5\nlayer = jit(lambda x: inner(x, 40))"
    exec(compile(layers, "/site-packages/layers.py", "exec"), library := {"jit": jax.jit})

    def function(x):
        return library["layer"](x)

    with pytest.raises(Unsupported) as refusal:
        convert(export(function, np.int32([1, 2])), target="micro")
    lines = {(each.op, each.source.file, each.source.line) for each in refusal.value.obstacles}
    assert lines == {("BITWISE_XOR", __file__, function.__code__.co_firstlineno + 1)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_common_ops_are_rewritten_for_micro_and_run_there(backend, tflite_micro):
    counts = np.int32([[2**31 - 1, -(2**31), 5, -1, 0], [2**24 + 1, -1, -65537, 2, 3]])
    subject = Subject(for_micro, (rand(2, 4, 6), counts, np.uint8([[0, 127], [128, 255]])))
    _, report = subject.convert(target="micro", backend=backend, parity="report", rtol=1e-5)
    assert report.verdict == "pass", report.summary
    assert {check.status for check in report.checks if check.runtime == "tflite_micro"} == {"pass"}


@pytest.mark.parametrize(("mode", "backend"), [("int8", "tf"), ("int16x8", "direct")])
def test_a_quantized_cnn_passes_in_micro(mode, backend, tflite_micro):
    options = {"quantize": mode, "quantize_io": "integer", "backend": backend}
    _, report = cnn().convert(cnn().samples[:1], target="micro", parity="report", **options)
    assert report.verdict == "pass", report.summary
    assert [check.outputs[0].snr > 24 for check in report.checks if check.runtime == "tflite_micro"] == [True]
    assert {"AddConv2D", "AddDepthwiseConv2D", "AddMaxPool2D", "AddTransposeConv"} <= set(report.micro.registrations)
    first_layer = 2 * 16 * 16 * 16 * (2 if mode == "int16x8" else 1)
    assert first_layer < report.micro.arena_bytes < 5 * first_layer


def test_micro_needs_fixed_sizes():
    with pytest.raises(InvalidOption, match=r"`b=\d+,t=\d+`"):
        language_model().convert(target="micro")
