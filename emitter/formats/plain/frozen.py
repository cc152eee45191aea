"""One program as a GraphDef that holds no variables."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from jax2tflite.emitter.backends.tensorflow.graph import GraphBuilder
from jax2tflite.emitter.formats.plain import reproducible
from jax2tflite.emitter.formats.plain.weights import Weights
from jax2tflite.emitter.ir import Array, Program
from jax2tflite.schemas import InvalidOption


@dataclasses.dataclass
class Frozen:
    graph: Any
    inputs: dict[str, str]
    """The name of each input's node."""
    outputs: dict[str, str]
    weights: dict[str, Array]
    """By node, the values of the large constants. Those nodes are `Const`s that are still without them."""


def freeze(programs: Sequence[Program], format_name: str) -> Frozen:
    if len(programs) > 1:
        raise InvalidOption(
            f"`format={format_name}` holds one function, and this model has {len(programs)} signatures. "
            "Convert them one at a time, or use `format=saved_model`."
        )
    (program,), weights = programs, Weights()
    block, constants = weights.scheduled(program)
    function = GraphBuilder().function(block, [*block.parameters, *constants], block.results)
    graph = function.graph.as_graph_def()
    reproducible.renumber(graph)
    graph.library.function.sort(key=lambda each: each.signature.name)

    parameters, results = ([x.op.name for x in tensors] for tensors in (function.inputs, function.outputs))
    arrays = {name: weights.arrays[i] for name, i in zip(parameters[len(block.parameters) :], constants.values())}
    for node in graph.node:
        node.attr.pop("_user_specified_name", None)
        if node.name in arrays:
            node.op = "Const"
            del node.attr["shape"]
            node.attr["value"].tensor.dtype = node.attr["dtype"].type
            node.attr["value"].tensor.tensor_shape.CopyFrom(tf.TensorShape(arrays[node.name].shape).as_proto())
    return Frozen(graph, dict(zip(program.inputs, parameters)), dict(zip(program.outputs, results)), arrays)
