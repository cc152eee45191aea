"""Which layers `int4_weights` keeps in int8."""

import re
import zlib

import jax
import jax.numpy as jnp
import pytest

from tests.emitter.quantize.models import Subject, weight
from tests.support import rand


def dense(name, x, width):
    with jax.named_scope(name):
        return x @ weight(x.shape[-1], width, seed=zlib.crc32(name.encode()))


def transformer(x, is_fused=False):
    """Three blocks, of which a tenth is three square layers and a small head."""
    for n in range(3):
        if is_fused:
            queries, keys, values = jnp.split(dense(f"qkv_{n}", x, 96), 3, -1)
        else:
            queries, keys, values = (dense(f"{part}_{n}", x, 32) for part in ("query", "key", "value"))
        x += dense(f"output_{n}", jax.nn.softmax(queries @ keys.T) @ values, 32)
        x += dense(f"down_{n}", jnp.tanh(dense(f"up_{n}", x, 128)), 32)
    return x


def in_int8(function, **options):
    recipe = Subject(function, (rand(128, 32),)).convert(quantize="int4_weights", **options)[1].quantization.recipe
    return {re.search(r"[a-z]+_\d", name)[0] for name, precision in recipe.items() if precision == "int8"}


@pytest.mark.parametrize("options", [{"samples": []}, {}, pytest.param({"backend": "tf"}, marks=pytest.mark.slow)])
def test_a_model_that_pools_gets_eight_bits_for_its_last_values_and_attention_outputs(options):
    assert in_int8(lambda x: transformer(x).mean(0), **options) == {"output_2", "value_2", "output_1"}


def test_a_model_with_an_output_for_each_row_does_not():
    assert not in_int8(transformer)


def test_a_layer_that_also_makes_queries_and_keys_stays_in_four_bits():
    assert in_int8(lambda x: transformer(x, is_fused=True).mean(0)) == {"output_2", "output_1", "output_0"}


def test_a_head_comes_before_attention_and_a_residual_branch_on_one_token_after_it():
    def classify(x):
        token = jnp.tanh(transformer(x).mean(0))
        return dense("head_0", jnp.tanh(token + dense("branch_0", token, 32)), 32)

    assert in_int8(classify) == {"head_0", "output_2", "value_2"}


def test_shared_keys_and_values_get_eight_bits():
    def block(x):
        with jax.named_scope("kv"):
            keys, values = x @ weight(128, 16), x @ weight(128, 16, seed=1)
        queries = (x @ weight(128, 512)).reshape(-1, 16)
        return jax.nn.softmax(queries @ keys.T) @ values

    recipe = Subject(block, (rand(16, 128),)).convert(quantize="int4_weights")[1].quantization.recipe
    assert {("kv" in name, precision) for name, precision in recipe.items()} == {(True, "int8"), (False, "int4")}
