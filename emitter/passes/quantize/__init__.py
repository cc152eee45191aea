"""The quantizer's graph rewrites. They run just before the guards, on the graph that `hazards` analyses."""

import dataclasses
from functools import partial

from jax2tflite.emitter.ir import Program, Rules
from jax2tflite.emitter.passes import SELECTED, Pass, is_fast
from jax2tflite.emitter.passes.fuse.masks import mask_by_arithmetic
from jax2tflite.emitter.passes.loops.cleanup import hoist_input_projection
from jax2tflite.emitter.passes.quantize import integer_forms, norms, thin_convolutions
from jax2tflite.emitter.passes.quantize.smoothing import smooth
from jax2tflite.emitter.passes.quantize.statistics import Calibrate
from jax2tflite.emitter.passes.quantize.unrolling import batch_steps, unroll_loops
from jax2tflite.emitter.passes.quantize.whole_integer import is_for_xnnpack


def passes(
    calibrate: Calibrate, observe: norms.Observe, computes: integer_forms.Computes, avoids_float: bool
) -> list[Pass]:
    without_floats = [
        Pass("unroll loops", SELECTED, unroll_loops),
        Pass("batch the steps of a sequence", SELECTED, batch_steps),
        Pass("drop nan fills", SELECTED, Rules(integer_forms.without_nan_fill), lambda x: x.quantize_io == "integer"),
        Pass("decompose ops with no integer kernel", SELECTED, partial(integer_forms.decompose, computes)),
        Pass("fit norms and gelu to their ranges", SELECTED, partial(norms.fit_to_ranges, observe), jointly=True),
    ]
    with_floats = [Pass("mask by arithmetic", SELECTED, mask_by_arithmetic, lambda x: x.is_calibrated and is_fast(x))]
    return [
        *(without_floats if avoids_float else with_floats),
        Pass("hoist input projections", SELECTED, Rules(hoist_input_projection), when=lambda x: x.is_calibrated),
        Pass("prefer ops with integer kernels", SELECTED, integer_forms.NO_SLOWER, when=lambda x: x.is_calibrated),
        Pass("widen thin convolutions", SELECTED, Rules(thin_convolutions, once=True), when=is_for_xnnpack),
        Pass("smooth channels", SELECTED, partial(smooth, calibrate), when=lambda x: x.uses_samples, jointly=True),
        Pass("track values", SELECTED, track_values),
    ]


def track_values(program: Program) -> Program:
    """Lets the quantizer find the operators that are emitted for each value of the program as it is now."""
    return dataclasses.replace(program, tracked={x: x for x in program.values})
