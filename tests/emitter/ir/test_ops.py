import numpy as np
import pytest

from jax2tflite.emitter.ir import BOOL, F32, I32, b, constant, dims, ops
from jax2tflite.emitter.ir.windows import Slide


def tensor(*shape, dtype=F32):
    return ops.Input(shape, dtype)


MISTAKES = {
    "a reshape to another size": lambda: ops.Reshape(tensor(2, 3), (7,)),
    "a mismatched product": lambda: ops.Matmul(tensor(2, 3), tensor(4, 5)),
    "a mismatched layer": lambda: ops.Dense(tensor(2, 3), tensor(5, 4), tensor(5)),
    "a misspelt attribute": lambda: ops.Sum(tensor(2, 3), (0,), keep_dims=False),
    "a missing attribute": lambda: ops.Transpose(tensor(2, 3)),
    "one operand too many": lambda: ops.Abs(tensor(2), tensor(2)),
    "an axis taken twice": lambda: ops.Transpose(tensor(2, 3), (0, 0)),
    "an axis that is not there": lambda: ops.Sum(tensor(2, 3), (2,)),
    "two types": lambda: ops.Add(tensor(2), tensor(2, dtype=I32)),
    "two ranks": lambda: ops.Add(tensor(2), tensor(1, 2)),
    "a mask of numbers": lambda: ops.Select(tensor(2), tensor(2), tensor(2)),
    "a slice past the end": lambda: ops.Slice(tensor(4), (1,), (5,), (1,)),
    "parts that do not line up": lambda: ops.Concatenate((tensor(2, 3), tensor(2, 4)), 0),
    "a broadcast that shrinks": lambda: ops.Broadcast(tensor(3), (2,)),
    "indices that are floats": lambda: ops.Gather(tensor(3), tensor(2), 0),
    "an unknown padding": lambda: ops.MaxPool(tensor(1, 4, 4, 1), (2, 2), padding="same"),
    "sides that differ": lambda: ops.If(tensor(dtype=BOOL), (tensor(2),), (tensor(3),)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_op_rejects_invalid_fields(mistake):
    with pytest.raises(TypeError, match=r"needs|takes|lacks"):
        MISTAKES[mistake]()


def test_equal_values_are_one_object():
    x = tensor(2, 3)
    assert ops.Sum(x, (0,)) is ops.Sum(x=x, axes=(0,), keepdims=True) is not ops.Sum(x, (1,))
    assert tensor(2, 3) is not x


def test_constants_fold():
    total = b.reduce(ops.Sum, constant(np.float32([[1, 2], [3, 4]])) * 2, [0])
    assert total.is_constant and total.data.tolist() == [8, 12]


def test_sizes_that_may_be_equal_are_accepted():
    rows = dims.variable("rows")
    assert ops.Reshape(tensor(rows, 6), (2 * rows, 3)).shape == (2 * rows, 3)


@pytest.mark.parametrize(("length", "move", "padding"), [(7, Slide(3, 2), (1, 1)), (8, Slide(3, 2), (0, 1))])
def test_same_padding(length, move, padding):
    same = move.same(length)
    assert ((same.low, same.high), same.count(length)) == (padding, 4)


def test_a_layer_of_a_stack_is_folded_from_a_view_of_that_layer():
    stack = np.random.default_rng(0).random((3, 200, 200)).astype(np.float16)
    layer = b.reshape(ops.Gather(b.cast(constant(stack), F32), constant([1], I32), 0), (200, 200))
    assert layer.source.x.size == layer.size
    assert np.shares_memory(layer.source.x.data, stack[1])
    np.testing.assert_array_equal(layer.data, stack[1])
