"""What a `TensorT` holds."""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array, DType

_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


def type_of(tensor: Any) -> str:
    """The NumPy name of the tensor's type."""
    return _TYPE_NAMES[tensor.type]


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def sizes_of(tensor: Any) -> tuple[int, ...]:
    """Its shape, with -1 for a symbolic size."""
    return shape_of(tensor) if tensor.shapeSignature is None else tuple(map(int, tensor.shapeSignature))


def size_of(tensor: Any) -> int:
    return math.prod(shape_of(tensor))


def is_resizable(tensor: Any) -> bool:
    return tensor.shapeSignature is not None and -1 in tensor.shapeSignature


def is_quantized(tensor: Any) -> bool:
    parameters = tensor.quantization
    return parameters is not None and (parameters.scale is not None or parameters.details is not None)


def scale_of(tensor: Any) -> tuple[float, int] | tuple[None, None]:
    """Its scale and its zero point, if it has one for all its elements."""
    if (found := tensor.quantization) and found.scale is not None and len(found.scale) == 1:
        return float(found.scale[0]), 0 if found.zeroPoint is None else int(found.zeroPoint[0])
    return None, None


@np.errstate(over="ignore")
def as_stored(array: Array, tensor: Any) -> Array:
    """Quantizes an array for a computed tensor, if the tensor is quantized. `as_real` is the inverse."""
    if not is_quantized(tensor):
        return array
    limits, parameters = np.iinfo(type_of(tensor)), tensor.quantization
    levels = np.rint(array / parameters.scale[0]) + parameters.zeroPoint[0]
    return np.asarray(np.clip(levels, limits.min, limits.max), limits.dtype)


def as_real(array: Array, tensor: Any) -> Array:
    if not is_quantized(tensor):
        return np.asarray(array)
    parameters = tensor.quantization
    return np.asarray((array.astype(np.float32) - parameters.zeroPoint[0]) * parameters.scale[0], np.float32)


def type_code(dtype: DType) -> int:
    return int(getattr(schema.TensorType, dtype.name.upper()))


def text_of(name: str | bytes | None) -> str:
    return name if isinstance(name, str) else (name or b"").decode(errors="replace")
