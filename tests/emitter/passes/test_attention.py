"""Attention as its libraries write it: no large tensor is moved or repeated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import both, largest_result, result_shapes
from tests.support import check, rand


def attend(q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 4), v)


@both
@pytest.mark.parametrize("shapes", [None, ("b, 1, 3, 16", "b, s, 3, 16", "b, s, 3, 16", None)])
def test_a_decoding_step_reads_its_cache_in_place(shapes, backend):
    def step(x, keys, values, at):
        keys, values = (lax.dynamic_update_slice(cache, x, (0, at, 0, 0)) for cache in (keys, values))
        return attend(x, keys, values), keys, values

    caches = rand(2, 40, 3, 16), rand(2, 40, 3, 16, seed=1)
    model = check(step, rand(2, 1, 3, 16), *caches, np.int32(7), shapes=shapes, backend=backend)
    assert "BATCH_MATMUL" not in model.ops
    assert not any(16 in shape for shape in result_shapes(model, "TRANSPOSE"))


@both
@pytest.mark.parametrize("tokens", [1, 3])
def test_grouped_queries_share_their_keys(tokens, backend):
    k, v = rand(2, 40, 2, 16), rand(2, 40, 2, 16, seed=1)
    assert largest_result(check(attend, rand(2, tokens, 6, 16), k, v, backend=backend)) == k.size


@both
@pytest.mark.parametrize("heads", [2, 6])
def test_the_scores_are_neither_transposed_nor_scaled(heads, backend):
    k, v = rand(1, 40, 2, 4), rand(1, 40, 2, 4, seed=1)
    model = check(jax.nn.dot_product_attention, rand(1, 40, heads, 4, seed=2), k, v, backend=backend)
    assert max(map(np.prod, result_shapes(model, "TRANSPOSE", "MUL"))) == 40 * heads * 4
