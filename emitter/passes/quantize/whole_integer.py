"""Decides whether a calibrated model should avoid float ops altogether."""

from collections.abc import Sequence

from jax2tflite.emitter.ir import Program, Value, dims, ops
from jax2tflite.schemas import Options
from jax2tflite.schemas.declarations import TARGETS

_LARGE = 1 << 25
"""Multiply-adds for one call: about half a millisecond on a phone's CPU."""


def is_worth_it(programs: Sequence[Program], options: Options) -> bool:
    """It is, except for a large int8 model with float inputs and outputs, on a target with a fast float unit.

    XNNPACK has no int16 kernels, and its float norms and softmax are faster than the builtin integer ones. A GPU
    computes in float anyway.
    """
    if options.is_for_a_gpu:
        return False
    return not is_for_xnnpack(options) or all(sum(map(_multiply_adds, x.values)) < _LARGE for x in programs)


def is_for_xnnpack(options: Options) -> bool:
    """Whether it is an int8 model for a CPU. Integer inputs and outputs suggest an accelerator."""
    is_for_a_cpu = TARGETS[options.target].has_fast_floats and not options.is_for_a_gpu
    return is_for_a_cpu and options.quantize == "int8" and options.quantize_io != "integer"


def _multiply_adds(node: Value) -> int:
    if not isinstance(node, ops.Layer | ops.MatrixProduct):
        return 0
    return dims.estimate(node.size * (node.fan_in if isinstance(node, ops.Layer) else node.x.shape[-1]))
