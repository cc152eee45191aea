"""TFLite Micro.

Its ops and types are those of micro_mutable_op_resolver.h and the reference kernels.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Rules
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.passes import OPTIMIZED, SELECTED, Pass
from jax2tflite.emitter.passes.legalize import ranks
from jax2tflite.emitter.passes.legalize.decompositions import depth_to_space
from jax2tflite.emitter.passes.tune.delegation import broadcast_by_ones
from jax2tflite.emitter.runtimes import RunFailed, Runtime, RuntimeMissing
from jax2tflite.emitter.targets import Target, require_fixed_sizes
from jax2tflite.emitter.targets.micro import npu_forms
from jax2tflite.emitter.targets.micro.rewrites import COMPOUND, MOST_PARTS, ON_INTEGERS, SIMPLE, reduction_of_many_parts
from jax2tflite.emitter.targets.micro.runtime import MicroInterpreter
from jax2tflite.emitter.tflite import (
    Misfits,
    ModelFile,
    Operator,
    is_quantized,
    is_resizable,
    operators,
    shape_of,
    type_of,
)
from jax2tflite.emitter.tflite.patches.operand_order import deepest_operand_last
from jax2tflite.emitter.tflite.patches.unsigned_bytes import dequantize_bytes
from jax2tflite.emitter.tflite.variables import assigned_values
from jax2tflite.schemas import InvalidOption, Microcontroller, Report

_FLOAT = frozenset({"float32"})
_INT8 = _FLOAT | {"int8"}
_INT16 = _INT8 | {"int16"}
_INT32 = _INT16 | {"int32"}
_EVERY = _INT32 | {"bool", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float64", "complex64"}

TYPES: dict[str, frozenset[str]] = {
    **dict.fromkeys(("CEIL", "COS", "EXP", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "LOG", "NEG", "ROUND", "SIN"), _FLOAT),
    **dict.fromkeys(("SQRT", "SQUARE"), _FLOAT),
    **dict.fromkeys(("ADD_N", "ARG_MAX", "ARG_MIN", "CUMSUM", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "ELU"), _INT8),
    **dict.fromkeys(("GATHER", "GATHER_ND", "HARD_SWISH", "LOG_SOFTMAX", "MIRROR_PAD", "PRELU"), _INT8),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR", "L2_NORMALIZATION"), _INT8),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"), _INT16),
    **dict.fromkeys(("ABS", "RSQRT", "RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH", "SOFTMAX"), _INT16),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "SUM", "RESIZE_NEAREST_NEIGHBOR"), _INT16),
    **dict.fromkeys(("SELECT_V2", "TRANSPOSE", "QUANTIZE"), _INT16),
    "DEQUANTIZE": _INT16 | {"uint8"},
    **dict.fromkeys(("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "PAD", "PADV2", "DYNAMIC_UPDATE_SLICE"), _INT32),
    **dict.fromkeys(("PACK", "UNPACK", "SPLIT", "SPLIT_V", "FILL"), _INT8 | {"int32"}),
    "DIV": _INT8 | {"int32"},
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), _INT32 | {"int64"}),
    **dict.fromkeys(("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), _INT8 | {"int32", "int64"}),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL"), _INT8 | {"int32", "int64", "bool"}),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "REDUCE_ALL"), frozenset({"bool"})),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _INT32 | {"bool"}),
    **dict.fromkeys(("CONCATENATION", "REVERSE_V2"), _INT32 | {"bool", "int64"}),
    "CAST": _INT32 | {"bool", "uint32"},
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BROADCAST_TO", "SHAPE", "WHILE", "IF"), _EVERY),
    **dict.fromkeys(("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"), frozenset({"resource"})),
}
"""The target's builtins, and the data types that each one takes."""

MOST_AXES = 4
"""Some kernels take five axes, but no kernel that broadcasts does."""

_ANY_RANK = ("RESHAPE", "WHILE", "IF", "CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_IRREGULAR_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2", "CUSTOM": "EthosU"}


def _misfits(model: ModelFile) -> Misfits:
    return ((op, reason) for op in operators(model) if (reason := next(_reasons(op), None)))


