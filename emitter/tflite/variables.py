"""Moves inputs and outputs of a finished model into resource variables, and adds the signature that resets them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.patches.aliases import protect_aliases
from jax2tflite.emitter.tflite.patches.outputs import without_a_shape
from jax2tflite.emitter.tflite.tensors import as_stored, is_quantized, scale_of, shape_of, text_of, type_code, type_of
from jax2tflite.emitter.tflite.uses import Operator, new_constant, new_operator, new_tensor, operators
from jax2tflite.schemas.signature import RESET

_STARTED = "jax2tflite/started"
_LARGEST_STORED = 1 << 16
"""A uniform initial value of more bytes than this is a broadcast scalar in the file."""


@dataclasses.dataclass(frozen=True)
class Ports:
    """The inputs and outputs that one variable replaces, each as its signature and its name."""

    name: str
    initial: Array
    inputs: Sequence[tuple[str, str]]
    outputs: Sequence[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class _Variable:
    name: str
    initial: Array
    """As it is stored, with at least one axis: LiteRT reads a scalar variable into a dynamic tensor."""
    quantization: Any = None

    @property
    def is_zero(self) -> bool:
        """Whether it starts as what TFLite Micro's reset fills it with: its zero point in every byte."""
        zero = int(self.quantization.zeroPoint[0]) if self.quantization else 0
        return bool((np.ascontiguousarray(self.initial).view(np.int8) == zero).all())


def move_into_variables(
    model: ModelFile, states: Sequence[Ports], outputs: Mapping[str, Sequence[str]], resets_to_zero: bool
) -> dict[str, Any]:
    """`outputs` are those that each signature keeps. Returns a tensor like each variable, by its name.

    With `resets_to_zero`, the runtime has a reset of its own, which clears the variables and skips the initializer.
    """
    mains = {x.signatureKey: _Graph(model, x.subgraphIndex) for x in model.signatures}
    ports, variables, stored = {key: model.ports(key) for key in mains}, [], {}
    for state in states:
        reads = [(mains[key], ports[key][0][name][1]) for key, name in state.inputs]
        writes = [(mains[key], ports[key][1][name][1]) for key, name in state.outputs]
        reads, writes = _without_dequantizing(reads, writes) or (reads, writes)
        if len({_format(graph.tensors[i]) for graph, i in reads + writes}) > 1:
            raise AssertionError(f"The inputs and outputs of the state {state.name} differ in type or scale.")
        stored[state.name] = like = reads[0][0].tensors[reads[0][1]]
        initial = np.atleast_1d(as_stored(state.initial, like))
        variables.append(variable := _Variable(state.name, initial, like.quantization if is_quantized(like) else None))
        for graph, index in reads:
            graph.read(variable, index)
        for graph, index in writes:
            graph.assign(variable, index)
    moved = {each for state in states for each in state.inputs}
    for signature in model.signatures:
        key, graph = signature.signatureKey, model.subgraphs[signature.subgraphIndex]
        signature.inputs = [x for x in signature.inputs if (key, x.name) not in moved]
        signature.outputs = [x for x in signature.outputs if x.name in outputs[key]]
        graph.inputs, graph.outputs = ([x.tensorIndex for x in side] for side in (signature.inputs, signature.outputs))
    _initialize(model, list(mains.values()), variables, resets_to_zero and not all(x.is_zero for x in variables))
    protect_aliases(model)  # Unlike an input or an output, what a variable is read into may be overwritten.
    return stored


def assigned_values(model: ModelFile) -> dict[str, Any]:
    """For each variable of any model, by its name, a tensor that is assigned to it."""
    names, values = {}, {}
    for op in operators(model):
        if isinstance(op.options, schema.VarHandleOptionsT):
            names[op.subgraph, op.raw.outputs[0]] = text_of(op.options.sharedName)
        elif op.raw.inputs[1:] and (name := names.get((op.subgraph, op.raw.inputs[0]))) and not op.raw.outputs:
            values[name] = op.inputs[1]
    return values


_Tensors = list[tuple["_Graph", int]]


def _format(tensor: Any) -> tuple[str, object]:
    return type_of(tensor), scale_of(tensor)


def _without_dequantizing(reads: _Tensors, writes: _Tensors) -> tuple[_Tensors, _Tensors] | None:
    """Float state that is dequantized only to be quantized again, by the same scale, is kept as those integers."""
    first = [(graph, [op for op in graph.ops() if i in op.raw.inputs]) for graph, i in reads]
    last = [(graph, [op for op in graph.ops() if i in (*op.raw.inputs, *op.raw.outputs)]) for graph, i in writes]
    for side, name in ((first, "QUANTIZE"), (last, "DEQUANTIZE")):
        if any([op.name for op in ops] != [name] for _, ops in side):
            return None
    integers = [(g, op.raw.outputs[0]) for g, (op,) in first], [(g, op.raw.inputs[0]) for g, (op,) in last]
    formats = {_format(graph.tensors[i]) for side in integers for graph, i in side}
    if len(formats) > 1 or any(is_quantized(graph.tensors[i]) for graph, i in reads):
        return None
    for graph, (op,) in first:
        graph.graph.operators.remove(op.raw)
    for graph, (op,) in last:
        graph.results.append(op.raw)
    return integers


