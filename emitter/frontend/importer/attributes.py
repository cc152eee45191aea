"""MLIR types and attributes as Python objects."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.frontend.artifact import Artifact
from jax2tflite.emitter.ir import BOOL, SMALL, Array, DType
from jax2tflite.emitter.lowering.registry import ResultType, Unlowerable

_ENUMS = tuple(
    getattr(stablehlo, f"{name}Attr")
    for name in ("ComparisonDirection", "ComparisonType", "FftType", "RngAlgorithm", "Transpose")
)
_RECORDS = tuple(getattr(stablehlo, f"{name}DimensionNumbers") for name in ("Dot", "Gather", "Scatter", "Conv"))


@cache
def _dtype(name: str) -> DType:
    in_numpy = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}.get(name)
    if in_numpy is None:
        kind = {"i": "int", "u": "uint", "f": "float"}.get(name[0], "")
        in_numpy = kind + name.lstrip("iuf").replace("E", "_e").lower()
    try:
        return np.dtype(getattr(ml_dtypes, in_numpy, in_numpy))
    except TypeError:
        raise Unlowerable(f"TFLite has no type like {name}. Use an ordinary array type.") from None


def result_type(mlir_type: Any) -> ResultType:
    """A token or a tuple, which holds no data of its own, passes as a boolean."""
    if not isinstance(mlir_type, ir.RankedTensorType):
        return ResultType((), BOOL)
    shape = tuple(size if size >= 0 else None for size in mlir_type.shape)
    return ResultType(shape, _dtype(str(mlir_type.element_type)))


def to_python(attribute: Any) -> Any:
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.asarray(memoryview(attribute)) if not attribute.is_splat else _splat(attribute)
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(to_python, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {attribute[i].name: to_python(attribute[i].attr) for i in range(len(attribute))}
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode("latin-1")  # a custom call's configuration may be any bytes
    for kind in (*_ENUMS, *_RECORDS):
        if kind.isinstance(attribute):
            return kind(attribute).value if kind in _ENUMS else kind(attribute)
    return getattr(attribute, "value", attribute)


def _splat(attribute: Any) -> Array:
    return np.broadcast_to(np.asarray(memoryview(attribute)).flat[0], attribute.type.shape)


def constant_data(op: Any, artifact: Artifact) -> Array:
    """A view, of the file or of the module, where there is one. A splat keeps its single element."""
    data = _in_module(op)
    is_splat = data.size > SMALL and not any(data.strides)
    weight = artifact.weights.get(data.flat[0].tobytes()) if is_splat else None
    return data if weight is None else weight.view(data.dtype).reshape(data.shape)


def _in_module(op: Any) -> Array:
    shape, dtype = tuple(op.result.type.shape), result_type(op.result.type).dtype
    if 0 in shape:
        return np.zeros(shape, dtype)
    if dtype.isbuiltin == 1 and dtype.kind != "c":
        return to_python(op.attributes["value"])
    flat = _from_text(op.get_asm(use_local_scope=True), dtype)
    return np.broadcast_to(flat[0], shape) if flat.size == 1 else flat.reshape(shape)


def _from_text(text: str, dtype: DType) -> Array:
    """The bindings have no buffer format for complex numbers and the types of ml_dtypes, but do print them."""
    body = text.partition("dense<")[2].partition("> : ")[0]
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype
    words = body.translate(str.maketrans("[](),", "     ")).split()
    numbers = [
        np.array(int(word, 16), f"u{part.itemsize}").view(part) if word.startswith("0x") else float(word)
        for word in words
    ]
    return np.array(numbers, np.float64).astype(part).view(dtype)
