"""Places where a TFLite kernel and StableHLO disagree, and programs that only the general forms can take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.schemas.problem import Unsupported
from tests.emitter.passes.support import result_shapes
from tests.support import BACKENDS, check, convert, export, rand

both = pytest.mark.parametrize("backend", BACKENDS)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 88.0, -104.0, 3e38])
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def awkward(dtype):
    """Every pair of the extremes, their neighbours and a few ordinary numbers."""
    info = np.iinfo(dtype)
    numbers = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, info.max // 3, 0, 1, 2, 7, 31, 33, 64]
    values = np.array(numbers + ([-1, -7] if info.min else []), dtype)
    return [each.ravel() for each in np.meshgrid(values, values)]


@both
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(x64, dtype, backend):
    shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)

    def function(x, y):
        binary = [f(x, y) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.lt, *shifts)]
        return binary, x & y, x | y, x ^ y, ~x, lax.population_count(x), lax.clz(x), jnp.argmax(x), jnp.sort(x), x.min()

    check(function, *awkward(dtype), backend=backend)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_conversions_wrap_and_saturate(x64, dtype):
    reals = np.float32([-3e38, -5e9, -300.7, -0.9, 0.9, 200.5, 7e4, 3e9, 5e9, 1e19, 3e38])
    check(
        lambda x, y: ([x.astype(to) for to in (*INTEGERS, np.float32, bool)], y.astype(dtype)), awkward(dtype)[0], reals
    )


@both
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_round_as_jax_does(name, backend):
    dtype = jnp.dtype(name)
    x = np.concatenate([rand(64) * np.logspace(-6, 2, 64, dtype=np.float32), np.float32([0, 1.00390625, 1.01171875])])

    def function(x):
        word = lax.bitcast_convert_type(x.astype(dtype), f"uint{8 * dtype.itemsize}")
        return x.astype(dtype), word, lax.bitcast_convert_type(word + 1, dtype)

    check(function, x, tol=0, backend=backend)


@both
@pytest.mark.parametrize("dtype", [np.float16, np.uint16])
def test_types_at_the_edge_meet_no_kernel_but_cast(dtype, backend):
    def function(x, at):
        return x[at], x.T, (x.T + x.T)[1:].T, jnp.broadcast_to(x[0], (5, 4)), lax.broadcasted_iota(dtype, (2, 3), 0)

    model = check(function, np.abs(9 * rand(3, 4)).astype(dtype), np.int32([2, 0]), backend=backend)
    (graph,) = model.unpacked.subgraphs
    edge_type = graph.tensors[graph.inputs[0]].type
    users = {name for name, op in zip(model.ops, graph.operators) if graph.tensors[op.inputs[0]].type == edge_type}
    assert users <= {"CAST", "RESHAPE"}


@both
def test_four_bit_integers(backend):
    x = np.arange(-8, 8).astype(jnp.int4)
    check(
        lambda x: ((x.astype(np.int8) * 3).astype(jnp.int4), x.astype(jnp.uint4), x.astype(np.float32)),
        x,
        backend=backend,
    )


@both
def test_float64_moves_but_computes_only_if_narrowed(x64, backend):
    x = rand(3, 4, dtype=np.float64)
    check(lambda x: (x.T[1:], x.astype(np.float32) + np.float32(1)), x, tol=0, backend=backend)
    with pytest.raises(Unsupported, match=r"(?s)multiply.*test_semantics.py.*float64=narrow"):
        convert(export(lambda x: x * x, x), backend=backend)
    check(lambda x: jnp.tanh(x @ x.T), x, float64="narrow", backend=backend)


@both
def test_strict_numerics_propagate_nan_and_infinity(backend):
    def function(x):
        unary = (jnp.exp, jnp.log, jnp.sqrt, lax.rsqrt, jnp.sign, jnp.tanh, jnp.floor, jax.nn.relu, jax.nn.sigmoid)
        rows = x.reshape(4, 3)
        pooled = lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "VALID")
        return [f(x) for f in unary], jnp.minimum(x, x[::-1]), rows.max(1), rows.min(1), rows.argmax(1), pooled

    check(function, SPECIAL, numerics="strict", backend=backend)


@both
def test_fast_numerics_keep_finite_results_that_pass_through_infinity(backend):
    def function(x):
        masked = jnp.where(x > 0, x, -np.inf)
        return jnp.minimum(lax.rsqrt(x * x), 2), jax.nn.softmax(masked), jnp.where(x > 0, jnp.log(x), 0)

    check(function, np.float32([0, 4, -1, 0.25]), backend=backend)


@pytest.mark.parametrize(("numerics", "digits"), [("fast", 6), ("strict", 9)])
def test_large_angles_within_the_stated_limit(numerics, digits):
    check(
        lambda x: (jnp.sin(x), jnp.cos(x)), rand(64) * np.logspace(0, digits, 64, dtype=np.float32), numerics=numerics
    )


@both
def test_small_arguments_keep_their_precision(backend):
    functions = (jnp.log1p, jnp.expm1, jax.scipy.special.erf, jnp.sinh)
    check(
        lambda x: [f(x) / x for f in functions], np.float32([1e-20, -3e-6, 0.01, 0.49, 0.51]), tol=1e-5, backend=backend
    )


@both
def test_the_converter_applies_no_algebra(backend):
    check(
        lambda x: (x // 41, (x + 1e8) - np.float32([1e8] * 3 + [0])),
        np.float32([41, 82, 123, 3]),
        tol=0,
        backend=backend,
    )


@both
def test_loop_state_that_is_swapped_repeated_or_constant(backend):
    def function(x, y, n):
        return lax.fori_loop(0, n, lambda _, s: (s[1], s[0], s[0] + s[2], s[0] + s[2], jnp.ones(3)), (x, y, x, y, x))

    x, y = rand(3), rand(3, seed=1)
    check(function, x, y, np.int32(3), more=[(x, y, np.int32(n)) for n in (0, 1, 4)], backend=backend)


@both
def test_branches_in_loops_read_outer_values_and_weights(backend):
    w = rand(200, 200) / 14

    def function(x, which):
        branches = [lambda v: jnp.tanh(v @ w), lambda v: v, lambda v: x, lambda v: jnp.zeros_like(v)]
        return lax.fori_loop(0, 20, lambda i, v: 0.1 + lax.switch(which + i % 2, branches, v), x)

    x = rand(2, 200)
    model = check(function, x, np.int32(0), more=[(x, np.int32(i)) for i in (-5, 1, 2, 9)], backend=backend)
    assert len(model.content) < 1.1 * w.nbytes


@both
@pytest.mark.parametrize("shapes", [None, ("n", None)])
def test_a_branch_may_give_what_sizes_and_constants_alone_decide(shapes, backend):
    def function(x, flag):
        def without_data():
            return jnp.arange(x.size), jnp.full(x.shape, 2.0), jnp.asarray(x.size) * 3

        return lax.cond(flag, without_data, lambda: (x.astype(np.int32), x, x.argmax()))

    more = [(rand(20_000), False), *[(rand(7), True)] * bool(shapes)]
    check(function, rand(20_000), True, more=more, shapes=shapes, backend=backend)


def test_only_the_chosen_branch_runs():
    def function(x):
        return lax.cond(x > 0, lambda: lax.while_loop(lambda v: v < 100, lambda v: v * 2, x), lambda: x)

    check(function, np.float32(3), more=[(np.float32(-1),)])


@both
def test_bodies_that_no_kernel_has(backend):
    def function(x, at):
        def larger_magnitude(a, b):
            return lax.cond(abs(a) > abs(b), lambda: a, lambda: b)

        pair = lax.reduce(
            (x, x * x), (0.0, 1.0), lambda a, b: (a[0] + b[0], jnp.hypot(a[1] * 0, b[1]) * 0 + a[1]), (0,)
        )
        return pair, lax.reduce(x, 0.0, larger_magnitude, (0, 1)), x.at[at].apply(jnp.sin), lax.cumlogsumexp(x)

    check(function, rand(20, 3), np.int32([4, 4, 30, 0]), backend=backend)


@pytest.mark.parametrize(
    ("shape", "axis", "reverse"),
    [((4099,), 0, False), ((5000,), 0, True), ((3, 70, 21), 1, True), ((70, 64), 1, False)],
)
def test_a_long_cumulative_op_runs_in_blocks(shape, axis, reverse):
    def function(x):
        return lax.cummax(x, axis, reverse), lax.cummin((x * 99).astype(int), axis, reverse)

    x = rand(*shape)
    with_nan = np.where(x > 3, np.nan, x)
    check(function, x, backend="direct")
    check(lambda x: lax.cummax(x, axis, reverse), with_nan, backend="direct", numerics="strict")
    check(lambda x: lax.cumprod(1 + x / 99, axis, reverse), x)


@both
def test_blocks_of_a_cumulative_op_take_any_length(backend):
    more = [(rand(n, 40),) for n in (64, 65, 700)]
    check(
        lambda x: (lax.cummax(x), lax.cummin(x, reverse=True)),
        rand(71, 40),
        more=more,
        shapes=("n, 40",),
        constraints=["n >= 64"],
        backend=backend,
    )


@both
@pytest.mark.parametrize("shapes", [None, ("n, 3", "m")])
def test_a_scatter_applies_any_function_once_for_each_index(shapes, backend):
    def function(x, at):
        return x.at[at].apply(lambda y: jnp.cos(y) * 2), x.at[at[1:], at[1:] % 3].apply(lambda y: y * y - 1)

    at = np.random.default_rng(0).integers(-25, 25, 60, np.int32)
    more = [(rand(1, 3), at[:1] * 0), (rand(5, 3), at[:9] * 0 + 7)] if shapes else [(rand(20, 3), at % 6 + 30)]
    check(function, np.tanh(rand(20, 3)), at, more=more, shapes=shapes, backend=backend)


@both
def test_sorting_by_several_keys_is_stable(backend):
    def function(x, y):
        return lax.sort((x, y, jnp.arange(12)), num_keys=2), jnp.argsort(y, descending=True), lax.top_k(x, 5)

    check(function, np.int32([2, 1] * 6), SPECIAL, numerics="strict", backend=backend)


@both
def test_symbolic_sizes_in_sorts_scans_and_slices(backend):
    def function(x, i):
        n = x.shape[0]
        scanned = lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, jnp.zeros(3), x)
        windows = (
            lax.dynamic_slice(x, (i, 0), (n // 2, 2)),
            x[1::2],
            x[-2:],
            jnp.pad(x, ((n, 1), (0, 0))),
            jnp.tile(x, (2, 1)),
        )
        return (
            scanned,
            windows,
            jnp.sort(x, 0),
            lax.cummax(x),
            jnp.cumsum(x, 0),
            x.argmax(0),
            x.mean(),
            jnp.tril(x @ x.T),
        )

    more = [(rand(n, 3), np.int32(n)) for n in (2, 9)]
    check(function, rand(4, 3), np.int32(1), more=more, shapes=("n, 3", ""), constraints=["n >= 2"], backend=backend)


@both
def test_random_bits_of_a_symbolic_shape(backend):
    def function(key, x):
        return jax.random.bits(key, x.shape), jax.random.randint(key, x.shape, -5, 1000)

    key = jax.random.PRNGKey(3)
    check(function, key, rand(3, 2), more=[(key, rand(7, 2))], shapes=("2", "n, 2"), backend=backend)


@both
def test_high_ranks(backend):
    def function(x, y):
        z = jnp.where(x > y, x * y, y).transpose(7, 0, 5, 2, 4, 3, 1, 6)
        updated = lax.dynamic_update_slice(z, z[:1, ..., :1] + 1, (jnp.argmax(x),) * 8)
        return z[1:, :, ::-1].sum((1, 3, 5, 7)), jnp.pad(z, 1)[..., 1], updated, jnp.arctan2(x, y), z @ z.mT

    check(function, rand(2, 1, 2, 1, 3, 1, 2, 1), rand(1, 2, 1, 3, 1, 2, 1, 3), backend=backend)


@both
def test_empty_arrays(backend):
    def function(x, empty):
        return (
            jnp.concatenate([x, empty]),
            empty.sum(0),
            empty.T @ empty,
            jnp.sort(empty),
            x.at[jnp.int32([])].add(empty),
        )

    check(function, rand(2, 3), rand(0, 3), backend=backend)


COMMON = {
    "gather": lambda x, i: (x[i], jnp.take_along_axis(x, i[:, None], 1), x[i, i]),
    "scatter": lambda x, i: (x.at[i].set(1.0), x.at[i].add(x), x.at[i, i].max(0.0), x.at[i[0]].mul(2.0)),
    "sort": lambda x, i: (jnp.sort(x), jnp.argsort(i), lax.top_k(x, 3), lax.approx_max_k(x, 3)[0]),
    "pool": lambda x, i: jax.value_and_grad(
        lambda v: lax.reduce_window(v, -np.inf, lax.max, (3, 3), (2, 2), "SAME").sum()
    )(x),
    "cumsum": lambda x, i: (jnp.cumsum(x, 0), jnp.cumsum(i), x.argmax(1)),
}


@pytest.mark.parametrize("name", COMMON)
def test_common_ops_need_no_loop_and_do_not_grow(name):
    small, large = (check(COMMON[name], rand(n, n), np.arange(n, dtype=np.int32)[::-1] // 2) for n in (160, 320))
    assert "WHILE" not in large.ops
    assert len(large.ops) <= len(small.ops)


@pytest.mark.parametrize("result", [jnp.bfloat16, jnp.float32])
def test_scaled_dot_rounds_where_jax_does(result):
    def function(x, y, x_scale, y_scale):
        return lax.scaled_dot(x, y, lhs_scale=x_scale, rhs_scale=y_scale, preferred_element_type=result).astype("f")

    check(function, rand(2, 8, 64), rand(2, 64, 8), rand(2, 8, 2), rand(2, 2, 8), tol=1e-6)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint32, np.int64])
def test_a_large_integer_product_is_exact_without_its_outer_product(x64, dtype):
    info, random = np.iinfo(dtype), np.random.default_rng(0)
    x, y = (random.integers(info.min, info.max, shape, dtype, endpoint=True) for shape in ((20, 1100), (1100, 20)))
    extremes = np.full_like(x, info.max), np.full_like(y, info.min or info.max)
    shapes = ("_, k", "k, _") if dtype == np.int32 else None
    model = check(jnp.dot, x, y, more=[extremes, (x % 127, y % 127), (x % 200, y % 200)], shapes=shapes)
    assert "BATCH_MATMUL" in model.ops


@pytest.mark.parametrize(
    ("up", "down", "taps", "spacing", "padding", "groups"),
    [(3, 2, 31, 1, (15, 15), 1), (16, 44, 160, 1, (70, -9), 1), (6, 4, 20, 2, (-7, 50), 1), (12, 1, 48, 1, (30, 5), 2)],
)
def test_resampling_never_fills_in_the_zeros(up, down, taps, spacing, padding, groups):
    def function(x):
        filters = rand(4, 2 // groups, taps)
        return lax.conv_general_dilated(x, filters, [down], [padding], [up], [spacing], feature_group_count=groups)

    more = [(rand(2, 2, length),) for length in (12, 13, 57)]
    check(function, rand(2, 2, 40), shapes=("_, _, t",), constraints=["t >= 12"], more=more, backend="direct")
    model = check(function, x := rand(2, 2, 400), backend="direct")
    assert all(np.prod(shape) < 2 * x.size for shape in result_shapes(model, "PAD"))


def test_reduce_precision_rounds_the_denormals_of_a_narrow_type_by_even_steps():
    x = np.arange(-1100, 1100).astype(np.float16) * np.finfo(np.float16).smallest_subnormal
    model = convert(export(lambda x: lax.reduce_precision(x, 8, 7), x))
    np.testing.assert_array_equal(model(x)[0], lax.reduce_precision(x, 8, 7))
