"""The parts of the report that are about quantization, a microcontroller, an NPU and a GPU."""

from __future__ import annotations

import json

from pydantic import BaseModel, Field

from jax2tflite.schemas.options import Precision
from jax2tflite.schemas.problem import Obstacle, Source


class FloatWeights(Obstacle, frozen=True):
    """A layer's weights or a large constant that is still in float, and the builtin that reads it."""

    shape: list[int]


class LayerLoss(BaseModel):
    op: str
    source: Source
    snr: float = Field(description="In dB, of this layer alone: both forms of it get the float model's inputs.")
    layer: str | None = Field(None, description="A name for `quantize_skip` or a recipe that fits this layer alone.")


class Candidate(BaseModel):
    """A model that `quantize=auto` tried. Each figure is that of its worst output, on the samples held out."""

    size: int = Field(description="In bytes.")
    snr: float | None = Field(description="In dB, on the worst sample.")
    kl: float | None = None
    top1: float | None = None
    meets: bool = Field(description="Whether it keeps within the budget, with a margin.")
    chosen: bool = False


class ChannelLoss(BaseModel):
    """The channels of an output that come nearest to their limit, or fall furthest below it, over all samples."""

    axis: int
    channels: str = Field(description="Their indices, such as `2, 4 to 7`.")
    snr: float = Field(description="In dB, against their own size.")
    min_snr: float
    below_scale: bool = Field(False, description="Whether the scale of an integer output is too coarse for them.")


class Accuracy(BaseModel):
    """The share of the samples' labels that each model gets right."""

    model: float
    jax: float
    labels: int = Field(description="How many there are.")
    max_drop: float | None = None

    @property
    def drop(self) -> float:
        return round(self.jax - self.model, 9)

    @property
    def is_over_budget(self) -> bool:
        return self.max_drop is not None and self.drop > self.max_drop

    def __str__(self) -> str:
        return f"an accuracy of {self.model:.1%} on {self.labels} labels, where JAX has {self.jax:.1%}"


class Remedy(BaseModel):
    """A conversion with other options, which was tried because the model failed."""

    options: dict[str, str] = Field(description="The options that were changed.")
    passed: bool
    snr: float | None = Field(None, description="In dB, of the worst output or channels on the worst sample.")


class Quantization(BaseModel):
    mode: str
    weight_bytes: dict[str, int] = Field(description="The size of the model's constants, by type.")
    float_weight_bytes: int = Field(description="Their size before quantization.")
    float_weights: list[FloatWeights] = []
    float_ops: list[Obstacle] = Field([], description="For `int8` and `int16x8`: the ops that still compute in float.")
    losses: list[LayerLoss] = Field([], description="The layers that lose most, the worst first.")
    held_out: dict[str, list[str]] = Field({}, description="By signature, the samples that calibration did not use.")
    recipe: dict[str, Precision] = Field({}, description="Each layer's weights, as `quantize_recipe` takes them.")
    tried: list[Candidate] = Field([], description="With `auto`, by size.")
    remedies: list[Remedy] = Field([], description="If the model failed, what was tried instead, in order.")

    @property
    def recipe_json(self) -> str:
        return json.dumps(self.recipe, indent=1) + "\n"


class Microcontroller(BaseModel):
    registrations: list[str] = Field(description="The methods of `MicroMutableOpResolver` to call.")
    arena_bytes: int | None = Field(
        None, description="An arena that sufficed for the reference kernels on this machine. Null if none could run."
    )
    resource_variables: int = Field(0, description="How many `MicroResourceVariables` must have room for.")


class Npu(BaseModel):
    """What Arm's Vela compiler made of the model. The figures are its estimates."""

    accelerator: str
    vela_version: str
    vela_flags: str
    cpu_ops: list[Obstacle] = Field(description="The ops that it left to the CPU.")
    cycles: int = Field(description="For one call, without the ops on the CPU.")
    sram_bytes: int
    compiled_bytes: int = Field(description="The size of the compiled model.")
    is_compiled: bool = Field(description="Whether the returned file is the compiled model, as with `npu_compile`.")

    def __str__(self) -> str:
        left = f"{len(self.cpu_ops)} left to the CPU" if self.cpu_ops else "none left to the CPU"
        return f"{self.cycles:,} cycles and {self.sram_bytes:,} bytes of SRAM; of its ops, {left}"


class Gpu(BaseModel):
    ops: int = Field(description="The number of ops in the model.")
    adapter: str | None = Field(None, description="The device on which the accelerator ran it. Null if none did.")
    delegated_ops: int | None = Field(None, description="The number of ops that the accelerator took.")
    float16_snr: float | None = Field(None, description="In dB, of the worst output when it computes in float16.")
    float16_overflows: list[Obstacle] = Field([], description="If that is poor, the ops that leave float16's range.")
