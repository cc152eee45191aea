"""Plain TF ops go through the TFLite converter, and the constants are attached afterwards.

Constants go in as arguments. The converter would copy weights many times over, and knowing the small ones it would
apply algebra that floats do not obey, such as turning x / 41 into a product. Its ops are never rewritten here.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from tensorflow.python.eager import context

from jax2tflite.emitter.backends.tensorflow.graph import GraphBuilder, data_constants
from jax2tflite.emitter.ir import Program, Value, dims
from jax2tflite.emitter.ir.schedule import schedule
from jax2tflite.emitter.tflite import ModelFile, type_code
from jax2tflite.emitter.tflite.kernels import BUILTIN_NAMES, kernel_named, oldest_runtime, release_of
from jax2tflite.emitter.tflite.tensors import shape_of, sizes_of
from jax2tflite.emitter.tflite.uses import as_lists, called_fields, new_operator

tf.get_logger().setLevel("ERROR")
logging.getLogger("absl").setLevel("ERROR")  # it advises a way through SavedModel, which takes longer and adds nothing

_FIXED_NAME = re.compile(r"(while|if)_[a-z]+_function(_\d+)?")


def emit(program: Program, example: Mapping[str, int], model: ModelFile) -> int:
    """Add the program's subgraphs, and return the index of its main one."""
    block = schedule(list(program.inputs.values()), list(program.outputs.values()))
    parameters, builder = block.parameters + data_constants(block), GraphBuilder()
    converted = _converted(builder.function(block, parameters, block.results))
    _check_portable(converted)
    first, main = len(model.subgraphs), converted.subgraphs[0]
    _adopt(converted, model)

    for index, subgraph in enumerate(converted.subgraphs, first):
        for position, tensor in enumerate(subgraph.tensors):
            if not tensor.buffer and (value := _value_of(tensor, builder.named)):
                model.describe(index, position, value, example)
        for raw in subgraph.operators:
            if node := builder.disguised.get(getattr(raw.builtinOptions, "alpha", 0)):
                options = schema.FakeQuantOptionsT(node.low, node.high, node.bits)
                vars(raw).update(vars(new_operator(model, "FAKE_QUANT", raw.inputs, raw.outputs, options)))
    positions = {int(re.findall(r"\d+", main.tensors[i].name.decode())[0]): i for i in main.inputs}
    inputs = [positions[i] for i in range(len(parameters))]
    main.inputs = inputs[: len(block.parameters)]
    for position, value in (*zip(main.inputs, block.parameters), *zip(main.outputs, block.results, strict=True)):
        model.describe(first, position, value, example)
    _attach(model, first, dict(list(zip(inputs, parameters))[len(block.parameters) :]))
    return first


class _Converter(tf.lite.TFLiteConverter):
    def _freeze_concrete_function(self) -> tuple[Any, Any, Any, Any]:
        """There are no variables to freeze, and that step would fill a tensor for each argument: all the weights."""
        (function,) = self._funcs
        return function.graph.as_graph_def(), function.inputs, function.outputs, function


def _converted(function: Any) -> Any:
    _forget_earlier_loops()
    converter = _Converter.from_concrete_functions([function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.canonicalizing_inf_as_min_max_float = False
    converted = schema.ModelT.InitFromPackedBuf(converter.convert())
    for subgraph in converted.subgraphs:
        as_lists(subgraph)
    return converted


def _forget_earlier_loops() -> None:
    """The converter leaves parts of some loops registered under fixed names, and then fails on the next such loop."""
    registry = context.context()
    for name in filter(_FIXED_NAME.fullmatch, registry.list_function_names()):
        while registry.has_function(name):
            registry.remove_function(name)


def _check_portable(model: Any) -> None:
    """The converter's optimizer can undo what the passes did to keep a model portable. That would be a bug of ours."""
    if release_of(runtime := oldest_runtime(model.operatorCodes or [])) > (2, 14, 0):
        raise AssertionError(f"The converter chose an op version that needs runtime {runtime}.")
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            kernel = kernel_named(BUILTIN_NAMES[model.operatorCodes[operator.opcodeIndex].builtinCode])
            if kernel.cannot_broadcast(shapes := [shape_of(subgraph.tensors[i]) for i in operator.inputs]):
                raise AssertionError(f"The converter made a {kernel.name} that broadcasts {shapes}.")


def _adopt(converted: Any, model: ModelFile) -> None:
    """Move the subgraphs over, renumbering what they refer to."""
    first = len(model.subgraphs)
    for subgraph in converted.subgraphs:
        for tensor in subgraph.tensors:
            data = converted.buffers[tensor.buffer].data
            tensor.buffer = 0 if data is None else model.buffers.index(np.asarray(data))
        for operator in subgraph.operators:
            code = converted.operatorCodes[operator.opcodeIndex]
            operator.opcodeIndex = model.operator_code(code.builtinCode, code.version)
            for field in called_fields(operator.builtinOptions):
                setattr(operator.builtinOptions, field, first + getattr(operator.builtinOptions, field))
        model.subgraphs.append(subgraph)


def _value_of(tensor: Any, named: list[Value]) -> Value | None:
    """A fused op's tensor is named after all its parts. Its value is the last part, if shape and type agree."""
    numbers = [int(number) for number in re.findall(r"(?:^|[;/])v(\d+)/", tensor.name.decode())]
    if not numbers:
        return None
    value = named[max(numbers)]
    # The converter forgets all the sizes of a slice that has a computed end.
    is_a_slice = re.fullmatch(rb"v\d+/StridedSlice", tensor.name) and sizes_of(tensor) == (-1,) * value.rank
    same_shape = is_a_slice or dims.declared(value.shape) == sizes_of(tensor)
    return value if same_shape and tensor.type == type_code(value.dtype) else None


def _attach(model: ModelFile, index: int, constants: Mapping[int, Value]) -> None:
    """Give tensors their buffers. What was handed to a loop or a branch is attached inside it instead."""
    subgraph = model.subgraphs[index]
    constants = dict(constants)
    for operator in subgraph.operators:
        if called := [getattr(operator.builtinOptions, field) for field in called_fields(operator.builtinOptions)]:
            constants |= _attach_inside(model, operator, called, constants)
    for position, value in constants.items():
        subgraph.tensors[position].buffer = model.buffers.index(value)
        model.describe(index, position, value, {})


def _attach_inside(
    model: ModelFile, operator: Any, called: list[int], constants: Mapping[int, Value]
) -> dict[int, Value]:
    """Returns the loop's results that are constants too, having been carried through."""
    is_loop = hasattr(operator.builtinOptions, "bodySubgraphIndex")
    skipped = 0 if is_loop else 1
    body = model.subgraphs[called[1]]
    passed = {
        slot: constants[tensor]
        for slot, tensor in enumerate(operator.inputs[skipped:])
        if tensor in constants and (not is_loop or body.inputs[slot] == body.outputs[slot])
    }

    def without(tensors: list[int]) -> list[int]:
        return [tensor for slot, tensor in enumerate(tensors) if slot not in passed]

    for index in called:
        inner = model.subgraphs[index]
        _attach(model, index, {inner.inputs[slot]: value for slot, value in passed.items()})
        inner.inputs = without(inner.inputs)
    operator.inputs = operator.inputs[:skipped] + without(operator.inputs[skipped:])
    if not is_loop:
        return {}
    carried = {operator.outputs[slot]: value for slot, value in passed.items()}
    operator.outputs, body.outputs = without(operator.outputs), without(body.outputs)
    return carried
