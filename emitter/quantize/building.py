"""Builds the quantized model from a plan."""

from collections.abc import Hashable, Mapping

from jax2tflite.emitter import targets
from jax2tflite.emitter.quantize import integers, weights
from jax2tflite.emitter.quantize.editing import copy_of, drop_unused_buffers
from jax2tflite.emitter.quantize.graph import Graph, Place
from jax2tflite.emitter.quantize.plan import Method, Plan
from jax2tflite.emitter.quantize.rounding import Rounder
from jax2tflite.emitter.quantize.scales import Scales
from jax2tflite.emitter.tflite import ModelFile, operators, text_of
from jax2tflite.schemas import Options


def build(
    original: ModelFile,
    plan: Plan,
    rounder: Rounder,
    options: Options,
    scales: Scales,
    port_types: Mapping[Place, str] = {},
) -> ModelFile:
    """The original stays as it is, and its tensors keep their indices in the new model."""
    graph = Graph(model := copy_of(original))
    if options.is_calibrated:
        integers.convert(graph, plan, scales, rounder, port_types)
    widened: dict[Hashable, int] = {}
    for place, op in graph.layers.items():
        match plan[place].method:
            case Method.HALF:
                weights.widen_on_load(op, None, widened)
            case Method.STORED:
                weights.widen_on_load(op, rounder(place, 8), widened)
            case Method.TABLE:
                weights.quantize_table(op, rounder(place, 8))
            case Method.DYNAMIC:
                weights.to_dynamic(op, rounder(place, 8), targets.named(options.target).scales_each_row)
            case Method.DYNAMIC_INT4:
                weights.to_dynamic_int4(op, rounder(place, 4))
    _drop_unread_constants(model)
    _restore_signatures(model)
    for op in operators(model):
        op.require_version()
    return model


def _drop_unread_constants(model: ModelFile) -> None:
    """Their tensors stay, empty, so that no index moves."""
    read = {x for op in operators(model) for x in op.inputs}
    for graph in model.subgraphs:
        read |= {graph.tensors[i] for i in graph.outputs}
        blocks = (x.quantization.details for x in graph.tensors if x.quantization and x.quantization.details)
        read |= {graph.tensors[block.scales] for block in blocks}
        for tensor in graph.tensors:
            if tensor.buffer and tensor not in read:
                tensor.buffer, tensor.shape, tensor.name = 0, [0], "unused"
    drop_unused_buffers(model)


def _restore_signatures(model: ModelFile) -> None:
    """A result may have moved to another tensor, which takes over its name."""
    signatures, model.signatures = model.signatures, []
    for signature in signatures:
        graph = model.subgraphs[signature.subgraphIndex]
        for each, index in zip(signature.outputs, graph.outputs, strict=True):
            if each.tensorIndex != index and each.tensorIndex not in graph.inputs:
                graph.tensors[each.tensorIndex].name = f"{text_of(each.name)}#{each.tensorIndex}"
        names = ([each.name for each in side] for side in (signature.inputs, signature.outputs))
        model.add_signature(signature.signatureKey, signature.subgraphIndex, *names)
