"""LiteRT.js, on WebGPU and on WebAssembly. WebGPU uses the GPU accelerator, and the rest runs on WebAssembly."""

import dataclasses
from collections.abc import Sequence

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.targets import gpu, require_fixed_sizes
from jax2tflite.schemas import InvalidOption, listed

_TYPES = ("float32", "int32", "uint8")


def _check_request(entries: Sequence[Entry]) -> None:
    require_fixed_sizes("LiteRT.js", entries)
    ports = (port for entry in entries for port in (*entry.inputs, *entry.outputs))
    if others := [f"{x.name} is {x.dtype}{list(x.shape)}" for x in ports if x.dtype.name not in _TYPES or 0 in x.shape]:
        raise InvalidOption(
            f"LiteRT.js passes only tensors of {', '.join(_TYPES)} that are not empty, and {listed(others)}. "
            "Have the function take and give those types, with `astype` inside it."
        )


TARGET = dataclasses.replace(
    gpu.TARGET,
    title="LiteRT.js",
    check_request=_check_request,
    always_falls_back=True,
    scales_each_row=False,
    patches=(),
    obstacles_field="",
)
