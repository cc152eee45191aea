"""Builds loops and branches from Python functions, as `jax.lax` does."""

from collections.abc import Callable

from jax2tflite.emitter.ir import I32, Dim, Value, b, constant, substitute, walk
from jax2tflite.emitter.ir.ops import Gather, If, Layer, Matmul, Variable, While
from jax2tflite.emitter.ir.value import Values

_UNROLLED_STEPS, _UNROLLED_OPS = 8, 1000
_UNROLLED_LAYERS, _UNROLLED_LAYER_OPS = 128, 50_000


def branch(condition: Value, if_true: Values, if_false: Values) -> list[Value]:
    if condition.rank:
        return [b.where(condition, *pair) for pair in zip(if_true, if_false)]
    return If(condition, tuple(if_true), tuple(if_false)).results()


def while_loop(condition: Callable[..., Value], body: Callable[..., Values], initial: Values) -> list[Value]:
    """Unrolls a short loop with a small body, and a scan over layers, so that what they index becomes constant.

    Examples are threefry's rotation amounts, and weights, which a loop would copy and repack on every iteration.
    """
    variables = [Variable(x.shape, x.dtype) if x.size != 0 else x for x in initial]
    following = [b.broadcast_to(x, variable.shape) for x, variable in zip(body(*variables), variables, strict=True)]
    live = [i for i, x in enumerate(variables) if x is not initial[i]]
    first, state, after = (tuple(each[i] for i in live) for each in (initial, variables, following))
    loop = While(first, state, b.reshape(condition(*variables), ()), after)
    final = dict(zip(live, _unrolled_if_cheap(loop) or loop.results()))
    return [final.get(i, x) for i, x in enumerate(initial)]


def fori_loop(count: Dim | Value, body: Callable[..., Values], initial: Values) -> list[Value]:
    """`state = body(i, *state)` for i from 0 up to `count`."""
    start = [constant(0, I32), *initial]
    return while_loop(lambda i, *_: i < count, lambda i, *state: [i + 1, *body(i, *state)], start)[1:]


def _unrolled_if_cheap(loop: While) -> Values | None:
    body = body_of(loop)
    limit, most = (_UNROLLED_LAYERS, _UNROLLED_LAYER_OPS) if _scans_layers(body) else (_UNROLLED_STEPS, _UNROLLED_OPS)
    return unrolled(loop, min(limit, most // (1 + len(body))))


def unrolled(loop: While, most_iterations: int) -> Values | None:
    """The loop's results, if its iteration count is constant and within the limit."""
    state: Values = loop.initial
    for _ in range(1 + most_iterations):
        now = dict(zip(loop.variables, state))
        continues = substitute([loop.condition], now)[0].scalar
        if not continues:
            return None if continues is None else state
        state = substitute(loop.following, now)
    return None


def body_of(loop: While) -> list[Value]:
    """The ops of the loop's body, including those of nested loops, which unrolling would duplicate too."""
    own = walk([loop.condition, *loop.following], lambda x: x.free.isdisjoint(loop.variables))
    return list(dict.fromkeys([*own, *(x for inner in own if isinstance(inner, While) for x in body_of(inner))]))


def _scans_layers(body: Values) -> bool:
    """Whether the body's products index stacked weights. A large shared weight would be packed for each copy."""
    stacked: set[Value] = set()
    for node in body:
        if isinstance(node, Gather) and node.x.is_fixed:
            is_layer = node.x.rank > 2 and node.index.size == 1
        else:
            is_layer = bool(node.inputs) and all(x in stacked or x.is_fixed for x in node.inputs)
        if is_layer:
            stacked.add(node)
    factors = [x for node in body if isinstance(node, Matmul | Layer) for x in node.inputs[:2]]
    return not stacked.isdisjoint(factors) and all(x.is_small for x in factors if x.is_fixed)
