"""The options as keyword arguments, for editors and type checkers, which cannot read them from `Options`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypedDict

from jax2tflite.schemas.declarations import FormatName, TargetName
from jax2tflite.schemas.options import Accelerator, Precision, TaskName


class OptionKeywords(TypedDict, total=False):
    """Each field of `Options`, which a test holds this to. docs/options.md describes them.

    None means the default. Where an option's text is a list or a mapping, Python's own is accepted too.
    """

    backend: Literal["tf", "direct"] | None
    parity: Literal["enforce", "report", "off"] | None
    numerics: Literal["fast", "strict"] | None
    dims: str | Mapping[str, int] | None
    roles: str | Mapping[str, str] | None
    state: Literal["external", "internal"] | None
    float64: Literal["refuse", "narrow"] | None
    target: TargetName | None
    cpu_fallback: bool | None
    npu: Accelerator | None
    npu_memory: Literal["Shared_Sram", "Sram_Only", "Dedicated_Sram"] | None
    npu_compile: bool | None
    quantize: Literal["none", "float16", "int8_weights", "int4_weights", "int8", "int16x8", "auto"] | None
    optimize_for: Literal["size", "latency"] | None
    quantize_io: Literal["float", "integer"] | None
    quantize_cache: Literal["int8", "float"] | None
    quantize_skip: str | list[str] | tuple[str, ...] | None
    quantize_recipe: str | Mapping[str, Precision] | Path | None
    min_snr: float | None
    min_top1: float | None
    max_kl: float | None
    max_accuracy_drop: float | None
    format: FormatName | None
    c_name: str | None
    gradient: bool | None
    metadata: str | Mapping[str, str] | None
    task: TaskName | None
    image_mean: float | None
    image_std: float | None
    sample_rate: int | None
    rtol: float | None
    atol: float | None
    max_size: int | str | None
    max_memory: int | str | None
    oldest_runtime: str | None
    max_slowdown: float | None
    max_drift: float | None
    allow_signature_change: bool | None
