"""How LiteRT-LM stores the KV cache: a tensor for each layer, heads first, in one buffer for input and result."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jax2tflite.emitter.ir import F32, Dim, DType, Program, Rules, Shape, Value, b, dims, translate, walk, workspace
from jax2tflite.emitter.ir.ops import Cast, Concatenate, Input, Movement, Reshape, ShapeOf, Slice, UpdateSlice
from jax2tflite.emitter.passes.quantize.kv_cache import SCALES
from jax2tflite.emitter.passes.tune import caches

_RULES = Rules(caches)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one of the function's cache arrays is stored."""

    rows: int
    """The axis of the positions."""
    stacked: tuple[int, ...] = ()
    """The axes along which it is cut into single layers."""

    def indices(self, shape: Shape) -> list[tuple[int, ...]]:
        return list(itertools.product(*(range(shape[axis]) for axis in self.stacked)))

    def part_shape(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.stacked else size for axis, size in enumerate(shape))

    def order(self, rank: int) -> list[int]:
        others = b.other_axes(rank, [self.rows])
        return [*others[:-1], self.rows, *others[-1:]]

    def stored_shape(self, shape: Shape) -> Shape:
        """[1, heads, rows, width], which BATCH_MATMUL reads without a transpose."""
        sizes = [self.part_shape(shape)[axis] for axis in self.order(len(shape))] + [1] * (len(shape) == 1)
        return 1, dims.product(sizes[:-2]), *sizes[-2:]

    def joined(self, parts: Sequence[Value], shape: Shape) -> Value:
        order, part = self.order(len(shape)), self.part_shape(shape)
        values = [b.transpose(b.reshape(x, (part[axis] for axis in order)), b.inverse(order)) for x in parts]
        for axis in reversed(self.stacked):
            values = [b.concatenate(values[i : i + shape[axis]], axis) for i in range(0, len(values), shape[axis])]
        return values[0]

    def parted(self, whole: Value) -> list[Value]:
        parts = [whole]
        for axis in self.stacked:
            parts = [b.slice_axis(x, axis, i, i + 1) for x in parts for i in range(whole.shape[axis])]
        return [b.reshape(b.transpose(x, self.order(x.rank)), self.stored_shape(whole.shape)) for x in parts]


def with_inputs(program: Program, given: Mapping[Value, Value], inputs: Mapping[str, Value]) -> Program:
    """The program with new `inputs`, where `given` maps each old input to a value computed from the new ones."""
    return dataclasses.replace(translate(program, lambda x, operands: given.get(x) or x.on(operands)), inputs=inputs)


def in_float32(program: Program, types: Mapping[str, DType]) -> Program:
    """The caches that JAX has in these narrower `types`. Rows are rounded as they are written, and so never again."""
    inputs = {name: Input(x.shape, F32) if name in types else x for name, x in program.inputs.items()}
    wide = {b.cast(program.inputs[name], dtype): inputs[name] for name, dtype in types.items()}

    def visit(node: Value, operands: list[Value]) -> Value:
        if isinstance(node, Movement) and any(x in wide for x in node.sources):
            sources = [wide.get(old) or b.cast(new, F32) for old, new in zip(node.sources, operands)]
            wide[node] = node.on([*sources, *operands[len(sources) :]])
        if node in wide:
            return b.cast(wide[node], node.dtype)
        return b.cast(wide[node.x], node.dtype) if isinstance(node, Cast) and node.x in wide else node.on(operands)

    outputs = {name: b.cast(x, F32) if name in types else x for name, x in program.outputs.items()}
    return translate(dataclasses.replace(program, inputs=inputs, outputs=outputs), visit)


def layouts_for(decode: Program, names: Sequence[str], context: Dim) -> dict[str, Layout]:
    """Splits a cache along its leading axes if the program then never has to concatenate the parts."""
    shapes = {name: decode.inputs[name].shape for name in names}
    layouts = {name: Layout(shape.index(context)) for name, shape in shapes.items()}
    alike = defaultdict(list)
    for name, shape in shapes.items():
        alike[shape].append(name)
    for shape, group in alike.items():
        leading = tuple(axis for axis in range(shape.index(context)) if shape[axis] > 1)
        for count in range(len(leading), 0, -1):
            cut = Layout(shape.index(context), leading[:count])
            tried = stored(decode, layouts | dict.fromkeys(group, cut))
            if not any(isinstance(x, Concatenate) and context in x.shape and caches.is_cache(x) for x in tried.values):
                layouts |= dict.fromkeys(group, cut)
                break
    return layouts


def stored(program: Program, layouts: Mapping[str, Layout]) -> Program:
    """Each cache is an input and an output of one name. LiteRT-LM treats keys and values alike, but wants both."""
    inputs, outputs = (
        {k: x for k, x in each.items() if k not in layouts} for each in (program.inputs, program.outputs)
    )
    given, names = {}, (f"kv_cache_{kind}_{i}" for i in itertools.count() for kind in "kv")
    for name, layout in layouts.items():
        whole = program.inputs[name]
        parts = {next(names): Input(layout.stored_shape(whole.shape), whole.dtype) for _ in layout.indices(whole.shape)}
        given[whole] = layout.joined(list(parts.values()), whole.shape)
        inputs |= parts
        outputs |= dict(zip(parts, layout.parted(program.outputs[name])))
    if "kv_cache_v_0" not in inputs:
        inputs["kv_cache_v_0"] = outputs["kv_cache_v_0"] = Input(
            (1, 1, inputs["kv_cache_k_0"].shape[2], 1), whole.dtype
        )
    return _RULES(with_inputs(dataclasses.replace(program, outputs=outputs), given, inputs))


def named_by_layout(program: Program) -> Program:
    """LiteRT-LM grows all the arrays that it takes for keys along one axis, and all the values along another."""
    arrays = {name: x for name, x in program.inputs.items() if name in program.outputs}
    if SCALES not in arrays:
        return program
    length, numbers = arrays[SCALES].shape[3], defaultdict[str, Iterator[int]](itertools.count)
    kinds = {name: "v" if x.shape[2] == length else "k" for name, x in arrays.items()}
    names = {name: f"kv_cache_{kind}_{next(numbers[kind])}" for name, kind in kinds.items()}
    inputs, outputs = ({names.get(k, k): x for k, x in each.items()} for each in (program.inputs, program.outputs))
    return dataclasses.replace(program, inputs=inputs, outputs=outputs)


def safe_in_place(program: Program) -> Program:
    """A result overwrites its input, so all that reads the input must come first. Where that is not certain, all read
    a copy. It takes an optimized program, and returns the same one if it is safe.
    """
    given = {}
    with workspace(simplifying=False):
        for name, x in program.inputs.items():
            if (result := program.outputs.get(name, x)) is not x and not _is_safe(x, result, program.users[x]):
                given[x] = b.copy(x)
        return with_inputs(program, given, program.inputs) if given else program


def _is_safe(x: Value, result: Value, readers: Sequence[Value]) -> bool:
    if isinstance(result, Concatenate) and all(isinstance(part, UpdateSlice) for part in result.parts):
        return {part.inputs[0] for part in result.parts} == set(readers) and all(isinstance(y, Slice) for y in readers)
    if not isinstance(result, UpdateSlice) or result.x is not x:
        return False
    others = {node for node in readers if node is not result and not isinstance(node, ShapeOf)}
    # A reshape may share its operand's memory, and so be read later than it runs.
    is_done = not any(isinstance(node, Reshape) for node in others)
    return not others or (is_done and others <= set(walk(result.inputs[1:])))
