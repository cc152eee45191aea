"""Builds ONNX graphs: their nodes, constants, sizes and control flow."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import helper

from jax2tflite.emitter.ir import BOOL, I64, Array, Dim, DType, Program, Value, dims, ops, walk
from jax2tflite.emitter.ir.schedule import Block
from jax2tflite.emitter.passes.legalize.sizes import SizeTensors

Tensor = str
"""A tensor's name."""


def type_code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def declared(name: Tensor, dtype: DType, shape: Iterable[int | str | None]) -> Any:
    return helper.make_tensor_value_info(name, type_code(dtype), list(shape))


class Graph:
    """Adds nodes to the current graph. A subgraph reads outer tensors, and the main graph holds all constants."""

    def __init__(self, program: Program, translate: Callable[["Graph", Value], Tensor]) -> None:
        """`translate` adds the nodes for one value."""
        self.program, self._translate = program, translate
        self.nodes: list[Any] = []
        self.constants: dict[Tensor, Array] = {}
        self._scope: ChainMap[Value, Any] = ChainMap({x: name for name, x in program.inputs.items()})
        self._stored: dict[Hashable, Tensor] = {}
        self._sizes, self._numbers, self._prefix = SizeTensors(program.inputs.values()), itertools.count(), ""

    def add(self, op: str, *inputs: Tensor | Value, outputs: int | Sequence[Tensor] = 1, **attributes: Any) -> Any:
        """Returns the node's output, or a list of them unless `outputs` is 1."""
        given, name = [self.tensor(x) if isinstance(x, Value) else x for x in inputs], self._name(op)
        names = [f"{name}:{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
        self.nodes.append(helper.make_node(op, given, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def _name(self, kind: str) -> str:
        return f"{self._prefix}/{kind}_{next(self._numbers)}"

    def tensor(self, x: Value) -> Tensor:
        """A value that is not scheduled, such as a size, is computed where it is first needed."""
        if x.is_constant:
            return self._constant(x, lambda: x.data)
        for node in walk([x], lambda each: each.is_constant or each in self._scope):
            if isinstance(node, ops.Sizes):
                self._scope[node] = self.tensor(self._sizes.tensor(node))
            else:
                self._scope[node] = self._translate(self, node)
        return str(self._scope[x])

    def _constant(self, key: Hashable, content: Callable[[], Array]) -> Tensor:
        if key not in self._stored:
            self._stored[key] = self._name("constant")
            self.constants[self._stored[key]] = content()
        return self._stored[key]

    def literal(self, data: Any, dtype: DType = I64) -> Tensor:
        array = np.array(data, dtype)
        return self._constant((dtype, array.shape, array.tobytes()), lambda: array)

    def sizes(self, sizes: Iterable[Dim]) -> Tensor:
        """As a vector of int64."""
        sizes = list(sizes)
        return self.literal(sizes) if dims.is_static(sizes) else self.cast(self._sizes.vector(sizes), I64)

    def cast(self, x: Tensor | Value, dtype: DType) -> Tensor:
        return str(self.add("Cast", x, to=type_code(dtype)))

    def reshaped(self, x: Tensor | Value, shape: Sequence[Dim]) -> Tensor:
        has_one_unknown = sum(map(dims.is_symbolic, shape)) == 1 and 0 not in shape
        return str(
            self.add("Reshape", x, self.sizes(dims.declared(tuple(shape)) if has_one_unknown else shape), allowzero=1)
        )

    def transposed(self, x: Tensor | Value, *order: int) -> Tensor:
        """A weight is stored in the new order, unless other ops read it too."""
        if isinstance(x, Value) and x.is_constant and self.program.uses[x] == 1:
            return self._constant((x, order), lambda: x.data.transpose(order))
        return str(self.add("Transpose", x, perm=order))

    def run(self, block: Block) -> list[Tensor]:
        for node in block.steps:
            self._prefix = (node.origin and node.origin.source.name) or ""
            if isinstance(node, ops.While):
                self._scope[node] = self._loop(node, *block.inner[node])
            elif isinstance(node, ops.If):
                self._scope[node] = self._branch(node, block.inner[node])
            elif isinstance(node, ops.Result):
                self._scope[node] = self._scope[node.control][node.index]
            else:
                self.tensor(node)
        return [self.tensor(x) for x in block.results]

    def _called(self, block: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Adds the block to the current graph, with these tensors for its parameters."""
        self._scope = self._scope.new_child(dict(zip(block.parameters, arguments, strict=True)))
        results = self.run(block)
        self._scope = self._scope.parents
        return results

    @contextlib.contextmanager
    def _subgraph(self) -> Iterator[Any]:
        outer, self.nodes, graph = self.nodes, [], helper.make_graph([], self._name("graph"), [], [])
        yield graph
        graph.node.extend(self.nodes)
        self.nodes = outer

    def _return(self, graph: Any, results: Sequence[Tensor], like: Sequence[Value]) -> None:
        """Each output of a subgraph must be a distinct tensor that one of its own nodes makes."""
        own = {name for node in self.nodes for name in node.output}
        for name, x in zip(results, like, strict=True):
            graph.output.append(_like(name if name in own else self.add("Identity", name), x))
            own.discard(name)

    def _branch(self, node: ops.If, blocks: Sequence[Block]) -> list[Tensor]:
        branches = {}
        for name, block in zip(("then_branch", "else_branch"), blocks):
            with self._subgraph() as branches[name]:
                self._return(branches[name], self._called(block, []), block.results)
        return list(self.add("If", node.condition, outputs=[self._name("If") for _ in node.if_true], **branches))

    def _loop(self, node: ops.While, condition: Block, body: Block) -> list[Tensor]:
        """ONNX's Loop takes the condition before the first iteration, and from the end of each."""
        initial = [self.tensor(x) for x in node.initial]
        variables, results = ([self._name(kind) for _ in initial] for kind in ("variable", "Loop"))
        with self._subgraph() as graph:
            graph.input.extend([declared(self._name("iteration"), I64, ()), declared(self._name("goes_on"), BOOL, ())])
            graph.input.extend(map(_like, variables, node.variables))
            following = self._called(body, variables)
            self._return(graph, [*self._called(condition, following), *following], [node.condition, *node.variables])
        return list(self.add("Loop", "", *self._called(condition, initial), *initial, outputs=results, body=graph))


def _like(name: Tensor, x: Value) -> Any:
    return declared(name, x.dtype, (None if dims.is_symbolic(size) else size for size in x.shape))
