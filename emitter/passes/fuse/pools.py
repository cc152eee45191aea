"""Folds divisions and explicit padding into the pools and convolutions whose kernels can do them."""

import dataclasses

import numpy as np

from jax2tflite.emitter.ir import Analysis, Value, b, dims, rule
from jax2tflite.emitter.ir.ops import AveragePool, Convolution, Div, MaxPool, Mul, Pad, Relu, Relu6, Windowed
from jax2tflite.emitter.ir.windows import Slide


def _averaged(total: Value) -> AveragePool | None:
    """The average pool of which `total`, a sum over windows, is a multiple."""
    match total:
        case Mul(AveragePool(_, window) as pool, area) if area.scalar == dims.product(window):
            return pool


def _with_same_padding(node: Windowed, padded: Pad) -> Value | None:
    """The op applied to the unpadded input, if the padding is what SAME would add."""
    amounts = enumerate(zip(padded.low, padded.high))
    moves = (dataclasses.replace(node.slide(axis), low=low, high=high) for axis, (low, high) in amounts)
    is_same = node.padding == "VALID" and padded.fill.scalar == 0 and all(map(Slide.is_same, moves, padded.x.shape))
    return node.replace(x=padded.x, padding="SAME") if is_same else None


@rule
def average_pool(node: Div, *, facts: Analysis) -> Value | None:
    """A sum over windows, divided by their size or by the same sum over ones."""
    if not (pool := _averaged(node.x)):
        return None
    if node.y.scalar == dims.product(pool.window):
        return pool
    match pool.x, _averaged(node.y):
        case Pad() as padded, AveragePool(Pad(Value(scalar=1), Value(scalar=0)) as ones) as counter:
            is_alike = counter.attributes == pool.attributes and ones.attributes == padded.attributes
            return _with_same_padding(pool, padded) if is_alike and not facts.may_be_empty(*padded.x.shape) else None


@rule
def max_pool_of_non_negatives(node: MaxPool) -> Value | None:
    """After a ReLU, zeros pad as well as -inf does, and XNNPACK pads only with zeros."""
    match node.x:
        case Pad(Relu() | Relu6() as x, fill, low, high) if fill.scalar == -np.inf:
            amounts = zip(low + high, (1, *node.window, 1) * 2)
            never_empty = all(dims.at_most(amount, size - 1) for amount, size in amounts)
            return node.replace(x=b.pad(x, low, high)) if never_empty else None


@rule
def same_padding(node: Convolution) -> Value | None:
    """Fold explicit padding, such as that of Keras's ZeroPadding2D, into the convolution."""
    return _with_same_padding(node, node.x) if isinstance(node.x, Pad) else None
