"""A large model is calibrated in segments, with its statistics on the disk, and comes out the same."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jax2tflite.emitter.quantize import feedback, segments
from jax2tflite.emitter.tflite import buffers
from tests.emitter.quantize.models import Subject, weight
from tests.support import rand

WIDTH, LAYERS = 64, 6
WEIGHTS = [weight(WIDTH, WIDTH, seed=seed) for seed in range(LAYERS)]


def network(x):
    """A skip connection, the input and symbolic sizes all cross segments, and one segment has a loop."""
    skip = h = jnp.tanh(x @ WEIGHTS[0])
    h = jax.lax.while_loop(lambda h: h.max() < 2, lambda h: jnp.abs(h) * 1.5, h @ WEIGHTS[1])
    for w in WEIGHTS[2:-1]:
        heads = (h @ w).reshape(*x.shape[:2], 4, -1)
        h = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)
    return (h + skip * x) @ WEIGHTS[-1]


@pytest.mark.parametrize(("mode", "backend"), [("int4_weights", "direct"), ("int8", "direct"), ("int8", "tf")])
def test_segments_give_the_same_model(monkeypatch, mode, backend):
    samples = [(rand(2, length, WIDTH, seed=length),) for length in (5, 9, 3)]
    subject, options = Subject(network, *samples, shapes=["b, t, _"]), {"quantize": mode, "backend": backend}
    whole, _ = subject.convert(**options)

    loaded, load, read, to_int4 = [], segments.interpreter_worker.load, [], feedback.to_int4

    def counted(package, request):
        loaded.append(Path(request["model"]).stat().st_size)
        return load(package, request)

    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1.5 * WEIGHTS[0].nbytes)
    monkeypatch.setattr(buffers, "SPILLED_BYTES", 0)
    monkeypatch.setattr(segments.interpreter_worker, "load", counted)
    monkeypatch.setattr(feedback, "to_int4", lambda *given: read.extend(given[1]) or to_int4(*given))
    assert subject.convert(**options)[0] == whole
    assert len(loaded) >= LAYERS - 1
    assert max(loaded) < 2.5 * WEIGHTS[0].nbytes
    if mode == "int4_weights":
        assert {block.flags.writeable for each in read for block in each.products} == {False}  # views of the file
