"""Attention to many tokens: each test asserts the numbers, and the work that the model is left with."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.emitter.passes.support import both, largest_result, result_shapes
from tests.support import check, rand

TOKENS, WIDTH = 100, 128


def cross_attention(heads):
    layer = nn.MultiHeadDotProductAttention(heads, bias_init=nn.initializers.normal(1.0))
    variables = layer.init(jax.random.key(0), rand(1, WIDTH))
    return lambda queries, x: layer.apply(variables, queries, x, mask=(x[..., None, None, :, 0] < 1))


def projects_tokens(model):
    return any(TOKENS in shape for shape in result_shapes(model, "FULLY_CONNECTED"))


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "backend"),
    [((2,), 3, 4, "tf"), ((1,), 1, 8, "direct"), ((), 2, 2, "direct"), ((2, 3), 2, 1, "direct")],
)
def test_few_queries_are_projected_in_place_of_the_tokens(batch, queries, heads, backend):
    model = check(cross_attention(heads), rand(*batch, queries, WIDTH), rand(*batch, TOKENS, WIDTH), backend=backend)
    assert not projects_tokens(model)
    assert len(model.content) < 1.1 * 4 * 4 * WIDTH**2


@both
def test_the_tokens_and_the_batch_may_be_symbolic(backend):
    first, *more = [(rand(batch, 2, WIDTH), rand(batch, tokens, WIDTH) - 2) for batch, tokens in [(2, 70), (1, 1)]]
    model = check(cross_attention(4), *first, more=more, shapes=("b, ...", "b, t, _"), backend=backend)
    assert model.counts["FULLY_CONNECTED"] == 2


def test_the_biases_count_without_a_softmax():
    def function(q, x):
        return q @ (x @ rand(WIDTH, 120) + rand(120)).T @ (x @ rand(WIDTH, 90) + rand(90))

    assert not projects_tokens(check(function, rand(2, 120), rand(TOKENS, WIDTH)))


def test_many_queries_keep_the_projections():
    assert projects_tokens(check(cross_attention(4), rand(40, WIDTH), rand(TOKENS, WIDTH), backend="direct"))


def test_keys_with_another_user_are_projected_once():
    def returned(q, x):
        return q @ (keys := x @ rand(WIDTH, WIDTH)).T, keys

    def looped(q, x):
        keys = x @ rand(WIDTH, WIDTH) / WIDTH
        return lax.fori_loop(0, 20, lambda _, q: jnp.tanh(q @ keys.T) @ rand(TOKENS, WIDTH) / 20, q)

    for function in (returned, looped):
        assert projects_tokens(check(function, rand(2, WIDTH), rand(TOKENS, WIDTH), backend="direct"))


@both
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_long_sequence_holds_the_scores_of_one_head(is_causal, backend):
    def function(x, bias):
        return jax.nn.dot_product_attention(x, x * 0.5, x + 1, None if is_causal else bias, is_causal=is_causal)

    model = check(function, rand(1, 1024, 3, 4), rand(1, 3, 1, 1024), backend=backend)
    assert largest_result(model) == 1024 * 1024
