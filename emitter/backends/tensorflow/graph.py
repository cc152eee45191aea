"""A finished program as a TensorFlow function."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from jax2tflite.emitter.backends.tensorflow.ops import Tensor, build, is_parameter
from jax2tflite.emitter.ir import Value, b, dims, dtypes
from jax2tflite.emitter.ir.ops import Bitcast, FakeQuantize, If, Result
from jax2tflite.emitter.ir.schedule import Block, operands

Scope = dict[Value, Any]


def spec(x: Value, name: str | None = None) -> Any:
    return tf.TensorSpec([None if dims.is_symbolic(size) else size for size in x.shape], x.dtype, name)


def _inner_spec(x: Value, name: str | None = None) -> Any:
    """For a loop or a branch. The converter may infer fewer sizes of a symbolic shape, and fails if we declare more."""
    return spec(x, name) if dims.is_static(x.shape) else tf.TensorSpec([None] * x.rank, x.dtype, name)


def _with_known_sizes(x: Value, tensor: Tensor) -> Tensor:
    if tensor.shape != spec(x).shape:
        tensor = tf.identity(tensor)
        tensor.set_shape(spec(x).shape)
    return tensor


def _reads(node: Value) -> Sequence[Value]:
    """The converter takes a bitcast to complex only if it does not know the shape, so that is passed to it as data."""
    if isinstance(node, Bitcast) and dtypes.is_complex(node.dtype) and dims.is_static(node.shape):
        return *node.inputs, b.vector((*(node.shape or [1]), 2))  # it would see through a reshape to one axis
    return node.inputs


def data_constants(block: Block) -> list[Value]:
    """The constants that a block and those within it compute on, as opposed to their ops' parameters."""
    found = list(block.results)
    for node in block.steps:
        if node in block.inner:
            found += [
                *operands(node, block.inner[node]),
                *(x for each in block.inner[node] for x in data_constants(each)),
            ]
        else:
            found += (x for position, x in enumerate(_reads(node)) if not is_parameter(node, position))
    return [x for x in dict.fromkeys(found) if x.is_constant]


class GraphBuilder:
    """Builds ops in the current TF graph. A constant that is not in the scope becomes a `Const`."""

    def __init__(self) -> None:
        self.named: list[Value] = []
        """The ops under the name scope `v7` compute `named[7]`."""
        self.disguised: dict[float, FakeQuantize] = {}
        """The converter would quantize the ops around a fake quantization, so it sees a leaky ReLU of this slope."""

    def function(self, block: Block, parameters: Sequence[Value], results: Sequence[Value], inner: bool = False) -> Any:
        """A concrete function, whose parameters are named `p0`, `p1`, ..."""

        def call(*tensors: Tensor) -> list[Tensor]:
            scope = self.run(block, {x: _with_known_sizes(x, tensor) for x, tensor in zip(parameters, tensors)})
            return _tensors(results, scope)

        specs = [(_inner_spec if inner else spec)(x, f"p{i}") for i, x in enumerate(parameters)]
        return tf.function(call, input_signature=specs, autograph=False).get_concrete_function()

    def run(self, block: Block, scope: Scope) -> Scope:
        for node in block.steps:
            with tf.name_scope(f"v{len(self.named)}"):
                self.named.append(node)
                if node in block.inner:
                    scope[node] = self._control_flow(node, block.inner[node], scope)
                    continue
                if isinstance(node, Result):
                    scope[node] = scope[node.control][node.index]
                elif isinstance(node, FakeQuantize):
                    self.disguised[slope := 2.0**100 + 2.0**80 * len(self.disguised)] = node
                    scope[node] = tf.nn.leaky_relu(scope[node.x], slope)
                else:
                    scope[node] = build(node, list(_inputs(node, scope)))
                scope[node].set_shape(spec(node).shape)
        return scope

    def _control_flow(self, node: Value, blocks: tuple[Block, Block], scope: Scope) -> Sequence[Tensor]:
        first, second = blocks
        constants = [x for x in dict.fromkeys(data_constants(first) + data_constants(second)) if x in scope]
        parameters = first.parameters + first.captured + constants
        tensors = _tensors(operands(node, blocks) + constants, scope)

        def function(block: Block, passed_on: list[Value]) -> Any:
            return self.function(block, parameters, block.results + passed_on, inner=True)

        if isinstance(node, If):
            branches = {"then_branch": function(first, []), "else_branch": function(second, [])}
            types = [x.dtype for x in first.results]
            return tf.raw_ops.StatelessIf(cond=tensors[0], input=tensors[1:], Tout=types, **branches)
        parts = {"cond": function(first, []), "body": function(second, first.captured + constants)}
        return tf.raw_ops.StatelessWhile(
            input=tensors, output_shapes=[_inner_spec(x).shape for x in parameters], **parts
        )


def _tensors(values: Iterable[Value], scope: Mapping[Value, Tensor]) -> list[Tensor]:
    return [scope[x] if x in scope else tf.constant(x.data) for x in values]


def _inputs(node: Value, scope: Scope) -> Iterable[Tensor]:
    for position, x in enumerate(_reads(node)):
        yield from _tensors([x], {} if x.is_constant and is_parameter(node, position) else scope)
