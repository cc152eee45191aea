"""The parts of the report that are about quantization, a microcontroller and a GPU."""

from __future__ import annotations

from pydantic import BaseModel, Field

from jax2tflite.schemas.problem import Obstacle, Source


class FloatWeights(Obstacle, frozen=True):
    """A large constant that is still float32, and the builtin that reads it."""

    shape: list[int]


class LayerLoss(BaseModel):
    op: str
    source: Source
    snr: float = Field(description="In dB, of this layer alone: both forms of it get the float model's inputs.")


class Quantization(BaseModel):
    mode: str
    weight_bytes: dict[str, int] = Field(description="The size of the model's constants, by type.")
    float_weight_bytes: int = Field(description="Their size before quantization.")
    float_weights: list[FloatWeights] = []
    float_ops: list[Obstacle] = Field([], description="For `int8` and `int16x8`: the ops that still compute in float.")
    losses: list[LayerLoss] = Field([], description="The layers that lose most, the worst first.")


class Microcontroller(BaseModel):
    registrations: list[str] = Field(description="The methods of `MicroMutableOpResolver` to call.")
    arena_bytes: int | None = Field(
        None, description="An arena that sufficed for the reference kernels on this machine. Null if none could run."
    )


class Gpu(BaseModel):
    ops: int = Field(description="How many the model has.")
    adapter: str | None = Field(None, description="The device on which the accelerator ran it. Null if none did.")
    delegated_ops: int | None = Field(None, description="How many the accelerator took.")
    float16_snr: float | None = Field(None, description="In dB, of the worst output when it computes in float16.")
    float16_overflows: list[Obstacle] = Field([], description="If that is poor, the ops that leave float16's range.")
