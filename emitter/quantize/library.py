"""Has litert-quantizer carry out the plan, in place.

It finds tensors by name, caches parameters by buffer, and mishandles a result that an op reads too. So it is shown a
model without those cases: names are numbers, no constant serves two purposes, and each result has a reader of its own.
"""

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from litert_quantizer import qtyping
from litert_quantizer.algorithm_manager import AlgorithmName
from litert_quantizer.params_generator import ParamsGenerator
from litert_quantizer.recipe_manager import RecipeManager
from litert_quantizer.transformation_instruction_generator import TransformationInstructionsGenerator
from litert_quantizer.transformation_performer import TransformationPerformer

from jax2tflite.emitter.quantize.editing import elements
from jax2tflite.emitter.quantize.plan import Choice, Method, Plan, Ranges, weights_of
from jax2tflite.emitter.tflite import ModelFile, Operator, is_quantized, new_operator, operators, text_of, type_of
from jax2tflite.schemas import Options

METHODS = (Method.STORED, Method.DYNAMIC, Method.DYNAMIC_INT4, Method.INTEGER)
"""Those that it carries out."""


def apply(model: ModelFile, plan: Plan, ranges: Ranges, options: Options) -> None:
    at_ports = Method.INTEGER if options.quantize_io == "integer" else Method.FLOAT
    readers = _read_results(model)
    plan = plan | dict.fromkeys(readers, Choice(at_ports))
    ranges = {**ranges, **{(op.subgraph, op.raw.outputs[0]): (0.0, 0.0) for op in readers}}
    _unshare_constants(plan)

    statistics = {
        _label(*place): {"min": np.float32(low), "max": np.float32(high)} for place, (low, high) in ranges.items()
    }
    statistics |= _room_for_biases(plan, ranges, options)
    labels = {_label(op.subgraph, op.raw.outputs[0]): choice.method for op, choice in plan.items()}
    for signature in model.signatures:
        labels |= {_label(signature.subgraphIndex, each.tensorIndex): at_ports for each in signature.inputs}

    before = [[copy.copy(tensor) for tensor in graph.tensors] for graph in model.subgraphs]
    shown = _shown(model, plan)
    parameters = ParamsGenerator(shown).generate_quantization_parameters(_Recipe(labels, options), statistics, False)
    steps = TransformationInstructionsGenerator().quant_params_to_transformation_insts(parameters, shown, False)
    TransformationPerformer().transform_graph(steps, shown, enable_progress_bar=False)
    _take_back(model, shown, before)
    _release_results(model, readers)


def _label(subgraph: int, index: int) -> str:
    return f"{subgraph}:{index}"


class _Recipe(RecipeManager):
    """Looks an op up by its result, where the original tries a regular expression for each rule on each op."""

    def __init__(self, methods: dict[str, Method], options: Options) -> None:
        super().__init__()
        self.methods, self.bits = methods, 16 if options.quantize == "int16x8" else 8

    def get_quantization_configs(self, target_op_name: Any, scope_name: str) -> tuple[Any, Any]:
        method = self.methods.get(scope_name.partition(";")[0])
        if method not in METHODS:
            return AlgorithmName.NO_QUANTIZE, qtyping.OpQuantizationConfig()
        tensor, grain, precision = qtyping.TensorQuantizationConfig, qtyping.QuantGranularity, qtyping.ComputePrecision
        algorithm, weights = AlgorithmName.MIN_MAX_UNIFORM_QUANT, tensor(8, granularity=grain.CHANNELWISE)
        if method is Method.DYNAMIC_INT4:
            # With so few steps, it pays to clip a block's largest weights.
            algorithm, weights = AlgorithmName.OCTAV, tensor(4, granularity=grain.BLOCKWISE_32)
        elif method is Method.INTEGER and target_op_name == qtyping.TFLOperationName.BATCH_MATMUL:
            weights = tensor(8)  # its kernel reads one scale
        return algorithm, qtyping.OpQuantizationConfig(
            activation_tensor_config=tensor(self.bits, symmetric=self.bits == 16) if method is Method.INTEGER else None,
            weight_tensor_config=weights,
            compute_precision=precision.FLOAT if method is Method.STORED else precision.INTEGER,
            explicit_dequantize=method is Method.STORED,
        )


def _read_results(model: ModelFile) -> list[Operator]:
    """Replace the results of each signature by a RESHAPE that reads them."""
    readers = []
    for signature in model.signatures:
        graph = model.subgraphs[signature.subgraphIndex]
        for index in graph.outputs:
            graph.tensors.append(schema.TensorT(shape=[], type=graph.tensors[index].type, name="unused"))
            graph.operators.append(new_operator(model, "RESHAPE", [index], [len(graph.tensors) - 1]))
            readers.append(Operator(model, signature.subgraphIndex, graph.operators[-1]))
        graph.outputs = []
    return readers


