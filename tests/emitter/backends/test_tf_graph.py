"""Graphs that the TFLite converter fails on, unless the tf back end works around it."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import check, rand

COUNT = np.int32(3)


def test_a_transpose_inside_a_loop_and_outside_it():
    def turned(x, iterations):
        return lax.fori_loop(0, iterations, lambda _, x: (x + 0.1 * x * x).T, 2 * x.T)

    check(turned, rand(3, 3), COUNT, backend="tf")


def test_a_loop_on_a_symbolic_shape_whose_static_sizes_the_converter_loses():
    filters = rand(3, 3, 1, 2)

    def blurred(x, iterations):
        image = x.reshape(x.shape[0], -1, 3, 2)

        def step(_, y):
            layout = ("NHWC", "HWIO", "NHWC")
            return jnp.tanh(lax.conv_general_dilated(y, filters, (1, 1), "SAME", None, None, layout, 2)) + image

        return lax.fori_loop(0, iterations, step, image)

    check(blurred, rand(2, 12), COUNT, more=[(rand(1, 24), COUNT)], shapes=("b, 6*n", None), backend="tf")


@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_a_complex_result_of_a_static_shape(shape):
    check(lax.complex, rand(*shape), rand(*shape, seed=1), backend="tf")


def test_a_product_of_two_computed_matrices_keeps_infinity():
    x = rand(4, 3)
    x[1, 1] = -np.inf
    model = check(lambda x, y: x @ y.T, x, rand(2, 3), backend="tf", numerics="strict")
    assert "FULLY_CONNECTED" not in model.ops


def test_a_comparison_on_five_axes_of_symbolic_size():
    x = rand(1, 1, 3, 1, 1)
    check(lambda x, y: x < y, x, -x, shapes=["1, 1, b, 1, 1"] * 2, backend="tf")


def test_a_branch_in_a_loop_converts_twice_in_one_process():
    def function(x, iterations):
        def body(_, u):
            return lax.cond(u.sum() > -1.0, jnp.zeros_like, lambda v: lax.shift_right_logical(v, u), u)

        return lax.fori_loop(0, iterations, body, x)

    for size in (3, 5):
        check(function, np.arange(size, dtype=np.int32) - 4, COUNT, backend="tf")


def test_an_arctangent_whose_operands_the_converter_knows_unequally_well():
    check(jnp.arctan, rand(1, 4, 1), more=[(rand(1, 2, 1),)], shapes=["1, t, 1"], backend="tf", numerics="strict")


def test_grappler_never_runs_since_it_would_allocate_every_weight(monkeypatch):
    from tensorflow.python.grappler import tf_optimizer

    monkeypatch.delattr(tf_optimizer, "OptimizeGraph")
    weights = rand(8, 8)
    check(lambda x: x @ weights, rand(2, 8), backend="tf")
