"""The last pass: gives kernels their sizes as tensors, and computes symbolic ones from the inputs' shapes.

A size stays constant where -1 or an offset from the end can express it, since XNNPACK takes only constant sizes.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from jax2tflite.emitter.ir import I32, I64, Dim, Program, Value, apply, b, constant, dims, ops, translate
from jax2tflite.emitter.passes.legalize.integers import long_division

_ON_TENSORS: dict[str, Callable[..., Value]] = {
    "floordiv": partial(apply, ops.FloorDiv),
    "mod": partial(apply, ops.FloorMod),
    "max": b.maximum,
    "min": b.minimum,
}


def add_sizes(program: Program) -> Program:
    sizes = SizeTensors(program.inputs.values())

    def visit(node: Value, inputs: list[Value]) -> Value:
        match node:
            case ops.Sizes():
                return sizes.tensor(node)
            case ops.Reshape():
                return sizes.reshape(inputs[0], node.shape)
            case ops.SegmentSum():  # SCATTER_ND takes each index as a vector
                inputs[1] = sizes.reshape(inputs[1], (*inputs[1].shape, 1))
        sized = {"size_operands": tuple(sizes.operands(node))} if isinstance(node, ops.Sized) else {}
        return node.on(inputs, **sized)

    for name, size in program.computed_sizes.items():
        # Kernels are prepared once RANGE has run. Sizes from its shape are then constants, so the rest is in the arena.
        limit = translate(Program(program.inputs, {name: size}), visit).outputs[name]
        sizes.axes[dims.variable(name)] = ops.Iota(dims.variable(name), size_operands=(limit,)), 0
    return translate(program, visit)


class SizeTensors:
    """Computes symbolic sizes from the shapes of the inputs."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self.axes: dict[Dim, tuple[Value, int]] = {}
        for x in inputs:
            for axis, size in enumerate(x.shape):
                self.axes.setdefault(size, (x, axis))
        self.variables: dict[str, Value] = {}

    def tensor(self, node: ops.Sizes) -> Value:
        if node.dtype == I64:
            return self.reshape(_joined([self.in_int64(size) for size in node.sizes]), node.shape)
        return self.reshape(b.cast(self.vector(node.sizes), node.dtype), node.shape)

    def operands(self, node: ops.Sized) -> list[Value]:
        match node:
            case ops.Tile(repeats=sizes) | ops.ResizeImage(image=sizes):
                return [self.vector(sizes)]
            case ops.Slice(x, start, stop):
                return [self.vector(map(_from_either_end, side, x.shape)) for side in (start, stop)]
            case ops.Pad(low=low, high=high):
                return [self.reshape(self.vector(n for pair in zip(low, high) for n in pair), (node.rank, 2))]
            case ops.Broadcast() | ops.SegmentSum() | ops.TransposedConv():
                return [self.vector(node.shape)]
            case ops.Iota(count) | ops.Segments(count=count) | ops.TopK(k=count):
                return [self.reshape(self.element(count), ())]
        raise NotImplementedError(node)

    def reshape(self, x: Value, shape: dims.Shape) -> Value:
        return x if x.shape == shape else ops.Reshape(x, shape, size_operands=(self.shape_operand(shape),))

    def shape_operand(self, shape: dims.Shape) -> Value:
        if sum(map(dims.is_symbolic, shape)) == 1 and 0 not in shape:
            return b.vector(dims.declared(shape))
        return self.vector(shape)

    def vector(self, sizes: Iterable[Dim]) -> Value:
        sizes = list(sizes)
        if dims.is_static(sizes):
            return b.vector(sizes)
        return _joined([self.element(size) for size in sizes])

    def element(self, size: Dim) -> Value:
        """One size, as a vector."""
        if not dims.is_symbolic(size):
            return b.vector([size])
        if size in self.axes:
            x, axis = self.axes[size]
            ends = b.vector([axis]), b.vector([axis + 1])
            return ops.Slice(ops.ShapeOf(x), (axis,), (axis + 1,), (1,), size_operands=ends)
        return dims.evaluate(size, {name: self.variable(name) for name in dims.variables(size)}, _ON_TENSORS)

    def in_int64(self, size: Dim) -> Value:
        """Like `element`, in int64. A number that the program computes from sizes, such as a cube, may need it."""
        if not dims.is_symbolic(size):
            return constant([size], I64)
        if size in self.axes:
            return b.cast(self.element(size), I64)
        variables = {name: b.cast(self.variable(name), I64) for name in dims.variables(size)}
        return dims.evaluate(size, variables, _ON_TENSORS | {"floordiv": _quotient_in_int64})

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


def _joined(elements: list[Value]) -> Value:
    return b.concatenate(elements, 0) if elements[1:] else elements[0]


def _quotient_in_int64(x: Dim | Value, y: Dim | Value) -> Value:
    return long_division(b.as_value(x, I64), b.as_value(y, I64), ops.FloorDiv)


def _from_either_end(position: Dim, length: Dim) -> Dim:
    """A position for STRIDED_SLICE: a constant negative offset from the end, where possible.

    The end itself comes out as 0, and is marked by `end_mask`. The kernel clamps a negative offset to the start.
    """
    if not dims.is_symbolic(position):
        return position
    if not dims.is_symbolic(gap := position - length):
        return gap
    gap = dims.evaluate(gap, dict.fromkeys(dims.variables(gap), 1 << 20))
    return gap if gap < 0 and dims.provably_equal(position, dims.maximum(length + gap, 0)) else position
