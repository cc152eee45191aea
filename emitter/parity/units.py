"""Finds the elements of an output that share a unit, however much their sizes differ.

A rare class of a softmax is small because it is switched off, and matters as little as its size says. A score beside a
box in pixels is small because its unit is. The numbers alone cannot tell these apart, but the program's last ops can.
"""

import math

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import Array, Value, dims, ops, walk

_DEEPEST, _LOG_SUM_EXP_OPS = 32, 4
OWN, OPAQUE = 0.0, -1.0
"""An element that may have a unit of its own, and one that comes out of a loop or a branch."""


def units_of(entry: Entry, port: Port) -> Array:
    """An array in the output's shape at the entry's example sizes. Elements with one positive number share a unit."""
    found: dict[Value, Array] = {}

    def shape(node: Value) -> tuple[int, ...]:
        return tuple(max(0, int(dims.evaluate(size, {"unknown": 1, **entry.example}))) for size in node.shape)

    def units(node: Value, depth: int) -> Array:
        if node not in found:
            found[node] = np.broadcast_to(inferred(node, depth + 1) if depth < _DEEPEST else OWN, shape(node))
        return found[node]

    def inferred(node: Value, depth: int) -> Array | float:
        match node:
            case ops.Reshape(x) if math.prod(shape(x)) == math.prod(shape(node)):
                return units(x, depth).reshape(shape(node))
            case ops.Transpose() | ops.Concatenate() | ops.Reverse():
                return np.asarray(node.evaluate(*(units(x, depth) for x in node.sources)))
            case ops.Slice(x, start, stop, step):
                bounds = (
                    [int(dims.evaluate(n, {"unknown": 1, **entry.example})) for n in each]
                    for each in (start, stop, step)
                )
                return units(x, depth)[tuple(map(slice, *bounds))]
            case ops.Result():
                return OPAQUE
            case ops.Mul(x, y) | ops.Div(x, y) if y.is_constant and not x.is_constant:
                return _scaled(units(x, depth), y.data)
            case ops.Mul(x, y) if x.is_constant:
                return _scaled(units(y, depth), x.data)
            case _ if _is_switch(node):
                return math.log(3 + len(found) + depth / _DEEPEST)
            case _ if (operand := _only_signal(node)) is not None:
                return units(operand, depth)
            case ops.Reduction(x=x) | ops.Pool(x=x) | ops.Gather(x=x):
                # A rectified channel that is nearly always zero no longer shows that once it is pooled.
                is_switched = isinstance(x, ops.Maximum | ops.Minimum) or _is_one_unit(units(x, depth))
                return math.log(3 + len(found) + depth / _DEEPEST) if is_switched else OWN
        return OWN

    return units(entry.program.outputs[port.name], 0)


def _is_one_unit(units: Array) -> bool:
    return bool(units.size and units.min() == units.max() > 0)


def _scaled(units: Array, factor: Array) -> Array:
    return np.where(units > 0, units * np.abs(factor.astype(np.complex128)), units)


def _is_switch(node: Value) -> bool:
    """Whether it is a sigmoid, a softmax or its logarithm, an exponential, or a gated activation such as GELU."""
    match node:
        case ops.Exp() | ops.Logistic() | ops.Softmax():
            return True
        case ops.Div(_, ops.Add(x, y)):
            return isinstance(x, ops.Exp) or isinstance(y, ops.Exp)
        case ops.Sub(_, total) if not _is_signal(total, node):
            near = walk([total], lambda x: x.height < total.height - _LOG_SUM_EXP_OPS)
            return any(isinstance(x, ops.Log) for x in near)
        case ops.Mul(x, y) | ops.Select(_, x, y):
            return _is_signal(x, node) and _is_signal(y, node)
    return False


def _is_signal(x: Value, reader: Value) -> bool:
    """As opposed to a constant, or to something that is broadcast, such as a mask or a norm."""
    return x.shape == reader.shape and not x.is_fixed and not isinstance(x, ops.Broadcast)


def _only_signal(node: Value) -> Value | None:
    """The operand of an op that masks, normalizes, clips or converts it, and so keeps its units."""
    if isinstance(node, ops.Add | ops.Sub):
        is_kept = any(x.scalar is not None for x in node.inputs)
    else:
        is_kept = isinstance(node, ops.Mul | ops.Div | ops.Select | ops.Maximum | ops.Minimum | ops.Cast | ops.Neg)
    signals = [x for x in node.inputs if not x.is_discrete and _is_signal(x, node)]
    return signals[0] if is_kept and len(signals) == 1 else None
