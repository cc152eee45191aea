"""Flax's attention in decode mode, whose layers each count their tokens in a `cache_index`."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax2tflite
from jax2tflite.emitter.formats.litertlm.text import Text
from jax2tflite.files.tokenizer import Tokenizer
from jax2tflite.schemas import InvalidArtifact
from tests.emitter.language import tiny
from tests.emitter.language.tiny import TEXT, VOCABULARY, caches, exported, inputs, sizes, spec

ROWS, WIDTH = 72, 32
TOKEN = np.zeros((1, 1), np.int32)


def causal(x, decode):
    return None if decode else nn.make_causal_mask(x[..., 0])


class Block(nn.Module):
    decode: bool

    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.MultiHeadAttention(2, decode=self.decode)(nn.LayerNorm()(x), mask=causal(x, self.decode)), None


class Linen(nn.Module):
    """Its table of positions has a counter of its own, so it takes only tokens."""

    decode: bool
    scanned: bool = False

    @nn.compact
    def __call__(self, tokens):
        positions = jnp.arange(tokens.shape[1])
        if self.decode:
            index = self.variable("cache", "cache_index", lambda: jnp.uint32(0))
            if not self.is_initializing():
                positions, index.value = index.value[None], index.value + 1
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(ROWS, WIDTH)(positions)
        if self.scanned:
            stack = nn.scan(Block, variable_axes={"params": 0, "cache": 0}, split_rngs={"params": True}, length=2)
            x = stack(self.decode)(x, None)[0]
        else:
            x = Block(self.decode)(Block(self.decode)(x)[0])[0]
        return nn.Dense(VOCABULARY)(x)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.positions = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(ROWS, WIDTH, rngs=rngs)
        self.layers = nnx.List([nnx.MultiHeadAttention(2, WIDTH, rngs=rngs) for _ in range(2)])
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens, positions, decode=True):
        x = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            x += layer(4 * x, mask=causal(x, decode), decode=decode)
        return self.head(x)


def initialized(model):
    return jax.jit(model.init)(jax.random.key(0), np.zeros((1, ROWS), np.int32))


def check(report, folder, forward):
    """`forward` reads the whole passage at once, without a cache."""
    assert report.verdict == "pass" and not any("copies" in note or "reads all" in note for note in report.notes), (
        report.summary
    )
    assert len([x for x in report.signatures[0].inputs if x.name.startswith("kv_cache")]) == 4
    (passage,) = Text([folder / "samples.txt"], Tokenizer({x.name: x for x in folder.iterdir()}), ROWS).passages
    tokens = np.array(passage.tokens)
    scores = jax.nn.log_softmax(jax.jit(forward)(tokens[None])[0])[np.arange(tokens.size - 1), tokens[1:]]
    assert report.language.perplexity["litert_lm"] == pytest.approx(np.exp(-scores[passage.given - 1 :].mean()), 1e-3)


def convert(source, *examples, folder, **options):
    (tiny.write_tokenizer(folder) / "samples.txt").write_text(TEXT * 2)
    given = {"tokenizer": folder, "samples": folder / "samples.txt", "backend": "direct"}
    return jax2tflite.convert(source, *examples, format="litertlm", **given, **options).report


def test_linen_from_python(tmp_path):
    variables = initialized(model := Linen(decode=True))
    params = {"params": variables["params"]}

    def step(params, tokens, cache):
        return model.apply({"params": params, "cache": cache}, tokens, mutable=["cache"])

    report = convert(step, variables["params"], TOKEN, variables["cache"], folder=tmp_path, weights=params)
    check(report, tmp_path, partial(Linen(decode=False).apply, params))


def test_scanned_linen_layers_from_an_artifact(tmp_path):
    variables = initialized(model := Linen(decode=True, scanned=True))
    params = {"params": variables["params"]}

    def step(cache, tokens):
        return model.apply(params | {"cache": cache}, tokens, mutable=["cache"])

    report = tiny.convert(tmp_path, exported(step, variables["cache"], TOKEN))
    check(report, tmp_path, partial(Linen(decode=False, scanned=True).apply, params))


def test_an_nnx_module(tmp_path):
    for layer in (module := Nnx(nnx.Rngs(0))).layers:
        layer.init_cache((1, ROWS, WIDTH))
    report = convert(module, TOKEN, TOKEN, folder=tmp_path)
    check(report, tmp_path, lambda tokens: module(tokens, jnp.arange(tokens.size), decode=False))
    module(TOKEN, TOKEN)
    with pytest.raises(InvalidArtifact, match="Call `init_cache` again"):
        convert(module, TOKEN, TOKEN, folder=tmp_path)


def counting(advance, tokens, cache, first, second):
    found = tiny.step(tokens, jnp.maximum(first, second) + jnp.arange(tokens.size), cache)
    return found["logits"], found["cache"], first + tokens.size, advance(second, tokens.size)


def counted(advance):
    t, c = sizes()
    return exported(partial(counting, advance), inputs(t)[0], caches(c), *[spec((), np.int32)] * 2)


def test_counters_of_any_number_of_tokens(tmp_path):
    report = tiny.convert(tmp_path, counted(lambda count, tokens: count + tokens))
    assert report.verdict == "pass" and report.language.grows, report.summary


@pytest.mark.parametrize("advance", [lambda n, t: n + 1, lambda n, t: (n + t) % 4096, lambda n, t: n + n + t])
def test_a_counter_that_is_not_the_position_is_refused(tmp_path, advance):
    with pytest.raises(InvalidArtifact, match="with the number of tokens added"):
        tiny.convert(tmp_path, counted(advance))
