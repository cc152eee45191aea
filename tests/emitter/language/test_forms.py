"""Each way to write a step function gives a model that matches JAX in LiteRT-LM, with its cache written in place."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite.schemas import InvalidArtifact
from tests.emitter.language import tiny
from tests.emitter.language.tiny import LAYERS, SHARED, WIDTH, caches, exported, inputs, sizes, spec


def stacked(tokens, positions, cache):
    x = tiny.embedded(tokens, positions)
    for i in range(LAYERS):
        x, keys, values = tiny.layer(x, tiny.layer_weights(i), positions, *cache[i])
        cache = cache.at[i].set(jnp.stack([keys, values]))
    return tiny.logits(x), cache


def scanned(tokens, positions, keys, values):
    def layer(x, each):
        x, *written = tiny.layer(x, each[0], positions, *each[1:])
        return x, written

    x, cache = jax.lax.scan(layer, tiny.embedded(tokens, positions), (tiny.weights()[1], keys, values))
    return tiny.logits(x), cache


def carried(tokens, positions, cache):
    """The whole stack goes from layer to layer, and each writes its own rows."""

    def layer(state, each):
        (x, cache), (i, w), kinds = state, each, iter((0, 1))

        def write(_, rows, positions):
            nonlocal cache
            cache = jax.lax.dynamic_update_slice(
                cache, rows[None, None], (kind := next(kinds), i, 0, positions[0], 0, 0)
            )
            return cache[kind, i]

        x = tiny.layer(x, w, positions, cache, cache, write)[0]
        return (x, cache), None

    (x, cache), _ = jax.lax.scan(
        layer, (tiny.embedded(tokens, positions), cache), (jnp.arange(LAYERS), tiny.weights()[1])
    )
    return cache, tiny.logits(x)


def from_a_start(cache, start, ids):
    """No batch, the first position alone, and only the last logits."""
    found = tiny.step(ids[None], start + jnp.arange(ids.size), cache)
    return found["logits"][0, -1], found["cache"]


def masked(tokens, positions, mask, cache):
    return tiny.step(tokens, positions[0], cache, visible=mask[0])


def scattered(cache, rows, positions):
    return cache.at[:, positions].set(rows)


def form(name):
    t, c = sizes()
    stack = spec((LAYERS, 1, c, SHARED, WIDTH), np.float32)
    match name:
        case "fixed":
            return exported(tiny.step, *inputs(*jax.export.symbolic_shape("t", constraints=["t <= 64"])), caches(64))
        case "stacked":
            return exported(stacked, *inputs(t), spec((LAYERS, 2, *stack.shape[1:]), np.float32))
        case "scanned":
            return exported(scanned, *inputs(t), stack, stack)
        case "carried":
            return exported(carried, *inputs(t), spec((2, *stack.shape), np.float32))
        case "from a start":
            return exported(from_a_start, caches(c), spec((), np.int32), spec((t,), np.uint32))
        case "masked, in a batch":
            n, t, c = jax.export.symbolic_shape("n, t, c", constraints=["c >= t", "n <= 1"])
            return exported(masked, *[spec((n, t), np.int32)] * 2, spec((n, t, c), bool), caches(c, batch=n))
        case "bfloat16":
            return exported(tiny.step, *inputs(t), caches(c, jnp.bfloat16))
        case "float16":
            return exported(tiny.step, *inputs(t), caches(c, jnp.float16))
        case "two artifacts":
            step = partial(tiny.step, write=scattered)
            prefill = exported(lambda *given: step(*given)["cache"], *inputs(24), caches(64))
            return {"prefill": prefill, "decode": exported(step, *inputs(1), caches(64))}


@pytest.mark.parametrize(
    "name",
    ["fixed", "stacked", "scanned", "carried", "from a start", "masked, in a batch", "bfloat16", "two artifacts"],
)
def test_form(tmp_path, name):
    report = tiny.convert(tmp_path, form(name))
    assert report.verdict == "pass", report.summary
    decode = report.signatures[0]
    assert [x.shape[1::2] for x in decode.inputs if x.name.startswith("kv_cache")] == [[SHARED, WIDTH]] * 2 * LAYERS
    copying = [note.split()[3] for note in report.notes if "copies" in note]
    assert copying == (["prefill_24"] if name == "two artifacts" else [])
    assert not any("reads all" in note for note in report.notes)


def test_the_option_roles_says_which_output_is_the_logits(tmp_path):
    def step(index, ids, cache):
        found = tiny.step(ids, index, cache)
        return {"negated": -found["logits"], "scores": found["logits"], "cache": found["cache"]}

    t, c = sizes()
    artifact = exported(step, *inputs(t)[::-1], caches(c))
    with pytest.raises(InvalidArtifact, match="roles=NAME=logits"):
        tiny.convert(tmp_path, artifact)
    report = tiny.convert(tmp_path, artifact, roles="scores=logits")
    assert report.verdict == "pass", report.summary
    assert {x.role for x in report.signatures[0].tensors} == {"data", "position", "mask", "state", "logits"}
