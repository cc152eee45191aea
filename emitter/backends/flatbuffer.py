"""The direct back end: one operator for each step of the schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.backends.builtins import BUILTINS, Builtin
from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.backends.versions import op_version
from jax2tflite.emitter.ir.control import Branch, Loop
from jax2tflite.emitter.ir.graph import Array, Value, placeholder
from jax2tflite.emitter.ir.rewrite import Program
from jax2tflite.emitter.ir.schedule import Block, operands, schedule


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
        self.results: dict[Value, list[int]] = defaultdict(list)
        model.subgraphs.append(self.graph)

    def fill(self, block: Block, results: Sequence[Value]) -> int:
        self.graph.inputs = [self.tensor(x) for x in block.parameters + block.captured]
        for node in block.steps:
            if node.op == "result":
                self.tensors[node] = self.results[node.inputs[0]][node.attrs["index"]]
                self.model.describe(self.index, self.tensors[node], node, self.example)
            elif node in block.inner:
                self.add_control_flow(node, block.inner[node])
            else:
                # TOPK_V2 gives the values too, first.
                unused = [self.new_tensor(node.shape, node.inputs[0].dtype)] if node.op == "top_k" else []
                self.add(BUILTINS[node.op](*node.inputs, **node.attrs), node, [*unused, self.tensor(node)])
        self.graph.outputs = [self.tensor(x) for x in results]
        return self.index

    def add_control_flow(self, node: Value, blocks: tuple[Block, Block]) -> None:
        """A loop has no way to read outer values but to carry them."""
        first, second = blocks
        passed_on = second.captured if node.op == "while" else []
        indices = [
            _Subgraph(self.model, self.example).fill(block, results)
            for block, results in ((first, first.results), (second, second.results + passed_on))
        ]
        like = Loop.of(node.inputs).variables if node.op == "while" else Branch.of(node.inputs).if_true
        self.results[node] = [self.new_tensor(x.shape, x.dtype) for x in (*like, *passed_on)]
        options = (schema.WhileOptionsT if node.op == "while" else schema.IfOptionsT)(*indices)
        self.add(Builtin(node.op.upper(), operands(node, blocks), options), node, self.results[node])

    def add(self, builtin: Builtin, node: Value, outputs: list[int]) -> None:
        code = getattr(schema.BuiltinOperator, builtin.name)
        operator = schema.OperatorT(
            opcodeIndex=self.model.operator_code(code, op_version(builtin.name, node)),
            inputs=[self.tensor(x) if isinstance(x, Value) else self.literal(x) for x in builtin.inputs],
            outputs=outputs,
        )
        if builtin.options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(builtin.options).__name__[:-1])
            operator.builtinOptions = builtin.options
        self.graph.operators.append(operator)

    def tensor(self, value: Value) -> int:
        if value not in self.tensors:
            self.tensors[value] = self.append(value.dtype, self.model.buffers.index(value) if value.is_constant else 0)
            self.model.describe(self.index, self.tensors[value], value, self.example)
        return self.tensors[value]

    def new_tensor(self, shape: Any, dtype: Any) -> int:
        return self.tensor(placeholder("result", shape, dtype))

    def literal(self, array: Array) -> int:
        key = array.shape, array.tobytes()
        if key not in self.tensors:
            self.tensors[key] = self.append(array.dtype, self.model.buffers.index(array))
            self.graph.tensors[-1].shape, self.graph.tensors[-1].name = list(array.shape), f"ints#{self.tensors[key]}"
        return self.tensors[key]

    def append(self, dtype: Any, buffer: int) -> int:
        kind = getattr(schema.TensorType, dtype.name.upper())
        self.graph.tensors.append(schema.TensorT(type=kind, buffer=buffer, hasRank=True))
        return len(self.graph.tensors) - 1
