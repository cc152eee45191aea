"""Scans: hoisting, dead state and unrolling."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import both, linen, result_shapes
from tests.support import check, rand


@both
def test_a_scan_projects_its_inputs_before_the_loop(backend):
    x = rand(2, 30, 5)
    model = check(linen(nn.RNN(nn.LSTMCell(4)), x), x, backend=backend)
    assert model.counts["FULLY_CONNECTED"] == 2
    assert model.ops.index("FULLY_CONNECTED") < model.ops.index("WHILE")


def test_a_cell_adds_its_projections_once_and_never_clamps_its_counter():
    x = rand(2, 30, 5)
    model = check(linen(nn.RNN(nn.LSTMCell(4)), x), x)
    assert result_shapes(model, "ADD").count((2, 16)) == 1
    assert set(result_shapes(model, "MINIMUM", "MAXIMUM")) == {(2, 4)}  # only the gates' guards


def test_a_counter_that_passes_the_end_is_still_clamped():
    check(lambda x: lax.fori_loop(0, 20, lambda i, total: total + x[i] + x[i - 30], 0.0), rand(12))


def test_nested_scans_are_unrolled_only_so_far():
    def nested(depth, x):
        return lax.scan(lambda x, _: (nested(depth - 1, x), None), x, length=4)[0] if depth else jnp.sin(x) + 0.5

    assert len(check(lambda x: nested(8, x), rand(3), backend="direct").ops) < 1500


@both
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers_is_unrolled_onto_its_weights(reverse, backend):
    stack = jnp.asarray(rand(12, 140, 140) / 12, jnp.float16)

    def function(x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w),) * 2, x, stack.astype(np.float32), reverse=reverse)

    model = check(function, rand(3, 140), backend=backend)
    assert model.counts["FULLY_CONNECTED"] == 12
    assert not {"WHILE", "GATHER", "DYNAMIC_UPDATE_SLICE"} & set(model.ops)
    assert len(model.content) < 1.05 * 4 * stack.size


def test_a_scan_that_also_shares_large_weights_stays_a_loop():
    stack, shared = rand(12, 140, 140) / 12, rand(140, 140) / 12
    model = check(lambda x: lax.scan(lambda x, w: (jax.nn.tanh(x @ w @ shared), None), x, stack)[0], rand(3, 140))
    assert model.counts["WHILE"] == 1


def test_one_result_of_a_branch_is_used_only_inside_another():
    def function(x, y, first, second):
        u, v = lax.cond(first, lambda: (jnp.sin(x), jnp.cos(y)), lambda: (x * y, x + y))
        return u, lax.cond(second, lambda: v * 2, lambda: x)

    check(function, rand(3), rand(3, seed=1), True, True, more=[(rand(3), rand(3), False, True)], backend="direct")
