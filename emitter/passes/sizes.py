"""The last pass: gives kernels their sizes as tensors, and computes symbolic ones from the inputs' shapes.

A size stays constant where it can, by -1 or by counting from the end, since XNNPACK takes only those.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.dtypes import I32
from jax2tflite.emitter.ir.graph import Value, apply, constant, make
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate

_ON_TENSORS = {"floordiv": "floor_div", "mod": "floor_mod", "max": "maximum", "min": "minimum"}


def add_sizes(program: Program) -> Program:
    sizes = _Sizes(program.inputs.values())

    def visit(node: Value, inputs: list[Value]) -> Value:
        if node.op == "sizes":
            flat = b.cast(sizes.vector(node.attrs["sizes"]), node.dtype)
            return sizes.reshape(flat, node.shape)
        if node.op == "reshape":
            return sizes.reshape(inputs[0], node.shape)
        if node.op == "slice" and (mask := _end_mask(inputs[0].shape, node.attrs["stop"])):
            return rebuild(node, [*inputs, *sizes.operands(node)], end_mask=mask)
        if node.op == "segment_sum":  # SCATTER_ND takes each index as a vector
            inputs[1] = sizes.reshape(inputs[1], (*inputs[1].shape, 1))
        return rebuild(node, [*inputs, *sizes.operands(node)])

    return translate(program, visit)


class _Sizes:
    def __init__(self, inputs: Iterable[Value]) -> None:
        self.axes: dict[Dim, tuple[Value, int]] = {}
        for x in inputs:
            for axis, size in enumerate(x.shape):
                self.axes.setdefault(size, (x, axis))
        self.variables: dict[str, Value] = {}

    def operands(self, node: Value) -> list[Value]:
        attrs = node.attrs
        match node.op:
            case "broadcast" | "segment_sum" | "transposed_conv":
                return [self.vector(node.shape)]
            case "tile":
                return [self.vector(size if own == 1 else 1 for own, size in zip(node.inputs[0].shape, node.shape))]
            case "slice":
                whole = node.inputs[0].shape
                start, stop = (map(_from_either_end, attrs[side], whole) for side in ("start", "stop"))
                return [self.vector(start), self.vector(stop)]
            case "pad":
                amounts = self.vector(amount for pair in zip(attrs["low"], attrs["high"]) for amount in pair)
                return [self.reshape(amounts, (node.rank, 2))]
            case "iota" | "segment_product" | "segment_max" | "segment_min":
                return [self.reshape(self.element(node.shape[0]), ())]
            case "top_k":
                return [self.reshape(self.element(attrs["k"]), ())]
            case "resize_bilinear" | "resize_nearest":
                return [self.vector(attrs["size"])]
        return []

    def reshape(self, x: Value, shape: dims.Shape) -> Value:
        return x if x.shape == shape else make("reshape", x, self.shape_operand(shape), shape=shape)

    def shape_operand(self, shape: dims.Shape) -> Value:
        if sum(map(dims.is_symbolic, shape)) == 1 and 0 not in shape:
            return b.vector(-1 if dims.is_symbolic(size) else size for size in shape)
        return self.vector(shape)

    def vector(self, sizes: Iterable[Dim]) -> Value:
        sizes = list(sizes)
        if dims.is_static(sizes):
            return b.vector(sizes)
        return b.concatenate([self.element(size) for size in sizes], 0) if sizes[1:] else self.element(sizes[0])

    def element(self, size: Dim) -> Value:
        """One size, as a vector."""
        if not dims.is_symbolic(size):
            return b.vector([size])
        if size in self.axes:
            x, axis = self.axes[size]
            cut = {"start": (axis,), "stop": (axis + 1,), "step": (1,)}
            return make("slice", make("shape", x), b.vector([axis]), b.vector([axis + 1]), **cut)
        functions = {name: partial(apply, op) for name, op in _ON_TENSORS.items()}
        return dims.evaluate(size, {name: self.variable(name) for name in dims.variables(size)}, functions)

    def variable(self, name: str) -> Value:
        """JAX exports only if the variables can be solved for in turn, each from a size that is linear in it."""
        while name not in self.variables:
            found = next(filter(None, map(self._solved, self.axes)))
            self.variables.update(found)
        return self.variables[name]

    def _solved(self, size: Dim) -> Mapping[str, Value]:
        names = dims.variables(size)
        unknown = [name for name in names if name not in self.variables]
        if len(unknown) != 1:
            return {}
        symbols = {name: dims.variable(name) for name in names}
        rest, with_one = (dims.evaluate(size, symbols | {unknown[0]: n}) for n in (0, 1))
        factor = with_one - rest
        if dims.is_symbolic(factor) or factor * symbols[unknown[0]] + rest != size:
            return {}
        multiple = self.element(size) - self.element(rest) if rest != 0 else self.element(size)
        return {unknown[0]: multiple // constant(factor, I32) if factor != 1 else multiple}


def _from_either_end(position: Dim, length: Dim) -> Dim:
    """A position as STRIDED_SLICE takes it. The very end comes out as 0, and is marked by `end_mask`."""
    if not dims.is_symbolic(position) or dims.is_symbolic(position - length):
        return position
    return position - length


def _end_mask(length: Iterable[Dim], stop: Iterable[Dim]) -> int:
    """A bit for each axis of symbolic length that a slice keeps to its end."""
    return sum(1 << axis for axis, (size, end) in enumerate(zip(length, stop)) if dims.is_symbolic(end) and end == size)
