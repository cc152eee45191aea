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


def test_a_heads_first_cache_is_not_moved_to_repeat_its_heads():
    def step(q, keys, values):
        return attend(q, *(x.swapaxes(1, 2) for x in (keys, values)))

    model = check(step, rand(1, 1, 6, 16), rand(1, 2, 40, 16), rand(1, 2, 40, 16, seed=1))
    assert not any(40 in shape and 16 in shape for shape in result_shapes(model, "TRANSPOSE"))


def test_a_cache_is_not_reshaped_to_merge_its_batch_and_heads():
    def step(x, keys, at):
        keys = lax.dynamic_update_slice(keys, x[:, :, :1], (0, 0, at, 0))
        return jax.nn.softmax(x[0] @ keys[0].swapaxes(1, 2)) @ keys[0], keys

    model = check(step, rand(1, 2, 3, 16), rand(1, 2, 40, 16), np.int32(7))
    assert not any(40 in shape and 16 in shape for shape in result_shapes(model, "RESHAPE", "MAXIMUM"))


def test_only_the_needed_rows_of_a_symbolic_window_mask_are_computed():
    def masked(scores, at):
        square = jnp.ones((scores.shape[1],) * 2, bool)
        return scores * lax.dynamic_slice(jnp.triu(square, -3) & jnp.tril(square), (at, 0), scores.shape)

    model = check(masked, rand(5, 40), np.int32(7), shapes=("t, c", None), constraints=["c >= t"])
    assert not any(len(shape) > 1 for shape in result_shapes(model, "GATHER"))


@both
@pytest.mark.parametrize("heads", [2, 6])
def test_the_scores_are_neither_transposed_nor_scaled(heads, backend):
    k, v = rand(1, 40, 2, 4), rand(1, 40, 2, 4, seed=1)
    model = check(jax.nn.dot_product_attention, rand(1, 40, heads, 4, seed=2), k, v, backend=backend)
    assert max(map(np.prod, result_shapes(model, "TRANSPOSE", "MUL"))) == 40 * heads * 4
