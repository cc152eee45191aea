"""The rules that build each StableHLO op from the graph's ops, a file for each family. Importing it registers them."""

from jax2tflite.emitter.lowering import (
    bits,
    control,
    convolution,
    dot,
    elementwise,
    fft,
    gather,
    linalg,
    random,
    reduction,
    scatter,
    shaping,
    shards,
    sort,
    special,
    transcendental,
    window,
)
from jax2tflite.emitter.lowering.refusals import why_not

__all__ = [
    "bits",
    "control",
    "convolution",
    "dot",
    "elementwise",
    "fft",
    "gather",
    "linalg",
    "random",
    "reduction",
    "scatter",
    "shaping",
    "shards",
    "sort",
    "special",
    "transcendental",
    "why_not",
    "window",
]
