"""No iteration of a loop copies a large buffer of which it touches a few rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import both, result_shapes
from tests.support import BUILTINS, check, rand


def ints(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(np.int32)


def largest_in_a_step(model):
    """The most elements that an op gives in an innermost loop, per iteration. An unrolled body has a TANH for each."""
    codes, graphs = model.unpacked.operatorCodes, model.unpacked.subgraphs

    def named(name, graph):
        return [op for op in graph.operators if BUILTINS[codes[op.opcodeIndex].builtinCode] == name]

    bodies = (graphs[op.builtinOptions.bodySubgraphIndex] for graph in graphs for op in named("WHILE", graph))
    tensors = ((x, x.tensors[op.outputs[0]]) for x in bodies if not named("WHILE", x) for op in x.operators)
    return max((np.prod(y.shape) / max(1, len(named("TANH", x))) for x, y in tensors if y.shape is not None), default=0)


def running(xs, reverse=False):
    def step(state, x):
        state = jnp.tanh(state + x)
        return state, (state * 2, state.argmax())

    return lax.scan(step, jnp.zeros(xs.shape[1:]), xs, reverse=reverse)


@pytest.mark.parametrize(("iterations", "reverse"), [(60, False), (67, True), (1031, False), (1024, True)])
def test_a_long_scan_stacks_its_results_in_blocks(iterations, reverse):
    assert largest_in_a_step(check(lambda xs: running(xs, reverse), rand(iterations, 200))) < 30 * 200


@both
@pytest.mark.parametrize(("shapes", "reverse"), [("t, 200", False), ("t, 200", True), ("40, n", False)])
def test_blocks_work_for_any_size(shapes, reverse, backend):
    more = [(rand(t, 200),) for t in (1, 10, 23, 144, 1200)] if "t" in shapes else [(rand(40, 3),)]
    check(lambda xs: running(xs, reverse), rand(40, 200), shapes=(shapes,), more=more, backend=backend)


def test_a_buffer_that_the_loop_reads_whole_stays_as_it_is():
    def function(x):
        return lax.fori_loop(0, 64, lambda i, rows: rows.at[i].set(rows.mean(0)), x)

    assert check(function, rand(256, 200), backend="direct").counts["WHILE"] == 1


def test_a_map_needs_no_loop_unless_it_saves_memory():
    def cheap(xs, table, picks):
        def one(pair):
            x, pick = pair
            square = jnp.pad(x.reshape(2, 3).T, 1)[::-1]
            return square @ square.T, jnp.cumsum(x)[pick], table[:, pick], x.reshape(2, 3)[:, pick % 3], x.argmax()

        return lax.map(one, (xs, picks))

    assert "WHILE" not in check(cheap, rand(20, 6), rand(4, 6), ints(0, 6, 20, 2)).ops
    costly = check(lambda xs: lax.map(lambda x: jnp.sin(jnp.outer(x, x)).sum(0), xs), rand(20, 50), backend="direct")
    assert "WHILE" in costly.ops


WRITES = {
    "add": lambda table, at, rows: table.at[at].add(rows),
    "set": lambda table, at, rows: table.at[at[0]].set(rows[0]),
    "max": lambda table, at, rows: table.at[at].max(rows),
    "twice": lambda table, at, rows: table.at[at[0]].add(rows[0]).at[at[1:], 3].add(rows[1:, 0]),
    "elements": lambda table, at, rows: table.at[at[0], at[1] % 16].set(rows[0, 0]),
    "where": lambda table, at, rows: jnp.where(at[1] > 0, table.at[at[0]].set(rows[0]), table),
    "cond": lambda table, at, rows: lax.cond(at[1] > 0, lambda: table, lambda: table.at[at].add(rows * rows)),
    "window": lambda table, at, rows: lax.dynamic_update_slice(table, rows[:, :5], (at[0], at[1])),
}
READS = {
    "rows": lambda table, at: table[at],
    "elements": lambda table, at: table[at, at % 16][:, None],
    "window": lambda table, at: lax.dynamic_slice(table, (at[1], 0), (3, 16)),
    "fixed": lambda table, at: table[2:8:2] + table[-1],
}


def places(iterations):
    """Indices that repeat within an iteration and between iterations. Some are out of range."""
    at = ints(-6, 9, iterations, 3)
    return np.where(ints(0, 20, iterations, 3) == 0, 5000, at)


@pytest.mark.parametrize("write", WRITES)
def test_writes_that_are_never_read_sink_out_of_the_loop(write):
    def function(table, ats, rows):
        def step(carry, x):
            state = jnp.tanh(carry[1] + x[1])
            return (WRITES[write](carry[0], x[0], state), state), None

        return lax.scan(step, (table, rows[0]), (ats, rows))[0]

    backend = {} if write == "add" else {"backend": "direct"}
    assert largest_in_a_step(check(function, rand(3000, 16), places(50), rand(50, 3, 16), **backend)) < 3000


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize(("write", "read"), list(zip(WRITES, [*READS, *READS])))
def test_any_other_rows_go_through_working_sets_or_a_journal(write, read, is_known):
    def function(table, ats, rows):
        def step(table, x):
            at = x[0] if is_known else x[0] + (table[0, 0] > 0)
            table = WRITES[write](table, at, jnp.tanh(READS[read](table, at[::-1]) + x[1]))
            return table, READS[read](table, at)

        return lax.scan(step, table, (ats, rows))

    backend = {} if write == "add" else {"backend": "direct"}
    model = check(function, rand(3000, 16), places(101), rand(101, 3, 16), **backend)
    assert largest_in_a_step(model) < 6000
    assert is_known or "ARG_MAX" in model.ops


@both
def test_a_step_with_known_rows_costs_the_same_at_any_size(backend):
    def function(table, at):
        return lax.fori_loop(0, len(at), lambda i, x: x.at[at[i, 0]].add(jnp.tanh(x[at[i, 1]])), table)

    for rows in (3000, 300_000):
        assert largest_in_a_step(check(function, rand(rows, 16), ints(0, 900, 2500, 2), backend=backend)) <= 32 * 16


def test_two_buffers_that_read_each_other():
    def function(first, second, ats):
        def step(tables, at):
            first = tables[0].at[at[0]].set(jnp.tanh(tables[0][at[1]] + tables[1][at[2]]))
            return (first, tables[1].at[at[1]].add(first[at[2]])), None

        return lax.scan(step, (first, second), ats)[0]

    model = check(function, rand(3000, 16), rand(4000, 16), places(130), backend="direct")
    assert largest_in_a_step(model) < 3000


def test_a_journal_serves_a_loop_with_a_data_dependent_condition():
    def function(links, first):
        def step(state):
            at, links = state
            return links[at], links.at[at].set(-1)

        return lax.while_loop(lambda state: state[1][state[0]] >= 0, step, (first, links))

    links = ints(0, 40000, 40000)
    model = check(function, links, np.int32(5), more=[(links * 0 - 1, np.int32(1)), (links, np.int32(77))])
    assert largest_in_a_step(model) < 1000


WINDOWS = {
    "last row": (0, 300, lambda i, rows, x: rows.at[i].set(jnp.tanh(rows[i - 1] + x[i]))),
    "both sides": (3, 290, lambda i, rows, x: rows.at[i].add(jnp.tanh(rows[i - 3] - rows[i - 1] * rows[i + 2]))),
    "backwards": (1, 300, lambda i, rows, x: rows.at[299 - i].set(jnp.tanh(rows[300 - i] + x[i]))),
    "columns": (1, 200, lambda i, rows, x: rows.at[:, i].set(jnp.tanh(rows[:, i - 1] + x[:, i]))),
    "pairs": (1, 150, lambda i, rows, x: lax.dynamic_update_slice(rows, jnp.tanh(x[:2] + rows[2 * i - 1]), (2 * i, 0))),
    "far back": (0, 300, lambda i, rows, x: rows.at[i].set(jnp.tanh(rows[i // 2] + x[i]))),
    "round and round": (0, 700, lambda i, rows, x: rows.at[i % 300].set(jnp.tanh(rows[i % 300] + rows[i % 300 - 1]))),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_rows_that_the_counter_decides(name):
    first, end, step = WINDOWS[name]

    def function(rows, x):
        return lax.fori_loop(first, end, lambda i, rows: step(i, rows, x), rows)

    backend = {} if name == "last row" else {"backend": "direct"}
    assert largest_in_a_step(check(function, rand(300, 200), rand(300, 200, seed=1), **backend)) < 8000


def test_a_buffer_of_any_length():
    def function(x):
        return lax.fori_loop(0, x.shape[0], lambda i, rows: rows.at[i].set(jnp.tanh(rows[i - 1] + x[i])), x * 2)

    check(function, rand(150, 20), shapes=("t, _",), more=[(rand(1, 20),), (rand(64, 20),)])


def test_a_row_at_a_fixed_distance_is_read_without_a_search():
    def function(rows):
        return lax.fori_loop(0, 300, lambda i, x: x.at[i].set(jnp.tanh(x[i - 1] - x[i - 2] + x[i])), rows)

    assert "ARG_MAX" not in check(function, rand(300, 200), backend="direct").ops


def test_a_small_body_is_unrolled_within_a_budget_and_a_large_one_is_not():
    small = check(lambda xs: lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, xs[0], xs)[1], rand(2050, 256))
    assert small.counts["TANH"] > 32 and len(small.ops) < 1000
    weights = rand(256, 256) / 16
    large = check(lambda xs: lax.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, xs[0], xs)[1], rand(300, 256))
    assert large.counts["FULLY_CONNECTED"] == 1


@both
def test_stitching_tiles_is_one_scatter_of_whole_cells(backend):
    def stitch(tiles):
        def add(i, image):
            corner = i // 6 * 24, i % 6 * 24
            return lax.dynamic_update_slice(image, lax.dynamic_slice(image, corner, (32, 32)) + tiles[i], corner)

        return lax.fori_loop(0, 36, add, jnp.zeros((152, 152)))

    model = check(stitch, rand(36, 32, 32), backend=backend)
    assert "WHILE" not in model.ops and [shape[1] for shape in result_shapes(model, "SCATTER_ND")] == [8]


def test_weighted_overlap_add_of_any_length():
    def added(signal, start, frame):
        return lax.dynamic_update_slice(signal, frame + lax.dynamic_slice(signal, [start], [400]), [start])

    def function(frames):
        def step(i, sums):
            return added(sums[0], 160 * i, frames[i] * window), added(sums[1], 160 * i, window**2)

        window, empty = jnp.hanning(400) + 0.1, jnp.zeros(160 * frames.shape[0] + 240)
        return jnp.divide(*lax.fori_loop(0, frames.shape[0], step, (empty, empty)))

    model = check(function, rand(50, 400), more=[(rand(1, 400),)], shapes=["t, _"], backend="direct")
    assert "WHILE" not in model.ops and {shape[1] for shape in result_shapes(model, "SCATTER_ND")} == {80}


@pytest.mark.parametrize("groups", [1, 2])
def test_decoding_carries_only_the_rows_that_it_writes(groups):
    weights = rand(3, 32, 4, 8) / 6

    def decode(x, keys, values, offset):
        def step(i, state):
            x, keys, values = state
            query, *rows = jnp.einsum("d,pdhk->phk", x, weights)[:, None, None]
            keys, values = (
                lax.dynamic_update_slice_in_dim(cache, row[:, :, ::groups], offset + i, 1)
                for cache, row in zip((keys, values), rows)
            )
            mixed = jax.nn.dot_product_attention(query, keys, values, mask=jnp.arange(2048)[None] <= offset + i)
            return jnp.tanh(x + mixed.ravel()), keys, values

        return lax.fori_loop(0, 20, step, (x, keys, values))

    given = rand(32), *(rand(1, 2048, 4 // groups, 8, seed=seed) for seed in range(2))
    model = check(decode, *given, np.int32(100), more=[(*given, np.int32(2040))], backend="direct")
    assert all(np.prod(shape) <= 20 * 32 for shape in result_shapes(model, "DYNAMIC_UPDATE_SLICE"))


@pytest.mark.parametrize(("shape", "window"), [((100_000,), (300,)), ((600, 700, 2), (12, 10, 2))])
def test_blending_windows_at_any_place_copies_no_whole_buffer(shape, window):
    def blend(image, tiles, corners):
        def step(i, image):
            old = lax.dynamic_slice(image, corners[i], window)
            return lax.dynamic_update_slice(image, jnp.tanh(old) + tiles[i], corners[i])

        return lax.fori_loop(0, 50, step, image)

    corners = np.where(ints(0, 9, 50, len(shape)) == 0, 200_000, ints(-5, 30, 50, len(shape)))
    model = check(blend, rand(*shape), rand(50, *window), corners, backend="direct")
    assert largest_in_a_step(model) < np.prod(shape) / 8
