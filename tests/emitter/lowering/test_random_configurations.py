"""Random configurations of the ops with the most attributes, static and symbolic, against JAX on both back ends."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings, strategies as st
from jax import lax

from tests.support import BACKENDS, assert_matches, convert, export, rand

seeded = settings(
    max_examples=int(os.environ.get("EXAMPLES", 15)),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking would convert hundreds more
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])

sizes = st.integers(1, 4)


def agree(function, arrays, shapes, symbolic):
    """`shapes` may name sizes `n`. `arrays(n)` gives the arguments for a value of it."""
    specs = [", ".join(map(str, shape)) for shape in shapes] if symbolic else None
    artifact = export(function, *arrays(5), shapes=specs, constraints=["n >= 5"] if "n" in str(specs) else ())
    expected = {n: function(*map(jnp.asarray, arrays(n))) for n in ((5, 8) if symbolic else (5,))}
    for backend in BACKENDS:
        model = convert(artifact, backend=backend)
        for n, wanted in expected.items():
            assert_matches(model(*arrays(n)), wanted)


def sized(shape, n):
    return [n if size == "n" else size for size in shape]


def floats(*shapes, dtype=np.float32):
    return lambda n: [(4 * rand(*sized(shape, n), seed=i)).astype(dtype) for i, shape in enumerate(shapes)]


def shape_of(draw, least, most):
    return draw(st.lists(sizes | st.just("n"), min_size=least, max_size=most))


def subset(draw, items):
    return [item for item in items if draw(st.booleans())]


@st.composite
def indexing(draw):
    """An operand, indices, the window's sizes, and which axes are batched, indexed and collapsed."""
    shape = shape_of(draw, 1, 4)
    batched = subset(draw, range(len(shape))) if draw(st.booleans()) else []
    others = [axis for axis in range(len(shape)) if axis not in batched]
    assume(others)
    indexed = draw(st.permutations(others))[: draw(st.integers(1, len(others)))]
    collapsed = subset(draw, others)
    window = [
        1 if axis in batched + collapsed else draw(st.just(size) | st.integers(1, 4 if size == "n" else size))
        for axis, size in enumerate(shape)
    ]
    grid = draw(
        st.permutations([*enumerate(shape[axis] for axis in batched), *((None, n) for n in shape_of(draw, 0, 2))])
    )
    grid_batched = [[place for place, _ in grid].index(i) for i in range(len(batched))]
    window_rank = len(others) - len(collapsed)
    offsets = sorted(draw(st.permutations(range(len(grid) + window_rank)))[:window_rank])
    numbers = [tuple(each) for each in (offsets, collapsed, indexed, batched, grid_batched)]
    return shape, [*(size for _, size in grid), len(indexed)], window, numbers


def indices(shape, n):
    return np.random.default_rng(n).integers(-2, 7, sized(shape, n)).astype(np.int32)


@seeded
@given(indexing(), st.sampled_from(["clip", "fill"]))
def test_gather(symbolic, configuration, mode):
    shape, index_shape, window, numbers = configuration

    def function(x, at):
        slice_sizes = [x.shape[axis] if size == "n" else size for axis, size in enumerate(window)]
        return lax.gather(x, at, lax.GatherDimensionNumbers(*numbers), slice_sizes, mode=mode, fill_value=9)

    agree(function, lambda n: [*floats(shape)(n), indices(index_shape, n)], [shape, index_shape], symbolic)


@seeded
@given(
    indexing(),
    st.sampled_from([lax.scatter, lax.scatter_add, lax.scatter_sub, lax.scatter_mul, lax.scatter_min, lax.scatter_max]),
    st.sampled_from(["clip", "drop"]),
)
def test_scatter(symbolic, configuration, scatter, mode):
    shape, index_shape, window, numbers = configuration
    offsets, collapsed, _, batched, _ = numbers
    grid, inside = iter(index_shape), (size for axis, size in enumerate(window) if axis not in collapsed + batched)
    update_shape = [next(inside if axis in offsets else grid) for axis in range(len(index_shape) - 1 + len(offsets))]

    def arrays(n):
        x, updates = floats(shape, update_shape, dtype=np.int32 if scatter is lax.scatter_mul else np.float32)(n)
        # Which of several writes to one element wins is not defined.
        return [x, indices(index_shape, n), np.full_like(updates, 7) if scatter is lax.scatter else updates]

    def function(x, at, updates):
        return scatter(x, at, updates, lax.ScatterDimensionNumbers(*numbers), mode=mode)

    agree(function, arrays, [shape, index_shape, update_shape], symbolic)


