"""The GPU delegate and TFLite Micro: what each runs, and rewrites that bring a program within that."""

from __future__ import annotations

from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.targets import gpu, micro
from jax2tflite.schemas.problem import Obstacle

DEVICES = {"gpu": gpu.misfits, "micro": micro.misfits}


def obstacles(model: ModelFile, target: str) -> list[Obstacle]:
    """All that would keep a model off `gpu` or `micro`, by source line. It may have been made for any target."""
    found = (Obstacle(op=op.name, reason=reason, source=op.source) for op, reason in DEVICES[target](model))
    return list(dict.fromkeys(found))
