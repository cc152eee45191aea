"""Programs in forms that few networks have, each for a rule that no other test applies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.ir import F32, Rules, b, evaluate, ops, workspace
from jax2tflite.emitter.passes.fuse.attention import keys_on_the_left
from tests.emitter.passes.support import of_pixels, pixels
from tests.support import check, rand

NHWC = ("NHWC", "HWIO", "NHWC")


def test_a_quotient_that_its_range_decides_is_a_constant():
    assert "RIGHT_SHIFT" not in check(lambda x: (x.astype(jnp.int32) >> 8) + x, np.uint8([0, 200, 255])).ops


def test_padding_of_its_own_joins_the_convolution():
    def function(x):
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        return lax.conv_general_dilated(padded, rand(3, 3, 2, 4), (1, 1), "VALID", dimension_numbers=NHWC)

    assert check(function, rand(1, 5, 6, 2)).ops == ["CONV_2D"]


def test_a_resize_of_a_reshaped_image():
    def function(x):
        return jax.image.resize(x.reshape(2, 3, 4, 5, 6), (2, 3, 8, 10, 6), "nearest")

    assert check(of_pixels(function), pixels(6, 4, 5, 6)).counts["RESHAPE"] == 1


def test_a_pixel_shuffle_of_an_image_that_may_be_empty():
    def function(x):
        rows = x.shape[1] - 1
        return x[:, 1:].reshape(1, rows, 3, 2, 2, 2).transpose(0, 1, 3, 2, 4, 5).reshape(1, 2 * rows, 6, 2)

    assert "DEPTH_TO_SPACE" in check(function, rand(1, 3, 3, 8), more=[(rand(1, 1, 3, 8),)], shapes=("1, h, 3, 8",)).ops


@pytest.mark.slow
def test_a_division_by_the_root_of_zero():
    assert "RSQRT" not in check(lambda x: 3 / jnp.sqrt(jnp.tanh(x)), np.float32([0, 1, 2]), backend="tf").ops


@pytest.mark.slow
def test_a_transposed_batch_times_a_shared_matrix():
    model = check(lambda x, y: x.mT @ y, rand(4, 3, 8), rand(3, 2), backend="tf")
    assert "TRANSPOSE" in model.ops


@pytest.mark.slow
def test_a_log_softmax_stays_written_out_for_a_target_that_lacks_it():
    assert "LOG_SOFTMAX" not in check(jax.nn.log_softmax, rand(3, 4), backend="tf", target="gpu").ops


def test_a_few_queries_that_meet_a_cache_only_after_other_passes_go_on_the_right():
    """Where the import already shows this product, `smaller_operand_last` has swapped it."""
    with workspace():
        inputs = queries, keys, row = [ops.Input((2, rows, 16), F32) for rows in (3, 40, 1)]
        scores = b.matmul(queries, b.swap_last(cache := b.update_slice(keys, row, [0, 7, 0])))
        swapped = Rules(keys_on_the_left).first(scores)
        np.testing.assert_allclose(*evaluate([swapped, scores], {x: rand(*x.shape) for x in inputs}), atol=1e-5)
    assert swapped.x.x is cache
