"""Generates ordinary inputs and edge-case inputs."""

import numpy as np

from tools.fuzz.programs import Array

_ROUND_NUMBERS = [0, 0, 1, -1, 0.5, -0.5, 2, 3, -3, 6, 255]
_EDGES = [0, -1, 31, 32, 127, 128, 255, 256, 2**24 + 1, 2**31 - 1, -(2**31)]


def draw(rng: np.random.Generator, dtype: str, shape: tuple[int, ...], *, plain: bool, finite: bool) -> Array:
    if dtype == "bool":
        x = np.array(rng.random(shape) < (0.5 if plain else rng.choice([0, 0.5, 0.5, 0.8, 1])))
    elif dtype == "float32":
        x = np.array(rng.normal(size=shape) if plain else _awkward_floats(rng, shape, finite))
    else:
        x = np.array(rng.integers(-2, 6, shape))
        x = x if plain or rng.random() < 0.6 else _sprinkled(rng, x, rng.choice(_EDGES, shape))
    if shape and not plain and rng.random() < 0.4:
        rows = x.reshape(-1, shape[-1])
        rows[rng.integers(len(rows))] = 0
    return x.astype(dtype)


def _awkward_floats(rng: np.random.Generator, shape: tuple[int, ...], finite: bool) -> Array:
    normal = rng.normal(size=shape)
    styles = [
        normal * 10 ** rng.uniform(-6, 4),
        normal * 10 ** rng.uniform(-6, 4, shape),
        abs(normal) * rng.choice([1, -1, 100, -100]),
        _sprinkled(rng, normal, np.zeros(shape)),
        rng.choice(_ROUND_NUMBERS, shape),
        rng.choice(rng.normal(size=2), shape),
        np.full(shape, rng.choice(_ROUND_NUMBERS)),
    ]
    x = styles[rng.integers(len(styles))]
    return x if finite or rng.random() < 0.6 else _sprinkled(rng, x, rng.choice([np.nan, np.inf, -np.inf], shape))


def _sprinkled(rng: np.random.Generator, x: Array, others: Array) -> Array:
    return np.where(rng.random(np.shape(x)) < 0.25, others, x)
