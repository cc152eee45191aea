"""Seeded Flax networks of common kinds, for the benchmarks: python networks.py FOLDER [PATTERN] exports them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def _norm(x: jax.Array) -> jax.Array:
    return nn.BatchNorm(use_running_average=True)(x)


def small_cnn(x: jax.Array) -> jax.Array:
    for width in (32, 64):
        x = nn.max_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
    return nn.softmax(nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(x.shape[0], -1)))))


def mobile_cnn(x: jax.Array) -> jax.Array:
    x = nn.hard_swish(_norm(nn.Conv(16, (3, 3), 2)(x)))
    for width, stride in ((24, 2), (24, 1), (40, 2), (40, 1), (80, 2), (80, 1), (160, 2)):
        y = nn.hard_swish(_norm(nn.Conv(4 * width, (1, 1))(x)))
        y = nn.hard_swish(_norm(nn.Conv(4 * width, (3, 3), stride, feature_group_count=4 * width)(y)))
        y = _norm(nn.Conv(width, (1, 1))(y * nn.hard_sigmoid(nn.Dense(4 * width)(y.mean((1, 2), keepdims=True)))))
        x = x + y if stride == 1 else y
    return nn.Dense(1000)(x.mean((1, 2)))


def convnext(x: jax.Array) -> jax.Array:
    for width, patch in ((96, 4), (192, 2), (384, 2)):
        x = nn.LayerNorm()(nn.Conv(width, (patch, patch), patch)(x))
        for _ in range(2):
            y = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
            x = x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(y)))
    return nn.Dense(1000)(x.mean((1, 2)))


def denoiser(x: jax.Array) -> jax.Array:
    def block(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
        return nn.silu(nn.GroupNorm(8)(nn.Conv(width, (3, 3), stride)(x)))

    skips = [block(x, 32)]
    for width in (64, 96):
        skips.append(block(skips[-1], width, 2))
    x = skips.pop()
    for skip in reversed(skips):
        x = jax.image.resize(x, (*skip.shape[:3], x.shape[3]), "bilinear")
        x = block(jnp.concatenate([x, skip], -1), skip.shape[3])
    return nn.Conv(3, (1, 1))(x)


def transformer(x: jax.Array, layers: int, mask: jax.Array | None = None) -> jax.Array:
    width = x.shape[-1]
    for _ in range(layers):
        x = x + nn.MultiHeadDotProductAttention(max(1, width // 64))(nn.LayerNorm()(x), mask=mask)
        x = x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)), approximate=False))
    return nn.LayerNorm()(x)


def vision_transformer(x: jax.Array) -> jax.Array:
    patches = nn.Conv(384, (16, 16), 16)(x).reshape(1, -1, 384)
    return nn.Dense(1000)(transformer(patches, 6)[:, 0])


def text_encoder(ids: jax.Array) -> jax.Array:
    return transformer(nn.Embed(8000, 256)(ids), 4, nn.make_attention_mask(ids > 0, ids > 0)).mean(1)


def language_model(ids: jax.Array) -> jax.Array:
    embedding = nn.Embed(32000, 384)
    return embedding.attend(transformer(embedding(ids), 4, nn.make_causal_mask(ids)))[:, -1]


def scanned_layers(x: jax.Array) -> jax.Array:
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
            return transformer(x, 1), None

    return nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=12)()(x, None)[0]


def tagger(ids: jax.Array) -> jax.Array:
    return nn.Dense(9)(nn.RNN(nn.OptimizedLSTMCell(192))(nn.Embed(1000, 96)(ids)))


NETWORKS = {
    small_cnn: ("b, 28, 28, 1", np.float32),
    mobile_cnn: ("1, 224, 224, 3", np.float32),
    convnext: ("1, 128, 128, 3", np.float32),
    denoiser: ("1, 128, 128, 3", np.float32),
    vision_transformer: ("1, 224, 224, 3", np.float32),
    text_encoder: ("1, 128", np.int32),
    language_model: ("1, 64", np.int32),
    scanned_layers: ("1, 16, 256", np.float32),
    tagger: ("1, 100", np.int32),
}


def exported(network: Callable[[jax.Array], jax.Array], shape: str, dtype: type) -> bytearray:
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            return network(x)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), dtype)
    example = np.ones([size if isinstance(size, int) else 1 for size in spec.shape], dtype)
    rng = np.random.default_rng(0)

    def draw(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        """No zeros or ones, which a converter could drop."""
        values = rng.normal(0, leaf.shape[-1] ** 0.5 / leaf.size**0.5, leaf.shape)
        return jnp.asarray(values if leaf.ndim > 1 else rng.uniform(0.2, 0.6, leaf.shape), leaf.dtype)

    variables = jax.tree.map(draw, jax.eval_shape(Module().init, jax.random.key(0), example))
    return jax.export.export(jax.jit(lambda x: Module().apply(variables, x)))(spec).serialize()


def main(folder: str, pattern: str = "") -> None:
    for network, spec in NETWORKS.items():
        if re.search(pattern, network.__name__):
            Path(folder, f"{network.__name__}.jaxexport").write_bytes(exported(network, *spec))


if __name__ == "__main__":
    main(*sys.argv[1:])
