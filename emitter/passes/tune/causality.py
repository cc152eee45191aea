"""Proves that attention is causal: that a token attends to its own row of the KV cache, and to no later one."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax2tflite.emitter.ir import BOOL, I32, Dim, Value, b, constant, dims, ops, walk
from jax2tflite.emitter.ir.evaluation import compute
from jax2tflite.emitter.passes.tune.digits import Digit, Digits, Untraceable, before_broadcast, before_views, by_axis

_HIDING = -1e4
"""A mask adds at most this to a hidden score. The function itself relies on its scores differing by less."""
_ON_SIZES: Mapping[type[Value], Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Maximum: dims.maximum,
    ops.Minimum: dims.minimum,
}


class Function(NamedTuple):
    """A scalar function of one element of a tensor, and of its indices."""

    result: Value
    argument: Value


class Indices:
    """Writes masks as scalar functions of the first token's position, the token's number and the cache's row."""

    def __init__(self, positions: Value, rows: Digit) -> None:
        self.first, self.token, self.row = (ops.Variable((), I32) for _ in range(3))
        self.tokens: Digit | None = None
        """The digit that counts the tokens, once a mask has shown it."""
        self._positions, self._rows = positions, rows

    def element(self, x: Value, digits: Digits) -> Value:
        """Raises `Untraceable` if `x` depends on anything else. A digit with a stride of 0 is always 0."""
        x, digits = before_views(x, digits)
        match x:
            case ops.Constant() | ops.Sizes() if x.size == 1:
                return b.reshape(x, ())
            case ops.Constant():
                return self._linear(x, digits)
            case ops.Iota() if len(digits) == 1:
                return self._index(digits[0])
            case ops.Broadcast():
                return self.element(x.x, before_broadcast(x.compact, x, digits))
            case ops.Elementwise():
                return x.on(self.element(each, before_broadcast(each.shape, x, digits)) for each in x.inputs)
            case ops.Slice(source, start) if x.size == 1 and set(start) == {0}:
                return self.element(source, [Digit(size, 0) for size in source.shape if size != 1])
            case ops.Gather(table, index) if table.rank == 1 and table is b.iota(table.size):
                return self.element(index, digits)
            case _ if x is self._positions and all(digit.stride == 0 for digit in digits):
                return self.first
        raise Untraceable

    def _index(self, digit: Digit) -> Value:
        if digit.stride == 0:
            return constant(0, I32)
        if digit == self._rows:
            return self.row
        if digit.size != self._positions.size or self.tokens not in (None, digit):
            raise Untraceable
        self.tokens = digit
        return self.token

    def _linear(self, x: Value, digits: Digits) -> Value:
        """Constant folding leaves such a constant in place of an iota of static length."""
        digits = [digit for own in by_axis(digits, x.shape) for digit in own]
        if x.dtype == BOOL:
            raise Untraceable
        data = x.data.reshape([digit.size for digit in digits])
        start = data.flat[0]
        steps = [np.diff(data, axis=axis).flat[0] for axis in range(data.ndim)]
        if not np.array_equal(data, start + sum(map(operator.mul, steps, np.indices(data.shape, sparse=True)))):
            raise Untraceable
        terms = (b.cast(self._index(digit), x.dtype) * step for digit, step in zip(digits, steps) if step)
        return sum(terms, constant(start))

    def is_causal(self, masked: Function, weight: Function) -> bool:
        """Whether the softmax's input keeps a token's own row and hides later ones, whose `weight` then stays 0."""
        later = _any("gap") + 1
        kept, hidden = (_offset(*masked, self._known(masked.result, ahead)) for ahead in (0, later))
        stays_zero = self._known(weight.result, later, {weight.argument: 0.0})[weight.result] == 0
        return kept is not None and hidden is not None and kept > _HIDING / 2 and hidden <= _HIDING and stays_zero

    def _known(self, result: Value, ahead: Dim, given: Mapping[Value, float] = {}) -> dict[Value, Any]:
        """Each scalar at a row `ahead` of a token's own: a number, an expression, or None if neither can be proved."""
        first, token = _any("first"), 0 if self._positions.size == 1 else _any("token")
        known = {self.first: first, self.token: token, self.row: first + token + ahead, **given}
        last_start = self._rows.size - self._positions.size
        for node in walk([result], known.__contains__):
            operands = [known[x] for x in node.inputs]
            if isinstance(node, ops.Minimum) and set(operands) == {first, last_start}:
                known[node] = first  # a dynamic slice clamps its start, and the runtime's tokens always fit the cache
            else:
                known[node] = _folded(node, operands) if node.known is None else node.data.item()
        return known


def _any(name: str) -> Dim:
    """Stands for any number from 0 up. No artifact's variable can have its name."""
    return dims.variable(f"?{name}") - 1


def _offset(x: Value, scores: Value, known: Mapping[Value, Any]) -> float | None:
    """What the masks that end the computation of `x` add to the scores, or put in their place. None if unknown."""
    match x:
        case _ if scores not in x.free:
            return None if known[x] is None or dims.is_symbolic(known[x]) else float(known[x])
        case ops.Select(condition, yes, no):
            return None if known[condition] is None else _offset(yes if known[condition] else no, scores, known)
        case ops.Add() | ops.Sub():
            left, right = (_offset(each, scores, known) for each in x.inputs)
            return None if left is None or right is None else left + (right if isinstance(x, ops.Add) else -right)
    return 0


def _folded(node: Value, operands: Sequence[Any]) -> Any:
    if isinstance(node, ops.Select) and operands[0] is not None:
        return operands[1 if operands[0] else 2]
    if isinstance(node, ops.And | ops.Or) and node.dtype == BOOL and isinstance(node, ops.Or) in operands:
        return isinstance(node, ops.Or)
    if not operands or any(each is None for each in operands):
        return None
    if dims.is_static(operands):
        return compute(node, *(np.array(each, x.dtype) for each, x in zip(operands, node.inputs))).item()
    if not all(dims.is_symbolic(each) or float(each).is_integer() for each in operands):
        return None
    sizes = [each if dims.is_symbolic(each) else int(each) for each in operands]
    if isinstance(node, ops.Less | ops.LessEqual):
        low, high = sizes[0] + int(isinstance(node, ops.Less)), sizes[1]
        return True if dims.at_most(low, high) else False if dims.at_most(high + 1, low) else None
    if isinstance(node, ops.Cast) and node.dtype.itemsize >= 4:
        return sizes[0]
    return _ON_SIZES[type(node)](*sizes) if type(node) in _ON_SIZES else None
