"""The quantizer's graph rewrites. They run just before the guards, on the graph that `hazards` analyses."""

import dataclasses
from collections.abc import Callable, Sequence

from jax2tflite.emitter.ir import Program, Rules
from jax2tflite.emitter.passes import SELECTED, Pass
from jax2tflite.emitter.passes.quantize import fake_quantization, smoothing
from jax2tflite.emitter.passes.quantize.statistics import Statistics


def passes(calibrate: Callable[[Sequence[Program]], Statistics]) -> list[Pass]:
    """`calibrate` runs the programs on the samples."""
    return [
        Pass("import fake quantization", SELECTED, Rules(fake_quantization), when=lambda x: x.quantize == "int8"),
        Pass(
            "smooth channels", SELECTED, lambda x: smoothing.smooth(x, calibrate(x)), lambda x: x.learns, jointly=True
        ),
        Pass("track values", SELECTED, track_values),
    ]


def track_values(program: Program) -> Program:
    """Lets the quantizer find the operators that are emitted for each value of the program as it is now."""
    return dataclasses.replace(program, tracked={x: x for x in program.values})
