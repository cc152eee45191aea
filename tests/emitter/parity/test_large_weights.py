"""The reference of a model whose float32 weights would not fit in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jax2tflite.emitter.parity.reference import narrow_weights, weights, xla
from tests.support import rand

LAYERS, WIDTH = 12, 128


def unrolled(params, tokens):
    x = params["table"][tokens].astype(np.float32)
    for i in range(LAYERS):
        x = jnp.tanh(x @ params[str(i)].T)
    return x @ params["table"].T


def scanned(params, tokens):
    x = params["table"][tokens].astype(np.float32)
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]


@pytest.mark.parametrize("declared", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("function", [unrolled, scanned])
def test_xla_widens_a_few_weights_at_a_time(bench, monkeypatch, function, declared):
    table, *stack = stored = (rand(1 + LAYERS, WIDTH, WIDTH) / WIDTH**0.5).astype(jnp.bfloat16)
    layers = {"stack": stored[1:]} if function is scanned else {str(i): w for i, w in enumerate(stack)}
    params = {"table": table, **layers}
    usage, run = [], xla.run
    monkeypatch.setattr(
        xla, "run", lambda code, given: usage.append(code.get_compiled_memory_stats()) or run(code, given)
    )
    monkeypatch.setattr(narrow_weights, "LEAST_BYTES", 0)
    monkeypatch.setattr(weights, "_BYTES_AT_ONCE", 3 * table.nbytes)
    bench.export(function, jax.tree.map(lambda x: x.astype(declared), params), np.arange(3, dtype=np.int32))
    report = bench.convert(weights=bench.file(safetensors.numpy.save(params)), options={"rtol": 1e-4})
    assert report.verdict == "pass"
    assert max(x.argument_size_in_bytes + x.temp_size_in_bytes for x in usage) < 1.6 * stored.nbytes
