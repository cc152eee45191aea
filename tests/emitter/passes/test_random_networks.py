"""Random stacks of layers, in which the passes meet in combinations that nobody thought of."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import check, rand


def channels(x, seed):
    return 1 + rand(x.shape[-1], seed=seed) / 4


def convolve(x, seed, groups=1, window=(3, 3), strides=(1, 1), dilations=None):
    filters = rand(*window, x.shape[3] // groups, x.shape[3], seed=seed) / 4
    return lax.conv_general_dilated(x, filters, strides, "SAME", None, dilations, ("NHWC", "HWIO", "NHWC"), groups)


def pick(x, seed):
    """Rows at places that the model computes, and that no rounding can change."""
    axis = 1 + seed % 3
    return jnp.take(x, (x[0, :, 0, 0] < 1e30).sum() * np.array([3, 5][: 1 + seed % 2]) % x.shape[axis], axis)


def norm(x, seed):
    return (x - x.mean(-1, keepdims=True)) * (lax.rsqrt(x.var(-1, keepdims=True) + 0.1) * channels(x, seed))


def attend(x, seed):
    scores = jnp.einsum("bqhd,bkhd->bhqk", x, x) / 8
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)), x)


LAYERS = [
    lambda x, seed: x @ (rand(x.shape[3], 4, seed=seed) / 2),
    lambda x, seed: jnp.einsum("ph,bhwc->bpwc", rand(4, x.shape[1], seed=seed) / 2, x),
    convolve,
    lambda x, seed: convolve(x, seed, x.shape[3]),
    lambda x, seed: x + channels(x, seed),
    lambda x, seed: channels(x, seed) - x,
    lambda x, seed: x * channels(x, seed),
    lambda x, seed: x / -1.5 + rand(x.shape[1], 1, 1, seed=seed),
    norm,
    attend,
    lambda x, seed: [jax.nn.relu, jax.nn.relu6, jax.nn.gelu, jax.nn.silu, jax.nn.elu][seed % 5](x),
    lambda x, seed: jax.nn.relu(x),
    lambda x, seed: jax.nn.softmax(x, 1 + seed % 3),
    lambda x, seed: x.transpose(0, *np.random.default_rng(seed).permutation([1, 2, 3])),
    lambda x, seed: x.reshape(x.shape[0], x.shape[3], x.shape[1], x.shape[2]),
    lambda x, seed: lax.slice_in_dim(x, x.shape[1 + seed % 3] // 2, None, axis=1 + seed % 3),
    lambda x, seed: jnp.pad(x, [(0, 0), (1, 0), (0, seed % 2), (0, 0)], constant_values=seed % 3),
    lambda x, seed: jnp.flip(x, 1 + seed % 3),
    lambda x, seed: x - x.mean((1, 2 + seed % 2), keepdims=True),
    lambda x, seed: lax.reduce_window(
        x, -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), [(0, 0), (1, 0), (1, 0), (0, 0)]
    ),
    lambda x, seed: jax.image.resize(x, (x.shape[0], 6, 5, x.shape[3]), ["nearest", "bilinear"][seed % 2]),
    lambda x, seed: convolve(x, seed, window=(1, 1), strides=(1 + seed % 2, 1 + seed % 3)),
    lambda x, seed: convolve(x, seed, window=(2, 3), strides=(2, 1 + seed % 2)),
    lambda x, seed: convolve(x, seed, x.shape[3], (7, 6), (1 + seed % 2, 1), (1, 1 + seed % 3 // 2)) / 2,
    lambda x, seed: lax.slice_in_dim(x, (x.shape[1 + seed % 3] - 1) // 3, None, 2, 1 + seed % 3),
    lambda x, seed: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1, 1), (1, 2, 1 + seed % 2, 1), "SAME") / 2,
    pick,
]


def network(x, seed):
    """Earlier values come back as residuals, in concatenations and as outputs, so that many have several users."""
    rng, earlier = np.random.default_rng(seed), [x]
    for step in range(12):
        x = LAYERS[rng.integers(len(LAYERS))](x, seed + step)
        other = earlier[rng.integers(len(earlier))]
        earlier.append(x)
        if other.shape == x.shape and rng.random() < 0.4:
            x = x + other if rng.random() < 0.7 else jnp.concatenate([x, other], rng.integers(1, 4))
    return x, earlier[rng.integers(len(earlier))][:, -1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 24))))
def test_random_network(seed):
    symbolic = {"shapes": ("b, 7, 6, 4",), "more": [(rand(3, 7, 6, 4),)]} if seed % 2 else {}
    backend = "tf" if seed % 8 < 2 else "direct"
    check(lambda x: network(x, seed), rand(2, 7, 6, 4), tol=1e-3, backend=backend, **symbolic)
