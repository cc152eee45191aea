"""Complex values become pairs of real ones. Only the model's own inputs and outputs stay complex."""

from __future__ import annotations

from collections.abc import Sequence

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dtypes
from jax2tflite.emitter.ir.control import Branch, Loop
from jax2tflite.emitter.ir.graph import Value, constant, make, on_behalf_of, placeholder
from jax2tflite.emitter.ir.ops import MOVEMENT
from jax2tflite.emitter.ir.rewrite import Program, rebuild

Parts = tuple[Value, ...]
"""One value, or for a complex one two."""

_LINEAR = {"add", "sub", "neg", "select", "sum", "cumsum", "segment_sum", *MOVEMENT}


def split_complex(program: Program) -> Program:
    values = program.values()
    if not any(dtypes.is_complex(x.dtype) for x in values):
        return program
    parts: dict[Value, Parts] = {}
    for node in values:
        with on_behalf_of(node.origin):
            parts[node] = _split(node, [parts[x] for x in node.inputs])
    new = {node: found[0] for node, found in parts.items() if len(found) == 1}
    for x in program.outputs.values():
        with on_behalf_of(x.origin):
            new[x] = b.bitcast(b.stack(parts[x], -1), x.dtype) if dtypes.is_complex(x.dtype) else new[x]
    return program.with_values(new)


def _split(node: Value, inputs: list[Parts]) -> Parts:
    flat, part = [x for each in inputs for x in each], dtypes.part(node.dtype)
    if node.op in ("while", "if"):
        return (make(node.op, *flat),)
    if node.op == "result":
        return tuple(make("result", flat[0], index=i) for i in _positions(node))
    if part == node.dtype and len(flat) == len(inputs):
        return (rebuild(node, flat),)
    return tuple(b.broadcast_to(x, node.shape) for x in _on_pairs(node, inputs))


def _positions(result: Value) -> range:
    (node,), index = result.inputs, result.attrs["index"]
    carried = Loop.of(node.inputs).initial if node.op == "while" else Branch.of(node.inputs).if_true
    widths = [1 + dtypes.is_complex(x.dtype) for x in carried]
    return range(sum(widths[:index]), sum(widths[: index + 1]))


def _on_pairs(node: Value, inputs: list[Parts]) -> Sequence[Value]:
    part = dtypes.part(node.dtype)
    match node.op, inputs:
        case "input", _:
            return b.real(node), b.imag(node)
        case "constant", _:
            return constant(node.data.real), constant(node.data.imag)
        case "variable", _:
            return [placeholder("variable", node.shape, part) for _ in range(2)]
        case "complex", [(real,), (imag,)]:
            return real, imag
        case "real" | "imag", [pair]:
            return [pair[node.op == "imag"]]
        case "cast", [(real, imag)] if node.dtype == dtypes.BOOL:
            return [b.not_equal(real, 0) | b.not_equal(imag, 0)]
        case "cast", [(real, *imag)]:
            both = [b.cast(real, part), b.cast(imag[0], part) if imag else constant(0, part)]
            return both[: 1 + dtypes.is_complex(node.dtype)]
        case "equal", [(p, q), (r, s)]:
            return [b.equal(p, r) & b.equal(q, s)]
        case "not_equal", [(p, q), (r, s)]:
            return [b.not_equal(p, r) | b.not_equal(q, s)]
        case "less" | "less_equal", [(p, q), (r, s)]:
            return [(p < r) | (b.equal(p, r) & rebuild(node, (q, s)))]
        case "maximum" | "minimum", [(p, q), (r, s)]:
            second = ((p < r) | (b.equal(p, r) & (q < s))) ^ (node.op == "minimum")
            return b.where(second, r, p), b.where(second, s, q)
        case "mul" | "matmul", [(p, q), (r, s)]:
            return rebuild(node, (p, r)) - rebuild(node, (q, s)), rebuild(node, (p, s)) + rebuild(node, (q, r))
        case "div", [(p, q), (r, s)]:
            # Scaled, so that the divisor's square neither overflows nor vanishes.
            scale = b.maximum(abs(r), abs(s))
            u, v = r / scale, s / scale
            below = r * u + s * v
            zero = b.equal(scale, 0)
            return b.where(zero, p / scale, (p * u + q * v) / below), b.where(zero, q / scale, (q * u - p * v) / below)
    assert node.op in _LINEAR, node
    return [rebuild(node, (each[side % len(each)] for each in inputs)) for side in range(2)]