def _release_results(model: ModelFile, readers: list[Operator]) -> None:
    """What each reader now reads is the result, in the type that was asked for."""
    for reader in readers:
        graph = model.subgraphs[reader.subgraph]
        graph.outputs.append(reader.raw.inputs[0])
        graph.operators.remove(reader.raw)


def _unshare_constants(plan: Plan) -> None:
    """Uses that may round a constant differently get a tensor each. Equal bytes are joined again afterwards."""
    tensors_for: dict[Hashable, int] = {}
    taken: set[tuple[int, int]] = set()
    for op, (method, _) in plan.items():
        tensors, weights = op.model.subgraphs[op.subgraph].tensors, weights_of(op)
        for position, index in enumerate(op.raw.inputs):
            if index < 0 or not tensors[index].buffer or type_of(tensors[index]) != "float32":
                continue
            is_weights = tensors[index] is weights and op.name != "BATCH_MATMUL"
            purpose = None if method not in METHODS else (method, op.name) if is_weights else (op, position)
            if (key := (op.subgraph, index, purpose)) not in tensors_for:
                tensors_for[key] = len(tensors) if key[:2] in taken else index
                tensors += [copy.copy(tensors[index])] if key[:2] in taken else []
                taken.add(key[:2])
            op.raw.inputs[position] = tensors_for[key]


def _room_for_biases(plan: Plan, ranges: Ranges, options: Options) -> dict[str, Any]:
    """A bias is counted in units of the input's scale times the weights'. Where weights are near zero, as in a channel
    that training has switched off, it would overflow. Such a channel gets a wider range."""
    steps = 2**15 if options.quantize == "int16x8" else 2**8
    bounds: dict[str, Any] = {}
    for op, (method, _) in plan.items():
        data, bias = op.kernel.data, max(op.kernel.data, 1) + 1
        if method is not Method.INTEGER or not op.kernel.is_layer or len(op.inputs) <= bias:
            continue
        weights = elements(op.model, op.inputs[1])
        others = tuple(axis for axis in range(weights.ndim) if axis != op.kernel.output_axis)
        own = np.abs(weights).max(others, keepdims=True)
        unit = max(*np.abs(ranges[op.subgraph, op.raw.inputs[data]]), 1e-9) / steps
        needed = np.abs(elements(op.model, op.inputs[bias])).reshape(own.shape) * 127 / (unit * 2**30)
        label = _label(op.subgraph, op.raw.inputs[1])
        bounds[label] = np.maximum(bounds.get(label, own), needed).astype(np.float32)
    return {label: {"min": -bound, "max": bound} for label, bound in bounds.items()}


def _shown(model: ModelFile, plan: Plan) -> Any:
    """A `ModelT` on the same subgraphs, with buffers for those constants only that may be quantized."""
    wanted = {x for op, (method, _) in plan.items() if method in METHODS for x in op.inputs if x.buffer}
    buffers = [schema.BufferT()]
    for subgraph, graph in enumerate(model.subgraphs):
        for index, tensor in enumerate(graph.tensors):
            if tensor in wanted:
                buffers.append(schema.BufferT(data=elements(model, tensor).reshape(-1).view(np.uint8)))
            tensor.name, tensor.buffer = _label(subgraph, index).encode(), len(buffers) - 1 if tensor in wanted else 0
            tensor.shape, tensor.quantization = [] if tensor.shape is None else list(tensor.shape), None
    return schema.ModelT(operatorCodes=list(model.operator_codes), subgraphs=model.subgraphs, buffers=buffers)


def _take_back(model: ModelFile, shown: Any, before: list[list[Any]]) -> None:
    """Restore names and buffers, and complete the tensors and operator codes that it added."""
    for graph, originals in zip(model.subgraphs, before):
        for index, tensor in enumerate(graph.tensors):
            label, _, suffix = tensor.name.decode().partition("_")
            original = originals[int(label.partition(":")[2])]
            tensor.name, tensor.hasRank = text_of(original.name) + (suffix and f"/{suffix}"), True
            if tensor.buffer:
                tensor.buffer = model.buffers.index(np.asarray(shown.buffers[tensor.buffer].data).view(np.uint8))
            elif index < len(originals):
                tensor.buffer = original.buffer
            else:
                tensor.shapeSignature = original.shapeSignature
    for op in operators(model):
        op.raw.opcodeIndex = model.operator_code(shown.operatorCodes[op.raw.opcodeIndex].builtinCode, 1)
        if op.name in ("ADD", "SUB") and is_quantized(op.outputs[0]):
            op.options.potScaleInt16 = False
