"""The quantizer's graph rewrites. They run just before the guards, on the graph that `hazards` analyses."""

import dataclasses
from functools import partial

from jax2tflite.emitter.ir import Program
from jax2tflite.emitter.passes import SELECTED, Pass
from jax2tflite.emitter.passes.quantize.smoothing import smooth
from jax2tflite.emitter.passes.quantize.statistics import Calibrate


def passes(calibrate: Calibrate) -> list[Pass]:
    return [
        Pass("smooth channels", SELECTED, partial(smooth, calibrate), when=lambda x: x.uses_samples, jointly=True),
        Pass("track values", SELECTED, track_values),
    ]


def track_values(program: Program) -> Program:
    """Lets the quantizer find the operators that are emitted for each value of the program as it is now."""
    return dataclasses.replace(program, tracked={x: x for x in program.values})
