"""Generates seeded inputs that suit what the program does with them."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from jax2tflite.emitter.frontend.constraints import Constraints
from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.uses import Use, uses_of
from jax2tflite.emitter.ir import SMALL, Array, dtypes
from jax2tflite.emitter.parity.samples import Sample, as_port, shape_at

Random = np.random.Generator
Shape = tuple[int, ...]


def _definite(random: Random, shape: Shape) -> Array:
    """Square matrices are symmetric and diagonally dominant, so that any factorization is well-conditioned."""
    x = random.uniform(0.1, 0.9, shape)
    return (x + x.mT) / (2 * shape[-1]) + 2 * np.eye(shape[-1]) if shape[1:] and shape[-1] == shape[-2] else x


STYLES: tuple[Callable[[Random, Shape], Array], ...] = (
    lambda random, shape: random.standard_normal(shape, np.float32),
    lambda random, shape: random.uniform(0.1, 0.9, shape),
    _definite,
    lambda random, shape: random.uniform(1.1, 3, shape),
    lambda random, shape: random.normal(0, 0.02, shape),
    lambda random, shape: random.normal(0, 30, shape),
    lambda random, shape: random.integers(0, 3, shape).astype(float),
)
"""Distributions of floats, in the order in which they are tried until JAX's outputs are finite and not constant."""


def planned_sizes(entry: Entry) -> list[Mapping[str, int]]:
    """The sizes of each ordinary sample. Dimensions differ from each other, so that a mix-up of two shows."""
    names = entry.constraints.names
    if not names:
        return [{}] * (2 if entry.inputs else 1)
    is_large = sum(math.prod(shape_at(port, entry.example)) for port in entry.inputs) > SMALL
    targets = (
        {name: entry.example[name] + step + i % 4 for i, name in enumerate(names)}
        for step in ((1, 2) if is_large or len(names) > 4 else (1, 4, 16))
    )
    *first, last = (entry.constraints.near(target) or entry.example for target in targets)
    return [_apart(entry.constraints, sizes) for sizes in (*first, entry.constraints.enlarged(last))]


def _apart(constraints: Constraints, sizes: Mapping[str, int]) -> Mapping[str, int]:
    """Makes the sizes distinct. The nearest that meet `cache >= tokens` are equal, and would read no earlier row."""
    for name in constraints.names:
        others = {size for other, size in sizes.items() if other != name}
        larger = ({**sizes, name: size} for size in (sizes[name] + 2, sizes[name] + 3, 2 * sizes[name]))
        if sizes[name] in others:
            sizes = next((x for x in larger if x[name] not in others and not constraints.violated(x)), sizes)
    return sizes


def draw(entry: Entry, sizes: Mapping[str, int], number: int, style: int = 0) -> Sample:
    """The same arguments give the same sample."""
    random, uses = np.random.default_rng([number, style]), uses_of(entry.program, sizes)

    def array(port: Port) -> Array:
        shape, use = shape_at(port, sizes), uses[port.name]
        if port.dtype.kind in "biu":
            return _integers(random, shape, port, use, signed=number % 2 == 0 and style == 0)
        x = STYLES[style](random, shape)
        if port.dtype.kind == "c":
            return x + 1j * STYLES[style](random, shape) / (1 if style == 0 else 10)
        is_positive = use.positive or (use.controls_loop and not use.fan_in)  # as a rate or a step size must be
        return abs(x) + 0.1 if is_positive and np.any(x <= 0) else x / math.sqrt(use.fan_in or 1)

    inputs = {port.name: as_port(array(port), port) for port in entry.inputs}
    return Sample(f"generated {number}", "generated", inputs, sizes)


def _integers(random: Random, shape: Shape, port: Port, use: Use, signed: bool) -> Array:
    least, greatest = dtypes.limits(port.leaf.dtype)
    if port.role == "mask" and use.limit is None:
        mask = np.asarray(random.random(shape) < 0.8)
        mask[(..., slice(1)) if shape else ()] = True  # a row with nothing to attend to is 0 / 0
        return mask
    if use.limit is not None:
        low, high = int(use.is_length and use.limit > 2), max(use.limit - 1, 0)
    elif port.leaf.jax_dtype.startswith("key") or dtypes.bits(port.leaf.dtype) <= 8:
        low, high = least, greatest
    elif use.controls_loop:
        low, high = 1, 9
    elif dtypes.is_unsigned(port.dtype) and signed:
        low, high = least, greatest
    else:
        low, high = (-20, 20) if signed else (1, 9)
    if use.controls_loop and use.limit is not None:
        high = min(high, 64)
    return random.integers(max(low, least), min(high, greatest), shape, port.dtype, endpoint=True)
