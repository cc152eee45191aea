"""Quantization of a finished float model, whichever back end made it.

`plan` chooses a method for each operator. `library` has litert-quantizer carry out most of them, and `weights` does
the rest. `losses` measures what each layer lost.
"""

import math
import tempfile
from collections import Counter
from pathlib import Path

from jax2tflite.emitter import targets
from jax2tflite.emitter.quantize import library, weights
from jax2tflite.emitter.quantize.calibration import Samples, calibrate
from jax2tflite.emitter.quantize.editing import copy_of, drop_unused_buffers
from jax2tflite.emitter.quantize.losses import rank_layers
from jax2tflite.emitter.quantize.plan import FEWEST_WEIGHTS, Method, Plan, make_plan
from jax2tflite.emitter.tflite import ModelFile, Operator, operators, shape_of, text_of, type_of
from jax2tflite.emitter.tflite.buffers import size_in_bytes
from jax2tflite.schemas import FloatWeights, Obstacle, Options, Quantization

__all__ = ["quantize", "rank_layers"]


def quantize(original: ModelFile, options: Options, samples: Samples) -> tuple[ModelFile, Quantization]:
    """The original stays as it is, and its tensors keep their indices in the new model."""
    with tempfile.TemporaryDirectory(prefix="calibration-") as folder:
        ranges = calibrate(original, samples, Path(folder)) if options.is_calibrated else {}
    model = copy_of(original)
    plan = make_plan(model, options, ranges)
    float_ops = _float_ops(plan) if options.is_calibrated else []
    if options.quantize != "float16":
        library.apply(model, plan, ranges, options)
    _finish_weights(plan, options)
    _drop_unread_constants(model)
    _restore_signatures(model)
    for op in operators(model):  # litert-quantizer leaves versions as they were for floats
        op.require_version()
    return model, Quantization(
        mode=options.quantize,
        weight_bytes=_bytes_by_type(model),
        float_weight_bytes=sum(_bytes_by_type(original).values()),
        float_weights=_float_weights(plan),
        float_ops=float_ops,
    )


def _finish_weights(plan: Plan, options: Options) -> None:
    widened: dict[tuple[int, int], int] = {}
    layers = [op for op, choice in plan.items() if choice.method is Method.DYNAMIC and op.name == "FULLY_CONNECTED"]
    scales = {op: op.inputs[1].quantization.scale for op in layers}  # first, since layers may share their weights
    for op, (method, _) in plan.items():
        if method is Method.HALF:
            weights.store_as_half(op, widened)
        elif method is Method.TABLE:
            weights.quantize_table(op)
        elif method is Method.DYNAMIC_INT4:
            weights.activate_afterwards(op)
        elif op in scales:
            op.options.asymmetricQuantizeInputs = True
            if not targets.named(options.target).scales_each_row:
                weights.scale_afterwards(op, scales[op])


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


def _bytes_by_type(model: ModelFile) -> dict[str, int]:
    types = {x.buffer: type_of(x) for graph in model.subgraphs for x in graph.tensors if x.buffer}
    sizes: Counter[str] = Counter()
    for buffer, name in types.items():
        sizes[name] += size_in_bytes(model.buffers.contents[buffer])
    return dict(sizes.most_common())


def _float_ops(plan: Plan) -> list[Obstacle]:
    def is_float(op: Operator) -> bool:
        return op.name not in ("WHILE", "IF", "SHAPE") and any(type_of(x) == "float32" for x in op.inputs + op.outputs)

    left = ((op, reason) for op, (method, reason) in plan.items() if method is not Method.INTEGER and is_float(op))
    return list(dict.fromkeys(Obstacle(op=op.name, reason=reason, source=op.source) for op, reason in left))


def _float_weights(plan: Plan) -> list[FloatWeights]:
    """Biases and the like are left out: a vector is small beside its layer."""
    found = {}
    for op, (method, reason) in plan.items():
        for x in op.inputs if method is Method.FLOAT else ():
            is_large = math.prod(shape_of(x)) >= FEWEST_WEIGHTS and max(shape_of(x)) < math.prod(shape_of(x))
            if x.buffer and is_large and type_of(x) == "float32":
                found[x.buffer] = FloatWeights(op=op.name, source=op.source, shape=list(shape_of(x)), reason=reason)
    return sorted(found.values(), key=lambda each: -math.prod(each.shape))
