"""Seeded random graphs. A seed gives the same steps in any workspace."""

import random

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, I32, b, constant, ops

INTEGERS = [0, 1, -1, 2, 3, 7, 31, 255, -128, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -7.25, 1e-30, 88.0, -1e30, 3e38]
SPECIALS = [np.inf, -np.inf, np.nan]
INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


def array(draw, shape, dtype, floats=FLOATS + SPECIALS):
    numbers = {"b": [0, 1], "f": floats}.get(dtype.kind, INTEGERS)
    return np.array(draw.choices(numbers, k=int(np.prod(shape)))).astype(dtype).reshape(shape)


def _moved(draw, x):
    axis = draw.randrange(x.rank)
    size = x.shape[axis]
    start = draw.randrange(size)
    indices = [draw.randrange(size) for _ in range(2)] if draw.random() < 0.5 else list(range(size))[::-1]
    return draw.choice(
        [
            lambda: b.transpose(x, draw.sample(range(x.rank), x.rank)),
            lambda: b.reshape(x, draw.sample(x.shape, x.rank)),
            lambda: b.reverse(x, axis),
            lambda: b.slice_axis(x, axis, start, draw.randint(start + 1, size), draw.randint(1, 2)),
            lambda: b.pad_axis(x, axis, draw.randint(0, 1), draw.randint(0, 1), draw.randint(0, 1)),
            lambda: b.concatenate([x, b.full(x.shape, 1, x.dtype)], axis),
            lambda: b.gather(x, b.vector(indices), axis),
            lambda: b.broadcast_to(b.slice_axis(x, axis, start, start + 1), x.shape),
            lambda: b.update_slice(b.full(x.shape, 0, x.dtype), b.slice_axis(x, axis, 0, 1), [start] * x.rank),
        ]
    )()


def _computed(draw, x, y):
    axes = draw.sample(range(x.rank), draw.randint(1, x.rank))
    steps = [
        lambda: b.cast(x, draw.choice([BOOL, I32, F32, INT8, UINT8])),
        lambda: b.apply(draw.choice([ops.Equal, ops.NotEqual]), x, y),
        lambda: b.where(b.cast(y, BOOL), x, y),
    ]
    if x.dtype == BOOL:
        steps += [lambda: ~x, lambda: b.apply(draw.choice([ops.And, ops.Or, ops.Xor]), x, y)]
        return draw.choice([*steps, lambda: b.reduce(draw.choice([ops.AnyTrue, ops.AllTrue]), x, axes, True)])()
    binary = [ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum, ops.Less, ops.LessEqual]
    steps += [lambda: b.apply(draw.choice(binary), *draw.sample([x, y], 2))] * 4
    steps += [lambda: -x, lambda: abs(x), lambda: b.reduce(draw.choice([ops.Max, ops.Min]), x, axes, True)]
    if x.dtype == F32:
        unary = [ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt, ops.Tanh, ops.Logistic, ops.Floor, ops.Sign, ops.Sin, ops.Relu]
        return draw.choice([*steps, lambda: x / y, lambda: draw.choice(unary)(x), lambda: draw.choice(unary)(x)])()
    steps += [
        lambda: b.apply(draw.choice([ops.And, ops.Or, ops.Xor]), x, y),
        lambda: b.apply(draw.choice([ops.Div, ops.FloorDiv, ops.FloorMod]), x, b.maximum(y, 1)),
        lambda: b.apply(draw.choice([ops.ShiftLeft, ops.ShiftRight, ops.ShiftRightUnsigned]), x, b.clip(y, 0, 7)),
        lambda: b.clip(x, 0, draw.randint(1, 9)),
        lambda: b.reduce(ops.Sum, x, axes, True),
    ]
    return draw.choice(steps)()


def graph(seed, floats=FLOATS + SPECIALS, steps=20):
    """The value of each step, and an array for each input."""
    draw = random.Random(seed)
    given = {ops.Input((2, 1, 3), dtype): array(draw, (2, 1, 3), dtype, floats) for dtype in (F32, I32, BOOL, UINT8)}
    values = list(given)
    for _ in range(steps):
        x = draw.choice(values[-4:] if draw.random() < 0.7 else values)
        alike = [y for y in values if (y.shape, y.dtype) == (x.shape, x.dtype)]
        fixed = constant(array(draw, draw.choice([(), x.shape]), x.dtype))
        y = draw.choice(alike) if draw.random() < 0.5 else fixed
        values.append(_moved(draw, x) if draw.random() < 0.35 else _computed(draw, x, y))
    return values, given
