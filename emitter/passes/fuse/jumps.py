"""Finds every place where a function of one float may jump, so that no sampling of it steps over one."""

from collections.abc import Sequence

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, I32, Array, Value, evaluate, ops

_Monotone = (
    ops.Neg | ops.Abs | ops.Square | ops.Exp | ops.Log | ops.Sqrt | ops.Rsqrt | ops.Tanh | ops.Logistic | ops.Elu
    | ops.Relu | ops.Relu6 | ops.LeakyRelu | ops.Arithmetic | ops.Maximum | ops.Minimum
)  # fmt: skip
"""In one operand, while that keeps its sign."""
_Continuous = _Monotone | ops.Gelu | ops.HardSwish | ops.Pow
_SPLITS, _MOST_POINTS = 64, 1 << 16


def with_all_jumps(grid: Array, x: Value, steps: Sequence[Value]) -> Array | None:
    """The grid, and the floats on either side of each jump. None if those cannot be found for certain.

    Only a comparison may make the function jump, and only one of a constant with a chain of ops that each take one
    operand, or choose among chains. Once the points include where each link changes its sign or its choice, the chain
    is monotone between any two.
    So a comparison whose operands lie in the same order at both does not change in between.
    """
    chains, watched = {x}, [x]
    for node in steps:
        operands = {each for each in node.inputs if not each.is_constant and each.dtype != BOOL}
        is_link = (len(operands) == 1 or isinstance(node, ops.Select)) and operands <= chains
        if is_link and isinstance(node, _Monotone | ops.Select):
            chains.add(node)
        elif isinstance(node, ops.Comparison) and node.x.dtype == F32:
            if not is_link:
                return None
        elif node.dtype != BOOL and not (node.dtype == F32 and isinstance(node, _Continuous | ops.Select)):
            return None
        if is_link and node.dtype == F32:
            watched.append(node)
        elif is_link and isinstance(node, ops.Comparison):
            watched += [node, node.x < node.y]

    ranks = np.unique(_ranked(grid.view(I32)))
    while ranks.size < _MOST_POINTS:
        points = _ranked(ranks).astype(I32).view(F32)
        classes = np.stack([np.nan_to_num(np.sign(y * 1.0), nan=2) for y in _at(points, x, watched)])
        (gaps,) = np.nonzero(np.diff(classes).any(0) & (np.diff(ranks) > 1))
        if not gaps.size:
            return points
        ranks = np.union1d(ranks, np.linspace(ranks[gaps], ranks[gaps + 1], _SPLITS).round().astype(np.int64))
    return None


def _at(points: Array, x: Value, values: Sequence[Value]) -> list[Array]:
    return [np.broadcast_to(y, points.shape) for y in evaluate(values, {x: points})]


def _ranked(words: Array) -> Array:
    """From the bits of floats to integers in the same order, and back."""
    return np.where(words < 0, words ^ 0x7FFFFFFF, words).astype(np.int64)