def _reasons(op: Operator) -> Iterator[str]:
    if op.name not in TYPES:
        yield "TFLite Micro has no such op."
        return
    tensors, data = (*op.inputs, *op.outputs), op.inputs[op.kernel.data :][:1]
    if any(map(is_resizable, tensors)):
        yield "TFLite Micro cannot resize a tensor. Pin symbolic dimensions with `dims`."
    for x in data:
        if type_of(x) not in TYPES[op.name]:
            yield f"TFLite Micro does not compute this on {type_of(x)}."
        if type_of(x) == "float32" and any(each.buffer and is_quantized(each) for each in op.inputs):
            yield "TFLite Micro has no kernels for float data with integer weights."
    if op.name == "CAST" and type_of(op.outputs[0]) not in TYPES["CAST"] - {"bool"}:
        yield f"TFLite Micro does not cast to {type_of(op.outputs[0])}."
    if op.name not in _ANY_RANK and (rank := max(len(shape_of(x)) for x in tensors)) > MOST_AXES:
        yield f"TFLite Micro takes up to {MOST_AXES} axes, and this has {rank}."
    if op.name == "CONCATENATION" and len(op.inputs) > MOST_PARTS:
        yield f"TFLite Micro joins up to {MOST_PARTS} tensors, and this has {len(op.inputs)}."


def _check_request(entries: Sequence[Entry]) -> None:
    if len(entries) > 1:
        raise InvalidOption("TFLite Micro runs only one signature. Convert each artifact by itself.")
    require_fixed_sizes("TFLite Micro", entries)


def needs_of(model: ModelFile, op_names: Set[str]) -> Microcontroller:
    """What a program must set up for the model, or for what a compiler made of it, which has these ops."""
    methods = sorted("Add" + _IRREGULAR_METHODS.get(name, name.title().replace("_", "")) for name in op_names)
    return Microcontroller(registrations=methods, resource_variables=len(assigned_values(model)))


def _describe(model: ModelFile, path: Path, parity: Session, report: Report) -> None:
    """Reports the arena's size, and the methods of `MicroMutableOpResolver` that a program must call."""
    interpreter = MicroInterpreter(model, path, parity.limits.run_seconds)
    report.micro = needs_of(model, {op.name for op in operators(model)})
    with closing(interpreter.worker), suppress(RunFailed, RuntimeMissing):  # the check reports the cause
        report.micro.arena_bytes = interpreter.measure_arena()


def _runtimes(model: ModelFile, path: Path, parity: Session, report: Report) -> list[Runtime]:
    arena_bytes = report.micro.arena_bytes if report.micro else None
    interpreter = MicroInterpreter(model, path, parity.limits.run_seconds, arena_bytes)
    parity.callback(interpreter.worker.close)
    return [interpreter]


TARGET = Target(
    "TFLite Micro",
    tuning=[
        Pass(
            "rewrite ops that an npu lacks", SELECTED, Rules(npu_forms, depth_to_space), when=lambda x: x.is_calibrated
        )
    ],
    fitting=[
        Pass("reduce in groups", OPTIMIZED, Rules(reduction_of_many_parts), lambda x: x.is_calibrated),
        Pass("broadcast by multiplying", OPTIMIZED, Rules(broadcast_by_ones, once=True), lambda x: x.is_calibrated),
        Pass("decompose sorts and scatters", OPTIMIZED, COMPOUND),
        Pass("limit ranks", OPTIMIZED, partial(ranks.limit_all_ranks, most=MOST_AXES)),
        Pass("decompose integer ops", OPTIMIZED, ON_INTEGERS),
        Pass("decompose ops that micro lacks", OPTIMIZED, SIMPLE),
    ],
    kernels=TYPES,
    misfits=_misfits,
    remedy="Write that line another way, or move it out of the model.",
    patches=[dequantize_bytes, deepest_operand_last],
    check_request=_check_request,
    mixes_types=False,
    has_old_runtime=False,
    resets_to_zero=True,
    describe=_describe,
    runtimes=_runtimes,
    obstacles_field="micro_obstacles",
)
