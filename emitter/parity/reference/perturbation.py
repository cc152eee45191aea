"""Rewrites a function of static shapes to reveal its sensitivity to rounding, or to detect overflow."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.reference import instrumentation, mlir

_ROUNDING = {
    *("add", "subtract", "multiply", "divide", "power", "atan2", "sqrt", "rsqrt", "cbrt", "logistic", "tanh"),
    *("exponential", "exponential_minus_one", "log", "log_plus_one", "sine", "cosine", "tan"),
}
_EXACT = {f"stablehlo.{name}": getattr(stablehlo, name) for name in ("add", "subtract", "multiply")}
_SUMMING = {"dot_general", "convolution", "fft", "cholesky", "triangular_solve"}
_COMBINING = {"reduce": 0, "reduce_window": 0, "scatter": -1, "select_and_scatter": 1}
"""Each with the position of the operand whose elements it combines."""
_OVERFLOWING = {"add", "subtract", "multiply", "dot_general", "convolution", "fft", *_COMBINING}

# In float32, 16 units in the last place: as much as a kernel's approximation, or a long sum, may be off.
_STEPS: dict[str, tuple[Any, float]] = {
    "f64": (np.float64, 2.0**-19),
    "f32": (np.float32, 2.0**-19),
    "complex<f32>": (np.complex64, 2.0**-19),
    "complex<f64>": (np.complex128, 2.0**-19),
    "f16": (np.float16, 2.0**-10),
    "bf16": (ml_dtypes.bfloat16, 2.0**-7),
}
_OFFSETS = 4093

OVERFLOW, LARGE_ANGLE, FLOAT16_OVERFLOW = 1, 2, 4
"""A sum or product of finite numbers was infinite; an angle was over 1e6; a float16 result of finite numbers was."""


class Table(NamedTuple):
    """An argument of factors near 1, for the values of one type."""

    element_type: str
    size: int

    def factors(self, draw: int) -> Array:
        """Draw 0 is all ones. The next ones come in opposite pairs, so that each pair breaks a tie both ways."""
        dtype, step = _STEPS[self.element_type]
        random = np.random.default_rng((draw + 1) // 2)
        noise = (random.random(self.size, np.float32) * 2 - 1) * np.float32(step * (-1) ** draw if draw else 0)
        return (1 + noise + (1j * noise[::-1] if np.dtype(dtype).kind == "c" else 0)).astype(dtype)


def perturb(main: Any) -> list[Table]:
    """Multiplies whatever is rounded by factors, which `main` takes as further arguments.

    Zeros and inputs stay exact, as they do under any rounding, and so does arithmetic with a constant where it needs
    no rounding: `2 * x == 75` has no tie. The operands of a sum are perturbed too, so that cancellation shows. With
    factors of 1, XLA can no longer merge ops, and gives what JAX gives without `jit`.
    """
    block = mlir.body(main)
    spots = [spot for op in _arithmetic(block) for spot in _spots(op) if _size(spot[1])]
    sizes: dict[Any, int] = {}
    for _, x, _ in spots:
        sizes[x.type.element_type] = max(sizes.get(x.type.element_type, 0), _size(x) + _OFFSETS)
    tables = {
        kind: block.add_argument(ir.RankedTensorType.get([size], kind), ir.Location.unknown())
        for kind, size in sizes.items()
    }
    for number, (op, x, operand) in enumerate(spots):
        x = x if operand is None else op.operands[operand]
        start = number * 1021 % _OFFSETS
        uses = [(use.owner, use.operand_number) for use in x.uses] if operand is None else [(op, operand)]
        with ir.InsertionPoint.after(op) if operand is None else ir.InsertionPoint(op):
            factors = stablehlo.slice(tables[x.type.element_type], [start], [start + _size(x)], [1])
            perturbed = stablehlo.multiply(x, stablehlo.reshape(x.type, factors))
            if operand is None and _may_be_exact(op):
                perturbed = stablehlo.select(_is_exact(op), x, perturbed)
        for reader, position in uses:
            reader.operands[position] = perturbed
    return [Table(str(kind), size) for kind, size in sizes.items()]


def _may_be_exact(op: Any) -> bool:
    """Excludes division, which XLA itself turns into a product with the reciprocal."""
    is_simple = op.name in _EXACT and str(op.result.type.element_type) == "f32"
    return is_simple and any(map(_is_constant, op.operands))


def _is_constant(x: Any) -> bool:
    name = None if isinstance(x.owner, ir.Block) else x.owner.operation.name.removeprefix("stablehlo.")
    return _is_constant(x.owner.operands[0]) if name in ("broadcast_in_dim", "convert") else name == "constant"


def _is_exact(op: Any) -> Any:
    x, y, result = (mlir.converted(each, ir.F64Type.get()) for each in (*op.operands, op.result))
    return mlir.compare(_EXACT[op.name](x, y), "EQ", result)


def _arithmetic(block: Any) -> list[Any]:
    """The ops of the block, and of its loops and branches."""
    ops = [view.operation for view in block.operations]
    inner = (region.blocks[0] for op in ops if op.name in instrumentation.CONTROL for region in op.regions)
    return ops + [op for each in inner for op in _arithmetic(each)]


def _size(x: Any) -> int:
    """The number of elements, or 0 for a value that is not perturbed."""
    is_float = isinstance(x.type, ir.RankedTensorType) and str(x.type.element_type) in _STEPS
    return math.prod(x.type.shape) if is_float and x.type.has_static_shape else 0


def _spots(op: Any) -> list[tuple[Any, Any, int | None]]:
    """The values to perturb, each with its operand position, or None for a result."""
    name, operands = op.name.removeprefix("stablehlo."), list(op.operands)
    if name in _SUMMING or "lapack_" in mlir.target(op):
        perturbed = [min(range(len(operands)), key=lambda i: _size(operands[i]) or math.inf)]
    elif name in _COMBINING and any(x.name in ("stablehlo.add", "stablehlo.multiply") for x in mlir.within(op)):
        perturbed = [_COMBINING[name] % len(operands)]
    elif name in _ROUNDING or _is_rounding_function(op):
        perturbed = [1] if name == "divide" else []  # or XLA would multiply by a constant's reciprocal
    else:
        return []
    results = [(op, x, None) for x in op.results if name in _ROUNDING or not perturbed or name in _SUMMING]
    return [*((op, operands[i], i) for i in perturbed), *results]


def _is_rounding_function(op: Any) -> bool:
    name = op.attributes["name"].value if op.name == "stablehlo.composite" else mlir.target(op)
    is_modulus = name == "stablehlo.abs" and op.result.type != op.operands[0].type
    return is_modulus or (name.startswith(("chlo.", "mhlo.")) and "top" not in name)


def record_overflow(main: Any) -> None:
    """Replaces the function's results with one word of the flags `OVERFLOW`, `LARGE_ANGLE` and `FLOAT16_OVERFLOW`."""

    def flagged(flag: int, is_set: Any) -> instrumentation.Words:
        return {"overflow": stablehlo.multiply(is_set, mlir.integer(flag))}

    def observe(op: Any) -> instrumentation.Words:
        if op.name in ("stablehlo.sine", "stablehlo.cosine", "stablehlo.tan") and _size(op.result):
            angle = mlir.converted(stablehlo.abs(op.operands[0]), ir.F32Type.get())
            return flagged(LARGE_ANGLE, instrumentation.joined(_exceeds(angle, 1e6)))
        name = op.name.removeprefix("stablehlo.")
        if name not in {*_OVERFLOWING, "convert"} or not all(map(_size, op.results)):
            return {}
        flag = FLOAT16_OVERFLOW if str(op.results[0].type.element_type) == "f16" else OVERFLOW
        floats = [x for x in op.operands if _size(x)]
        if name in _ROUNDING:
            return flagged(flag, instrumentation.joined(_only(_not_finite(op.result), *map(_not_finite, floats))))
        return flagged(flag, _only(*(instrumentation.joined(_not_finite(x)) for x in (op.results[0], *floats))))

    block = mlir.body(main)
    words = instrumentation.gathered(block, observe)
    with ir.InsertionPoint(mlir.terminator(block)):
        word = words["overflow"] if words else mlir.integer(0)
    mlir.return_instead(block, [word])


def _only(first: Any, *others: Any) -> Any:
    for other in others:
        first = stablehlo.and_(first, stablehlo.not_(other))
    return first


def _exceeds(x: Any, limit: float) -> Any:
    bound = stablehlo.constant(ir.DenseElementsAttr.get_splat(x.type, ir.FloatAttr.get_f32(limit)))
    return stablehlo.and_(mlir.compare(x, "GT", bound), stablehlo.is_finite(x))


def _not_finite(x: Any) -> Any:
    return stablehlo.not_(stablehlo.is_finite(stablehlo.abs(x)))