@seeded
@given(st.data(), st.sampled_from([np.float32, np.float32, np.int32, np.complex64]), st.booleans())
def test_dot_general(symbolic, data, dtype, closed_over):
    batch, summed, rows, columns = (shape_of(data.draw, 0, 2) for _ in range(4))
    left, right = (data.draw(st.permutations(list(enumerate(batch + summed + own)))) for own in (rows, columns))
    x_shape, y_shape = ([size for _, size in side] for side in (left, right))

    def axes(start, count):
        return [[[i for i, _ in side].index(start + j) for j in range(count)] for side in (left, right)]

    def function(x, y):
        y = floats(y_shape, dtype=dtype)(0)[0] if closed_over and "n" not in y_shape else y
        return lax.dot_general(x, y, (axes(len(batch), len(summed)), axes(0, len(batch))))

    agree(function, floats(x_shape, y_shape, dtype=dtype), [x_shape, y_shape], symbolic)


def numbers_for(draw, rank, low, high):
    return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))


def pairs_for(draw, rank, low):
    return list(zip(numbers_for(draw, rank, low, 3), numbers_for(draw, rank, low, 3)))


@seeded
@given(st.data(), st.integers(1, 3), st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)]), st.booleans())
def test_convolution(symbolic, data, rank, groups, closed_over):
    draw, (feature_groups, batch_groups) = data.draw, groups
    inputs, outputs = numbers_for(draw, 2, 1, 2)
    space = [draw(st.sampled_from([5, 6, "n"])) for _ in range(rank)]
    x_shape = [2 if batch_groups > 1 else draw(st.sampled_from([1, "n"])), inputs * feature_groups, *space]
    w_shape = [outputs * feature_groups * batch_groups, inputs, *numbers_for(draw, rank, 1, 3)]
    layouts = [tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    x_shape, w_shape = (
        [shape[layout.index(i)] for i in range(rank + 2)] for shape, layout in zip((x_shape, w_shape), layouts)
    )
    strides, dilation, spread = (numbers_for(draw, rank, 1, draw(st.integers(1, 2))) for _ in range(3))
    padding = "SAME" if set(spread) == {1} and draw(st.booleans()) else pairs_for(draw, rank, draw(st.integers(-1, 0)))
    assume(padding == "SAME" or set(dilation) == {1} or min(map(min, padding)) >= 0)

    def function(x, w):
        w = rand(*w_shape) if closed_over else w
        numbers = lax.ConvDimensionNumbers(*layouts)
        return lax.conv_general_dilated(x, w, strides, padding, spread, dilation, numbers, feature_groups, batch_groups)

    agree(function, floats(x_shape, w_shape), [x_shape, w_shape], symbolic)


@seeded
@given(st.data(), st.sampled_from([np.float32, np.int32, bool]), st.sampled_from([0, 1]))
def test_pad(symbolic, data, dtype, fill):
    shape = [data.draw(st.sampled_from([2, 3, "n"])) for _ in range(data.draw(st.integers(1, 6)))]
    amounts = [
        (*pair, gap)
        for pair, gap in zip(pairs_for(data.draw, len(shape), -1), numbers_for(data.draw, len(shape), 0, 1))
    ]
    agree(lambda x: lax.pad(x, np.array(fill, dtype), amounts), floats(shape, dtype=dtype), [shape], symbolic)


@seeded
@given(
    st.data(),
    st.sampled_from([(lax.add, 0), (lax.max, -100), (lax.min, 100), (lambda a, b: lax.max(abs(a), abs(b)), 0)]),
    st.sampled_from([np.float32, np.float32, np.int32]),
)
def test_reduce_window(symbolic, data, reducer, dtype):
    draw, (body, initial) = data.draw, reducer
    shape = [draw(st.sampled_from([5, 6, "n"])) for _ in range(draw(st.integers(1, 4)))]
    window = numbers_for(draw, len(shape), 1, 3)
    strides, spread, dilation = (numbers_for(draw, len(shape), 1, draw(st.integers(1, 2))) for _ in range(3))
    padding = draw(st.sampled_from(["SAME", "VALID", pairs_for(draw, len(shape), 0)]))

    def function(x):
        return lax.reduce_window(x, np.array(initial, dtype), body, window, strides, padding, spread, dilation)

    agree(function, floats(shape, dtype=dtype), [shape], symbolic)
