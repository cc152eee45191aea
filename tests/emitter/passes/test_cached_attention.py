"""Attention over a cache gives JAX's numbers, without copies of the scores or of the keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import check, rand


@pytest.mark.parametrize("numerics", ["fast", "strict"])
def test_scores_of_two_symbolic_sizes_keep_their_shape(numerics):
    def attend(q, k, mask):
        return jax.nn.dot_product_attention(q, k, k * 2, mask=mask)

    def sample(t, c):
        return rand(1, t, 6, 8), rand(1, c, 2, 8), (rand(1, 1, t, c) > 0) | (np.arange(c) == 0)

    shapes = "1, t, 6, 8", "1, c, 2, 8", "1, 1, t, c"
    ops = check(attend, *sample(3, 5), more=[sample(1, 1), sample(4, 2)], shapes=shapes, numerics=numerics).ops
    assert numerics == "strict" or ops[ops.index("SOFTMAX") - 1] == "SELECT_V2"


def test_a_few_queries_read_the_keys_in_place():
    def scores(q, keys, row, at):
        return q @ jax.lax.dynamic_update_slice(keys, row, (0, at, 0)).mT

    model = check(scores, rand(2, 3, 16), rand(2, 40, 16), rand(2, 1, 16), jnp.int32(7))
    assert model.ops[-3:] == ["DYNAMIC_UPDATE_SLICE", "BATCH_MATMUL", "TRANSPOSE"]


def test_a_select_between_scores_of_two_shapes_terminates():
    def function(x, y, first):
        return jnp.where(first, (x @ x.mT)[0], y @ y.T), jnp.where(first, (x + x[..., :1])[0], y + 1)

    check(function, rand(1, 5, 4), rand(5, 4), np.array([True]), shapes=["1, t, w", "t, w", "1"], backend="direct")
