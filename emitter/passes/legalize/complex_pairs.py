"""Complex values become pairs of real ones. Only the model's own inputs and outputs stay complex."""

from collections.abc import Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Program, Value, b, constant, dtypes, ops, with_origin

Parts = tuple[Value, ...]
"""A real value alone, or the real and imaginary parts of a complex one."""

_Linear = ops.Add | ops.Sub | ops.Neg | ops.Select | ops.Sum | ops.Cumsum | ops.SegmentSum | ops.Movement


def split_complex(program: Program) -> Program:
    values = program.values
    if not any(dtypes.is_complex(x.dtype) for x in values):
        return program
    parts: dict[Value, Parts] = {}
    for node in values:
        with with_origin(node.origin):
            parts[node] = _split(node, parts)
    new = {node: found[0] for node, found in parts.items() if len(found) == 1}
    for x in program.outputs.values():
        with with_origin(x.origin):
            new[x] = b.bitcast(b.stack(parts[x], -1), x.dtype) if dtypes.is_complex(x.dtype) else new[x]
    return program.with_values(new)


def _split(node: Value, parts: Mapping[Value, Parts]) -> Parts:
    def flat(values: Sequence[Value]) -> Parts:
        return tuple(part for x in values for part in parts[x])

    match node:
        case ops.While(initial, variables, condition, following):
            return (ops.While(flat(initial), flat(variables), parts[condition][0], flat(following)),)
        case ops.If(condition, if_true, if_false):
            return (ops.If(parts[condition][0], flat(if_true), flat(if_false)),)
        case ops.Result(ops.Control(alternatives=(like, _)) as control, index):
            positions = range(len(flat(like[:index])), len(flat(like[: index + 1])))
            return tuple(ops.Result(parts[control][0], i) for i in positions)
    if not any(dtypes.is_complex(x.dtype) for x in (node, *node.inputs)):
        return (node.on(flat(node.inputs)),)
    return tuple(b.broadcast_to(x, node.shape) for x in _on_pairs(node, [parts[x] for x in node.inputs]))


def _on_pairs(node: Value, inputs: list[Parts]) -> Sequence[Value]:
    part = dtypes.part(node.dtype)
    match node, inputs:
        case ops.Input() | ops.Unknown(), _:
            return b.real(node), b.imag(node)
        case ops.Constant(), _:
            return constant(node.data.real), constant(node.data.imag)
        case ops.Variable(), _:
            return [ops.Variable(node.shape, part) for _ in range(2)]
        case ops.Complex(), [(real,), (imag,)]:
            return real, imag
        case ops.Real() | ops.Imag(), [pair]:
            return [pair[isinstance(node, ops.Imag)]]
        case ops.Cast(), [(real, imag)] if node.dtype == dtypes.BOOL:
            return [b.not_equal(real, 0) | b.not_equal(imag, 0)]
        case ops.Cast(), [(real, *imag)]:
            both = [b.cast(real, part), b.cast(imag[0], part) if imag else constant(0, part)]
            return both[: 1 + dtypes.is_complex(node.dtype)]
        case ops.Equal(), [(p, q), (r, s)]:
            return [b.equal(p, r) & b.equal(q, s)]
        case ops.NotEqual(), [(p, q), (r, s)]:
            return [b.not_equal(p, r) | b.not_equal(q, s)]
        case ops.Less() | ops.LessEqual(), [(p, q), (r, s)]:
            return [(p < r) | (b.equal(p, r) & node.on((q, s)))]
        case ops.Maximum() | ops.Minimum(), [(p, q), (r, s)]:
            second = ((p < r) | (b.equal(p, r) & (q < s))) ^ (isinstance(node, ops.Minimum))
            return b.where(second, r, p), b.where(second, s, q)
        case ops.Mul() | ops.Matmul(), [(p, q), (r, s)]:
            return node.on((p, r)) - node.on((q, s)), node.on((p, s)) + node.on((q, r))
        case ops.Div(), [(p, q), (r, s)]:
            return _quotient(p, q, r, s)
    assert isinstance(node, _Linear), node
    return [node.on(each[side % len(each)] for each in inputs) for side in range(2)]


def _quotient(p: Value, q: Value, r: Value, s: Value) -> Sequence[Value]:
    """(p + qi) / (r + si), scaled so that the divisor's square neither overflows nor underflows."""
    scale = b.maximum(abs(r), abs(s))
    u, v = r / scale, s / scale
    below, zero, infinite = r * u + s * v, b.equal(scale, 0), b.equal(abs(r), np.inf) | b.equal(abs(s), np.inf)
    parts = (p, p * u + q * v), (q, q * u - p * v)
    return [b.where(zero, own / scale, b.where(infinite, (p - q) * 0, above / below)) for own, above in parts]
