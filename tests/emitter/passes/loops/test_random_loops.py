"""Seeded loops that read and write a small buffer in many ways, with the passes set to treat it as large."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.passes.loops import (
    blocks,
    cells,
    journals,
    overlays,
    recurrences,
    redirection,
    working_sets,
    writes,
)
from tests.support import check, rand

ROWS, WIDTH = 40, 3
PLACES = [
    lambda i, at: i,
    lambda i, at: i - 1,
    lambda i, at: i + 2,
    lambda i, at: ROWS - 1 - i,
    lambda i, at: 2 * i,
    lambda i, at: i % 7,
    lambda i, at: at[0],
    lambda i, at: at[1] + i // 9,
]
READS = [
    lambda x, p, at: x[p],
    lambda x, p, at: x[p, ::-1] + x[0],
    lambda x, p, at: x[p, at[1] % WIDTH] * jnp.ones(WIDTH, x.dtype),
    lambda x, p, at: x[at].sum(0),
    lambda x, p, at: lax.dynamic_slice_in_dim(x, p, 2).max(0),
    lambda x, p, at: x.at[p].get(mode="fill", fill_value=1),
    lambda x, p, at: lax.fori_loop(0, 9, lambda k, row: jnp.maximum(row, x[p - k]), x[p]),
    lambda x, p, at: lax.cond(at[0] > 2, lambda: x[p], lambda: x[p + 1]),
]
WRITES = [
    lambda x, p, at, row: x.at[p].set(row),
    lambda x, p, at, row: x.at[p].add(row),
    lambda x, p, at, row: x.at[p, 1].set(row[0]),
    lambda x, p, at, row: x.at[p, 1:].min(row[:2]),
    lambda x, p, at, row: x.at[at + p].add(row),
    lambda x, p, at, row: x.at[at, at % WIDTH].max(row[:2]),
    lambda x, p, at, row: lax.dynamic_update_slice(x, jnp.stack([row, -row]), (p, 0)),
    lambda x, p, at, row: lax.dynamic_update_slice(x, row[None, :2], (p, at[0])),
    lambda x, p, at, row: x.at[p].set(x[p] - row),
    lambda x, p, at, row: x.at[p].set(x[p + 1] + row),
    lambda x, p, at, row: modified(x, (p, 0), (2, WIDTH), lambda old: old + row),
    lambda x, p, at, row: modified(x, (2 * p, at[0]), (4, 2), lambda old: jnp.maximum(row[:2], old)),
]


def blended(old, new):
    return old[::-1, ::-1] / 2 + new


def modified(x, corner, window, change):
    return lax.dynamic_update_slice(x, change(lax.dynamic_slice(x, corner, window)), corner)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch, seed):
    settings = {
        cells: {"_FEW_CELLS": 0, "_FEW_ROWS": 1000 * (seed % 3 != 2)},
        redirection: {"_LEAST_BUFFER": 0},
        working_sets: {"_SHORTEST": 2, "_BLOCKS": 2, "_LEAST_SHARE": 1},
        journals: {"_LEAST_SHARE": 1, "_LEAST_BLOCK": 2},
        writes: {"_LEAST_BUFFER": 0, "_LEAST_SHARE": 1},
        overlays: {"_LEAST_BUFFER": 0, "_LEAST_SHARE": 0},
        blocks: {
            "_MIN_ITERATIONS": 0,
            "_LEAST_STACKED": 0,
            "_LOOP_STARTUP": 1,
            "_FITS_CACHE": 16,
            "_LEAST_PIECE": 16,
            "_MOST_INNER": 3,
            "_MOST_OUTER": 2,
            "_ASSUMED_LENGTH": 32,
        },
        recurrences: {"_MIN_ITERATIONS": 0},
    }
    for module, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 15))))
def test_a_random_loop(seed):
    random = np.random.default_rng(seed)

    def some(choices, *counts):
        return [
            (random.choice(choices), random.choice(PLACES[: random.choice([4, 8])]))
            for _ in range(random.choice(counts))
        ]

    before, written, after = some(READS, 0, 1, 2), some(WRITES, 1, 1, 2), some(READS, 0, 0, 1)
    first, reverse, dtype = random.integers(3), random.random() < 0.3, random.choice([np.float32, np.int32])

    def function(buffer, ats, rows):
        def step(state, inputs):
            (i, x), (at, row) = state, inputs
            at = at + (x[0, 0] > 0) if seed % 3 == 1 else at  # then no row is known before the loop
            row = row + sum(read(x, place(i, at), at) for read, place in before)
            row = jnp.tanh(row) if dtype == np.float32 else row % 100
            for write, place in written:
                x = write(x, place(i, at), at, row)
            return (i + 1, x), row + sum(read(x, place(i, at), at) for read, place in after)

        return lax.scan(step, (first, buffer), (ats, rows), reverse=reverse)

    def sample(iterations):
        floats = (rand(n, WIDTH, seed=seed) * 3 for n in (ROWS, iterations))
        buffer, rows = (x.astype(dtype) for x in floats)
        return buffer, random.choice(np.int32([-3, 0, 1, 2, 3, 4, 5, 99]), (iterations, 2)), rows

    symbolic = {"shapes": (None, "t, _", "t, _"), "more": [sample(1), sample(50)]} if seed % 4 == 0 else {}
    check(function, *sample(random.choice([19, 37, ROWS])), backend="tf" if seed % 7 == 6 else "direct", **symbolic)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 15))))
def test_a_random_loop_over_windows(seed):
    """Windows overlap, and start out of range. The window that is read is the one that is written, or a near miss."""
    random = np.random.default_rng(seed)
    window, hops = random.choice([1, 2, 4, 6], 2).tolist(), random.choice([0, 1, 2, 4, 2**30 + 6], 2).tolist()
    combine = [jnp.add, jnp.subtract, jnp.maximum, jnp.minimum, lambda old, new: new - old, blended][seed % 6]
    miss, is_given, repeats = random.choice([0, 0, 0, 1]), random.random() < 0.4, random.choice([1, 1, 2])

    def function(image, tiles, places):
        def step(i, image):
            down, across = places[i] if is_given else (i // 5 - 1, i % 5)
            corner = down * hops[0], across * hops[1]
            for _ in range(repeats):
                old = lax.dynamic_slice(image, (corner[0] + miss, corner[1]), window)
                image = lax.dynamic_update_slice(image, combine(old, tiles[i]), corner)
            return image

        return lax.fori_loop(0, tiles.shape[0] - 1, step, image), image

    def sample(count):
        return rand(12, 18, seed=seed), rand(count, *window), random.integers(-4, 9, (count, 2), np.int32)

    image, tiles, places = sample(30)
    tiles[random.integers(29), 0, 0] = random.choice([np.nan, np.inf, 1])
    symbolic = {"shapes": (None, "t, _, _", "t, _"), "more": [sample(1), sample(2)]} if seed % 5 == 0 else {}
    shift = 1 if seed % 2 else 0  # with one iteration more, a symbolic loop provably runs
    padded = lambda image, *xs: function(image, *(jnp.concatenate([x, x[:shift]]) for x in xs))  # noqa: E731
    check(padded, image, tiles, places, backend="direct", **symbolic)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 15))))
def test_a_random_loop_of_products_with_its_buffer(seed):
    """Rows are written twice, out of range or never, and the buffer is read before or after the write."""
    random = np.random.default_rng(seed)
    place, write = (
        random.choice(PLACES),
        random.choice([*WRITES[:2], lambda x, p, at, row: modified(x, (p, 0), (1, WIDTH), lambda _: row[None])]),
    )
    fill, is_late = random.choice([None, None, 0, 0.5]), random.integers(2, size=2)
    scores = random.choice([lambda x, q: x @ q, lambda x, q: q @ x.T, lambda x, q: (x[None] @ q[:, None])[0, :, 0]])
    mixed = random.choice([lambda x, s: s @ x, lambda x, s: x.T @ s, lambda x, s: s @ x + x[0]])

    def function(buffer, ats, rows):
        def step(state, inputs):
            (i, x, query), (at, row) = state, inputs
            both = x, write(x, place(i, at), at, row + query)
            query = jnp.tanh(mixed(both[is_late[0]], jnp.sin(scores(both[is_late[1]], query) + 1)) / ROWS)
            return (i + 1, both[1], query), query

        return lax.scan(step, (0, buffer if fill is None else jnp.full_like(buffer, fill), rows[0]), (ats, rows))

    ats = random.choice(np.int32([-3, 0, 1, 2, 3, 4, 5, 99]), (19, 2))
    check(function, rand(ROWS, WIDTH), ats, rand(19, WIDTH), backend="tf" if seed % 7 == 6 else "direct", tol=1e-3)
