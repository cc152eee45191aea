"""Tensors that are empty only at some sizes, and sizes in unusual places."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.ir import dims
from jax2tflite.schemas import Unsupported
from tests.support import check, convert, export, rand

FILTER = rand(3, 4, 4)


def conv(x, filters=FILTER, stride=1, padding="VALID", **more):
    return lax.conv_general_dilated(x, filters, (stride,), padding, dimension_numbers=("NWC", "WIO", "NWC"), **more)


def pool(x, op, initial, padding="VALID"):
    return lax.reduce_window(x, initial, op, (1, 3, 1), (1, 2, 1), padding)


KINDS = {
    "moves": lambda x, e: (e[::-1], e[..., ::-1], e[np.array([1, 0, 1])], e[(x[0, 0, 0] > 0).astype(int)]),
    "products": lambda x, e: (e @ x.mT, x @ e.mT, e.mT @ e, e.swapaxes(0, 1) @ x[0, :1].T, e @ FILTER[0]),
    "rows": lambda x, e: (jax.nn.softmax(e, 1), jax.nn.log_softmax(e), jnp.sort(e, 1), e.max(1, initial=-5)),
    "combiners": lambda x, e: (
        lax.reduce(e.astype(int), -1, lax.bitwise_and, [1]),
        jnp.zeros(3).at[(e > 0).astype(int).ravel()].set(1.0),
        jnp.nan_to_num(e.mean(1), nan=7),
    ),
    "convolutions": lambda x, e: (
        conv(conv(x, stride=2)),
        conv(x, rand(3, 1, 4), feature_group_count=4),
        conv(e, padding="SAME", stride=2),
        conv(e, padding=[(2, 2)]),
        conv(e, padding=[(2, 2)], lhs_dilation=(2,)),
        jnp.pad(conv(x), [(0, 0), (1, 1), (0, 0)]).mean(1),
    ),
    "pools": lambda x, e: (pool(pool(x, lax.max, -np.inf), lax.add, 0.0), pool(e, lax.max, -np.inf, "SAME")),
    "strides": lambda x, e: lax.slice_in_dim(x, 0, x.shape[1], 1 + x.shape[1] // 4, axis=1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_length_gives_what_jax_gives(kind):
    more = [(rand(2, length, 4),) for length in (1, 2, 3)]
    check(lambda x: KINDS[kind](x, x[:, 1:]), rand(2, 10, 4), more=more, shapes=["2, t, 4"])


def test_booleans_are_padded_as_integers():
    def function(x):
        return jnp.flip(x[:, 1:], 1), x[:, 1:][np.array([1, 0, 1])]

    check(function, rand(2, 5) > 0, more=[(rand(2, 1) > 0,)], shapes=["2, t"])


def test_a_constraint_avoids_the_padding():
    artifact = export(lambda x: conv(conv(x, stride=2)), rand(2, 9, 4), shapes=["2, t, 4"], constraints=["t >= 7"])
    assert set(convert(artifact).ops) == {"RESHAPE", "CONV_2D"}


def test_a_refused_op_of_symbolic_shape_is_a_refusal():
    def solve(x):
        return jax.ffi.ffi_call("unheard_of", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)[1:] * 2

    specs = jax.export.symbolic_args_specs((rand(3, 4),), ["b, 4"])
    allowed = [jax.export.DisabledSafetyCheck.custom_call("unheard_of")]
    with pytest.raises(Unsupported, match="unheard_of"):
        convert(bytes(jax.export.export(jax.jit(solve), disabled_checks=allowed)(*specs).serialize()))


def test_sizes_are_provably_equal_only_if_equal_everywhere():
    t = dims.variable("t")
    assert dims.provably_equal(t - 2 * (t // 2), t % 2)
    assert not dims.provably_equal(dims.maximum(((t // 7) // 7) % 7 - 5, 0), 0)
    assert not dims.provably_equal(dims.minimum(t // 9 - t // 10, 9), t // 9 - t // 10)
