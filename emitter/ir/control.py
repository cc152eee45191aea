"""Loops and branches.

A `while` has the inputs (*initial, *variables, condition, *following): the last two are functions of the variables.
An `if` has the inputs (condition, *if_true, *if_false), and computes only what the chosen side alone needs.
Both sides of either may use any outer value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax2tflite.emitter.ir.builder import broadcast_to, reshape, where
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.dtypes import I32
from jax2tflite.emitter.ir.graph import Value, constant, make, placeholder, walk
from jax2tflite.emitter.ir.rewrite import substitute

_UNROLLED_TRIPS, _UNROLLED_OPS = 8, 1000
_UNROLLED_LAYERS, _UNROLLED_LAYER_OPS = 128, 50_000
_PRODUCTS = ("matmul", "conv", "depthwise_conv", "transposed_conv")


class Loop(NamedTuple):
    initial: Sequence[Value]
    variables: Sequence[Value]
    condition: Value
    following: Sequence[Value]

    @classmethod
    def of(cls, inputs: Sequence[Value]) -> Loop:
        count = len(inputs) // 3
        return cls(inputs[:count], inputs[count : 2 * count], inputs[2 * count], inputs[2 * count + 1 :])

    def results(self) -> list[Value]:
        node = make("while", *self.initial, *self.variables, self.condition, *self.following)
        return [make("result", node, index=i) for i in range(len(self.initial))]

    def body(self) -> list[Value]:
        """The values that are computed anew on each trip."""
        return walk([self.condition, *self.following], lambda x: x.free.isdisjoint(self.variables))


class Branch(NamedTuple):
    condition: Value
    if_true: Sequence[Value]
    if_false: Sequence[Value]

    @classmethod
    def of(cls, inputs: Sequence[Value]) -> Branch:
        count = len(inputs) // 2
        return cls(inputs[0], inputs[1 : 1 + count], inputs[1 + count :])

    def results(self) -> list[Value]:
        if self.condition.rank:
            return [where(self.condition, *pair) for pair in zip(self.if_true, self.if_false)]
        node = make("if", self.condition, *self.if_true, *self.if_false)
        return [make("result", node, index=i) for i in range(len(self.if_true))]


def while_loop(
    condition: Callable[..., Value], body: Callable[..., Sequence[Value]], initial: Sequence[Value]
) -> list[Value]:
    """Unrolls a few trips of a small body, and a scan over layers. That makes constants of what they index.

    Those may be threefry's rotations, or weights, which a loop would copy and pack again on every trip.
    """
    variables = [placeholder("variable", x.shape, x.dtype) if x.size != 0 else x for x in initial]
    following = [broadcast_to(x, variable.shape) for x, variable in zip(body(*variables), variables, strict=True)]
    live = [i for i, x in enumerate(variables) if x is not initial[i]]
    loop = Loop(
        [initial[i] for i in live],
        [variables[i] for i in live],
        reshape(condition(*variables), ()),
        [following[i] for i in live],
    )
    final = dict(zip(live, _unrolled(loop) or loop.results()))
    return [final.get(i, x) for i, x in enumerate(initial)]


def fori_loop(count: Dim | Value, body: Callable[..., Sequence[Value]], initial: Sequence[Value]) -> list[Value]:
    """`state = body(i, *state)` for i from 0 up to `count`."""
    start = [constant(0, I32), *initial]
    return while_loop(lambda i, *_: i < count, lambda i, *state: [i + 1, *body(i, *state)], start)[1:]


def _unrolled(loop: Loop) -> Sequence[Value] | None:
    state, body = loop.initial, loop.body()
    trips, ops = (_UNROLLED_LAYERS, _UNROLLED_LAYER_OPS) if _scans_layers(body) else (_UNROLLED_TRIPS, _UNROLLED_OPS)
    for _ in range(1 + min(trips, ops // (1 + len(body)))):
        now = dict(zip(loop.variables, state))
        going = substitute([loop.condition], now)[0].scalar
        if not going:
            return None if going is None else state
        state = substitute(loop.following, now)
    return None


def _scans_layers(body: Sequence[Value]) -> bool:
    """Whether the products take their weights from stacks. Weights that all trips share would be packed for each."""
    stacked: set[Value] = set()
    for node in body:
        if node.op == "gather" and node.inputs[0].is_fixed:
            is_layer = node.inputs[0].rank > 2 and node.inputs[1].size == 1
        else:
            is_layer = bool(node.inputs) and all(x in stacked or x.is_fixed for x in node.inputs)
        if is_layer:
            stacked.add(node)
    factors = [x for node in body if node.op in _PRODUCTS for x in node.inputs[:2]]
    return not stacked.isdisjoint(factors) and all(x.is_small for x in factors if x.is_fixed)
