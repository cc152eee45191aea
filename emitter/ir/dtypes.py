"""Element types: NumPy's and those of ml_dtypes, for which `dtype.kind` is unreliable. Use these predicates."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(bool)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
C64: DType = np.dtype(np.complex64)
C128: DType = np.dtype(np.complex128)

CARRIERS = (BOOL, I32, I64, F32)
"""The types that every kernel takes. Once types are legalized, only the model's inputs and outputs have others."""


@cache
def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


@cache
def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


@cache
def is_unsigned(dtype: DType) -> bool:
    return dtype.name.startswith("uint")


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


@cache
def bits(dtype: DType) -> int:
    if is_integer(dtype):
        return int(ml_dtypes.iinfo(dtype).bits)
    return int(ml_dtypes.finfo(dtype).bits) if is_float(dtype) else 8 * dtype.itemsize


def is_narrow_float(dtype: DType) -> bool:
    return is_float(dtype) and bits(dtype) < 32


def integer(width: int, *, signed: bool) -> DType:
    return np.dtype(f"{'' if signed else 'u'}int{width}")


def part(dtype: DType) -> DType:
    """The type of a complex number's real part. Any other type is returned as it is."""
    return {C64: F32, C128: F64}.get(dtype, dtype)


@cache
def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value, infinite if the type can hold that."""
    if dtype == BOOL:
        return 0, 1
    if is_integer(dtype):
        info = ml_dtypes.iinfo(dtype)
        return int(info.min), int(info.max)
    if np.isinf(np.array(np.inf).astype(part(dtype))):
        return -np.inf, np.inf
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)


def in_model(dtype: DType) -> DType:
    """The type that a model's input or output has when the artifact's has `dtype`."""
    if is_narrow_float(dtype) and dtype != F16:
        return F32
    if is_integer(dtype) and bits(dtype) < 8:
        return integer(8, signed=not is_unsigned(dtype))
    return dtype
