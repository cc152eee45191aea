"""Weights whose NaN or infinity spoils an output are refused. Masks, fill values and missing entries are not."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.schemas import InvalidWeights
from tests.support import rand

X, W, OFF = rand(3, 4), rand(4, 4), {"parity": "off"}
LOWER = np.tri(3, 4, dtype=bool)


def spoiled(x, by=np.nan, at=1):
    x = x.copy()
    x.flat[at] = by
    return x


def layers(w, x):
    return lax.scan(lambda h, each: (jnp.tanh(h @ each), None), x, w)[0]


DIVERGED = {
    "one NaN": (lambda w, x: jax.nn.relu(x @ W) @ w, spoiled(W)),
    "all NaN": (lambda w, x: (x, x @ w), spoiled(W, at=slice(None))),
    "minus infinity in a matrix": (lambda w, x: x @ w, spoiled(W, -np.inf)),
    "a bias of zeros": (lambda w, x: x @ W + w, spoiled(np.zeros(4, np.float32))),
    "an infinite bias": (lambda w, x: x @ W + w, spoiled(rand(4), np.inf)),
    "a scale that is folded": (lambda w, x: x * jnp.exp(w), spoiled(rand(4))),
    "behind argmax": (lambda w, x: (x @ w).argmax(-1), spoiled(W)),
    "stacked layers": (layers, spoiled(rand(2, 4, 4))),
    "an embedding": (lambda w, x: jnp.take(w, x.argmax(-1), 0) + x, spoiled(W, at=slice(None))),
    "bfloat16": (lambda w, x: x.astype(w.dtype) @ w, spoiled(rand(4, 5000)).astype(jnp.bfloat16)),
}
MEANT = {
    "an additive mask": (lambda w, x: x @ W + w, np.where(LOWER, 0, -np.inf)),
    "a banned class": (lambda w, x: jax.nn.log_softmax(x @ W + w), spoiled(rand(4), -np.inf)),
    "missing edges": (lambda w, x: x + w, spoiled(rand(3, 4), np.inf)),
    "open bounds": (lambda w, x: jnp.minimum(x @ W, w), spoiled(rand(4), np.inf)),
    "missing entries that are skipped": (lambda w, x: jnp.nanmean(x - w, 0), spoiled(rand(3, 4))),
    "missing entries that are tested for": (lambda w, x: jnp.where(jnp.isnan(w), w, x - w), spoiled(rand(3, 4))),
    "a fill beside a row that is not read": (lambda w, x: jnp.where(LOWER, x + w[1], jnp.nan), spoiled(W)),
    "a fill": (lambda w, x: jnp.where(LOWER, x @ W, w), np.full((3, 4), np.nan)),
}


@pytest.mark.parametrize("case", DIVERGED)
def test_diverged_weights_are_named(bench, case):
    function, w = DIVERGED[case]
    with pytest.raises(InvalidWeights, match=r"diverged: w \((NaN|infinity) in .*spoils output_\d on every sample"):
        bench.export(function, w, X, shapes=[None, "b, _"]).convert(weights=bench.npz(w=w))
    with pytest.raises(InvalidWeights, match=rf"the constant {w.dtype}\[.*, read at {__file__}"):
        bench.export(partial(function, w), X).convert(options=OFF)


@pytest.mark.parametrize("case", MEANT)
def test_nan_and_infinity_that_are_meant_convert(bench, case):
    function, w = MEANT[case][0], np.float32(MEANT[case][1])
    assert bench.export(function, w, X).convert(weights=bench.npz(w=w), options=OFF).verdict == "off"
    assert bench.export(partial(function, w), X).convert(options=OFF).verdict == "off"


def test_a_mask_of_nan_that_is_closed_over_converts(bench):
    assert bench.export(lambda x: (x @ W) * np.float32(np.where(LOWER, 1, np.nan)), X).convert().verdict == "pass"


def test_the_users_samples_decide_whether_a_row_is_always_read(bench):
    bench.export(lambda ids: jnp.asarray(spoiled(W))[ids] @ W, np.int32([0, 1]))
    reads, avoids = bench.npz(ids=[0, 2]), bench.npz(ids=[1, 2])
    assert bench.convert(samples=[reads, avoids]).verdict == "pass"
    with pytest.raises(InvalidWeights, match="diverged"):
        bench.convert(samples=[reads])