def _initialize(model: ModelFile, mains: Sequence["_Graph"], variables: list[_Variable], by_flag: bool) -> None:
    """The first call of any signature runs the initializer. CALL_ONCE frees that subgraph, so `reset` has its own."""
    flag = _Variable(_STARTED, np.ones(1, bool))
    variables = variables + [flag] * by_flag

    def initializer(name: str) -> int:
        graph = _Graph.new(model, name)
        for variable in variables:
            graph.assign(variable, graph.initial_value(variable))
        graph.finish()
        return graph.index

    once = initializer("initialize")
    for graph in mains:
        graph.add(graph.start, "CALL_ONCE", [], [], schema.CallOnceOptionsT(once))
        if by_flag:  # The runtime's own reset clears the flag too.
            graph.add(graph.start, "READ_VARIABLE", [graph.handle(flag)], [is_started := graph.tensor(flag)])
            branches = schema.IfOptionsT(_Graph.new(model, "started").index, initializer("restart"))
            graph.add(graph.start, "IF", [is_started], [], branches)
        graph.finish()
    model.add_signature(RESET, initializer(RESET), [], [])


class _Graph:
    """Collects the operators to put before and after a subgraph's own. All reads thus precede all assignments."""

    def __init__(self, model: ModelFile, index: int) -> None:
        self.model, self.index, self.graph = model, index, model.subgraphs[index]
        self.tensors = self.graph.tensors
        self.start: list[Any] = []
        self.results: list[Any] = []
        """Operators that are dropped unless their result is still an output."""
        self._reads: list[Any] = []
        self._end: list[Any] = []
        self._handles: dict[str, int] = {}

    @classmethod
    def new(cls, model: ModelFile, name: str) -> "_Graph":
        model.subgraphs.append(schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name))
        return cls(model, len(model.subgraphs) - 1)

    def ops(self) -> list[Operator]:
        return [Operator(self.model, self.index, raw) for raw in self.graph.operators]

    def add(self, part: list[Any], name: str, inputs: list[int], outputs: list[int], options: Any = None) -> None:
        part.append(raw := new_operator(self.model, name, inputs, outputs, options))
        if outputs:
            Operator(self.model, self.index, raw).require_version()

    def finish(self) -> None:
        unused = [raw for raw in self.results if raw.outputs[0] not in self.graph.outputs]
        own = [raw for raw in self.graph.operators if raw not in unused]
        self.graph.operators = [*self.start, *self._reads, *own, *self._end]

    def handle(self, variable: _Variable) -> int:
        if variable.name not in self._handles:
            self.tensors.append(schema.TensorT([], schema.TensorType.RESOURCE, name=f"{variable.name}/handle"))
            index = self._handles[variable.name] = len(self.tensors) - 1
            self.add(self.start, "VAR_HANDLE", [], [index], schema.VarHandleOptionsT("", variable.name))
        return self._handles[variable.name]

    def tensor(self, variable: _Variable) -> int:
        shape, dtype, name = list(variable.initial.shape), type_code(variable.initial.dtype), f"{variable.name}/value"
        self.tensors.append(schema.TensorT(shape, dtype, name=name, quantization=variable.quantization))
        return len(self.tensors) - 1

    def read(self, variable: _Variable, index: int) -> None:
        value = index if shape_of(self.tensors[index]) else self.tensor(variable)
        self.add(self._reads, "READ_VARIABLE", [self.handle(variable)], [value])
        if value != index:
            self.add(self._reads, "RESHAPE", [value], [index])
            without_a_shape(self._reads[-1])

    def assign(self, variable: _Variable, index: int) -> None:
        value = index if shape_of(self.tensors[index]) else self.tensor(variable)
        if value != index:
            self.add(self._end, "RESHAPE", [index, self._sizes(variable)], [value])
        self.add(self._end, "ASSIGN_VARIABLE", [self.handle(variable), value], [])

    def initial_value(self, variable: _Variable) -> int:
        array = variable.initial
        is_broadcast = array.nbytes > _LARGEST_STORED and (array == array.flat[0]).all()
        constant = new_constant(self.model, self.index, np.array(array.flat[:1] if is_broadcast else array, order="C"))
        self.tensors[constant].quantization = variable.quantization
        if not is_broadcast:
            return constant
        result = new_tensor(self.model, self.index, constant, buffer=0, shape=list(array.shape))
        self.add(self._end, "BROADCAST_TO", [constant, self._sizes(variable)], [result])
        return result

    def _sizes(self, variable: _Variable) -> int:
        return new_constant(self.model, self.index, np.array(variable.initial.shape, np.int32))
