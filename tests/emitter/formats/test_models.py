"""Models that people took to ONNX and the browser through jax2tf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.formats.support import check
from tests.support import rand

pytestmark = pytest.mark.parametrize("runtime", ["onnx", "tfjs"])

WIDTH, HEADS = 16, 2


def normalized(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def block(x):
    def layer(x, size, number):
        return x @ (rand(x.shape[-1], size, seed=number) / 4) + rand(size, seed=number)

    q, k, v = (layer(normalized(x), WIDTH, i).reshape(*x.shape[:2], HEADS, -1) for i in range(3))
    x += layer(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), WIDTH, 3)
    return x + layer(jax.nn.gelu(layer(normalized(x), 5 * WIDTH, 4)), WIDTH, 5)


def tokens(batch):
    return np.random.default_rng(batch).integers(0, 5, (batch, 6), np.int32)  # few, so that some repeat


def test_convolution_block(tmp_path, runtime):
    def stem(RGB):
        y = lax.conv_general_dilated(RGB, rand(8, 3, 7, 7), (2, 2), [(3, 3), (3, 3)])
        return {"total": jax.nn.relu(y + rand(8, 1, 1)).sum((2, 3))}

    check(tmp_path, runtime, stem, {"RGB": rand(2, 3, 20, 17)})


def test_transformer_with_a_symbolic_batch(tmp_path, runtime):
    def transformer(ids):
        x = jnp.asarray(rand(100, WIDTH))[ids] + rand(6, WIDTH)
        return {"logits": jax.nn.log_softmax(block(x) @ rand(WIDTH, 100))}

    check(tmp_path, runtime, transformer, *({"ids": tokens(n)} for n in (2, 1, 5)), shapes={"ids": "b, 6"})


def test_clip_score_and_its_gradient(tmp_path, runtime):
    def score(image, table, ids):
        resized = jax.image.resize(image, (2, 8, 8, 3), "nearest")
        patches = lax.conv_general_dilated(
            resized, rand(4, 4, 3, WIDTH) / 7, (4, 4), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        seen = jax.nn.gelu(normalized(patches)).mean((1, 2))
        read = block(table[ids])[jnp.arange(2), ids.argmax(-1)]
        seen, read = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (seen, read))
        return (seen * read).sum()

    def guided(image, table, ids):
        value, (by_image, by_table) = jax.value_and_grad(score, (0, 1))(image, table, ids)
        return {"score": value, "by_image": by_image, "by_table": by_table}

    check(tmp_path, runtime, guided, {"image": rand(2, 5, 11, 3), "table": rand(5, WIDTH), "ids": tokens(2)})
