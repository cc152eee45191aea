"""The direct back end: one operator for each step of the schedule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array, DType, Program, Shape, Value, ops
from jax2tflite.emitter.ir.schedule import Block, operands, schedule
from jax2tflite.emitter.tflite import ModelFile, Operator, kernel_for, new_operator, type_code


def _ints(numbers: Any) -> Array:
    return np.array(numbers, np.int32)


OPERANDS: dict[str, Callable[[Any], Sequence[Value | Array]]] = {
    "RANGE": lambda node: [_ints(0), *node.size_operands, _ints(1)],
    "TRANSPOSE": lambda node: [node.x, _ints(node.order)],
    "REVERSE_V2": lambda node: [node.x, _ints([node.axis])],
    "SLICE": lambda node: [node.x, node.size_operands[0], _ints(node.shape)],
    "STRIDED_SLICE": lambda node: [*node.inputs, _ints(node.step)],
    "PAD": lambda node: [node.x, *node.size_operands],
    "PADV2": lambda node: [node.x, *node.size_operands, node.fill],
    **dict.fromkeys(("SUM", "MEAN", "REDUCE_PROD"), lambda node: [node.x, _ints(node.axes)]),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"), lambda node: [node.x, _ints(node.axes)]),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN", "CUMSUM"), lambda node: [node.x, _ints(node.axis)]),
    "SCATTER_ND": lambda node: [node.segments, node.x, *node.size_operands],
    "TRANSPOSE_CONV": lambda node: [*node.size_operands, node.weights, node.x, node.bias],
}
"""For the kernels whose operands are not just the op's inputs."""


def emit(program: Program, example: Mapping[str, int], model: ModelFile) -> int:
    """Add the program's subgraphs, and return the index of its main one."""
    block = schedule(list(program.inputs.values()), list(program.outputs.values()))
    return _Subgraph(model, example).fill(block, block.results)


class _Subgraph:
    def __init__(self, model: ModelFile, example: Mapping[str, int]) -> None:
        self.model, self.example = model, example
        self.index = len(model.subgraphs)
        self.graph = schema.SubGraphT(tensors=[], operators=[], name=f"block_{self.index}")
        self.tensors: dict[Any, int] = {}
        self.results: dict[Value, list[int]] = {}
        model.subgraphs.append(self.graph)

    def fill(self, block: Block, results: Sequence[Value]) -> int:
        self.graph.inputs = [self.tensor(x) for x in block.parameters + block.captured]
        for node in block.steps:
            if isinstance(node, ops.Result):
                self.tensors[node] = self.results[node.control][node.index]
                self.model.describe(self.index, self.tensors[node], node, self.example)
            elif isinstance(node, ops.Control):
                self.add_control_flow(node, block.inner[node])
            else:
                kernel = kernel_for(node)
                assert kernel, node
                # TOPK_V2 gives the values too, first.
                unused = [self.new_tensor(node.shape, node.x.dtype)] if isinstance(node, ops.TopK) else []
                inputs = OPERANDS[kernel.name](node) if kernel.name in OPERANDS else node.inputs
                self.add(kernel.name, inputs, [*unused, self.tensor(node)], kernel.options(node))
        self.graph.outputs = [self.tensor(x) for x in results]
        return self.index

    def add_control_flow(self, node: ops.Control, blocks: tuple[Block, Block]) -> None:
        """A loop has no way to read outer values but to carry them."""
        (first, second), is_loop = blocks, isinstance(node, ops.While)
        passed_on = second.captured if is_loop else []
        indices = [
            _Subgraph(self.model, self.example).fill(block, results)
            for block, results in ((first, first.results), (second, second.results + passed_on))
        ]
        like = first.parameters if is_loop else first.results
        self.results[node] = [self.new_tensor(x.shape, x.dtype) for x in (*like, *passed_on)]
        options = (schema.WhileOptionsT if is_loop else schema.IfOptionsT)(*indices)
        self.add(node.name.upper(), operands(node, blocks), self.results[node], options)

    def add(self, name: str, inputs: Sequence[Value | Array], outputs: list[int], options: Any) -> None:
        indices = [self.tensor(x) if isinstance(x, Value) else self.literal(x) for x in inputs]
        self.graph.operators.append(new_operator(self.model, name, indices, outputs, options))
        Operator(self.model, self.index, self.graph.operators[-1]).require_version()

    def tensor(self, value: Value) -> int:
        if value not in self.tensors:
            self.tensors[value] = self.append(value.dtype, self.model.buffers.index(value) if value.is_constant else 0)
            self.model.describe(self.index, self.tensors[value], value, self.example)
        return self.tensors[value]

    def new_tensor(self, shape: Shape, dtype: DType) -> int:
        return self.tensor(ops.Placeholder(shape, dtype))

    def literal(self, array: Array) -> int:
        key = array.shape, array.tobytes()
        if key not in self.tensors:
            self.tensors[key] = self.append(array.dtype, self.model.buffers.index(array))
            self.graph.tensors[-1].shape, self.graph.tensors[-1].name = list(array.shape), f"ints#{self.tensors[key]}"
        return self.tensors[key]

    def append(self, dtype: DType, buffer: int) -> int:
        self.graph.tensors.append(schema.TensorT(type=type_code(dtype), buffer=buffer, hasRank=True))
        return len(self.graph.tensors) - 1
