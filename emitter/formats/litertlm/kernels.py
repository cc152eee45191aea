"""Edits a chat model for the CPU, so that LiteRT-LM's runtime reads and writes the cache with its fastest kernels."""

from jax2tflite.emitter.ir import dims, ops
from jax2tflite.emitter.quantize.editing import scaled_by
from jax2tflite.emitter.tflite import ModelFile, Operator, new_operator, operators, type_of


def use_fast_kernels(model: ModelFile) -> None:
    rounded = set()
    for op in operators(model):
        if op.name == "ROUND" or (op.name in ("RESHAPE", "TRANSPOSE") and op.inputs[0] in rounded):
            rounded.add(op.outputs[0])
        elif op.name in ("SLICE", "STRIDED_SLICE") and _takes_first_rows(op):
            # STRIDED_SLICE copies an element at a time. SLICE's result is in the arena unless its operand is resizable.
            op.inputs[0].shapeSignature = None
            _replace(op, "SLICE", op.raw.inputs[:3])
        elif op.name == "CAST" and (type_of(op.inputs[0]), type_of(op.outputs[0])) == ("int8", "float32"):
            # XNNPACK takes no CAST, and it fuses a DEQUANTIZE into the product that follows.
            op.inputs[0].quantization = scaled_by()
            _replace(op, "DEQUANTIZE", op.raw.inputs)
        elif op.name == "CAST" and type_of(op.outputs[0]) == "int8" and op.inputs[0] in rounded:
            op.outputs[0].quantization = scaled_by()
            _replace(op, "QUANTIZE", op.raw.inputs)


def _takes_first_rows(op: Operator) -> bool:
    """Whether the slice has a computed end, which is the shape of its result too.

    An end that is a constant distance from a symbolic size is stored as that distance.
    """
    match op.model.values.get((op.subgraph, op.raw.outputs[0])):
        case ops.Slice(ops.UpdateSlice() | ops.Concatenate() as x, start, stop, step):
            distances = [size - end for size, end in zip(x.shape, stop) if dims.is_symbolic(end)]
            return set(start) == {0} and set(step) == {1} and bool(distances) and all(map(dims.is_symbolic, distances))
    return False


def _replace(op: Operator, name: str, inputs: list[int]) -> None:
    vars(op.raw).update(vars(new_operator(op.model, name, inputs, op.raw.outputs)))
    op.require_version()
