"""The interpreter's builtin kernels write over their operands. XNNPACK leaves integers to them."""

import numpy as np
import pytest
from jax import lax

from tests.support import check

X = np.arange(1, 7, dtype=np.int32).reshape(2, 3)


def reshaped_sum(x, y):
    shared = x * x + x
    return shared.reshape(-1) * y - 1 + shared[::-1].reshape(-1)


def update_of_a_view(x, y):
    shared = x * x + x
    updated = lax.dynamic_update_slice(shared.reshape(-1), y[:2], [y[0]])
    return updated * 2, shared[updated[0] % 2]


def two_views(x, y):
    shared = x * x + x
    first = shared.reshape(-1) * y
    return first.cumsum()[:2] + shared.reshape(3, 2)


@pytest.mark.parametrize("function", [reshaped_sum, update_of_a_view, two_views])
def test_a_tensor_outlives_the_op_that_takes_its_reshape(function):
    check(function, X, X.ravel())


def test_nothing_is_copied_once_the_other_readers_have_run():
    def function(x):
        shared = x * x + x
        return (shared.reshape(-1) * shared.sum(0).cumsum()[-1]).cumsum()

    assert "CAST" not in check(function, X, backend="direct").ops
