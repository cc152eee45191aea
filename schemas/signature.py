"""What a model takes and gives."""

from __future__ import annotations

import math

from pydantic import BaseModel, Field

from jax2tflite.schemas.inspection import Tensor

RENAMED_INPUTS = {"self": "self_"}
"""LiteRT's and TensorFlow's signature runners take inputs as keywords, beside a `self` of their own."""


class ModelTensor(Tensor):
    example_shape: list[int] = Field(description="`shape`, with small sizes for the symbolic dimensions.")
    scale: float | None = Field(None, description="Of a quantized tensor: real = scale * (stored - zero_point).")
    zero_point: int | None = None

    @property
    def is_symbolic(self) -> bool:
        return self.shape != self.example_shape

    @property
    def example_size(self) -> int:
        return math.prod(self.example_shape)


class Signature(BaseModel):
    name: str
    inputs: list[ModelTensor]
    outputs: list[ModelTensor]
    code: dict[str, str] = Field(
        {},
        description="By language (`python`, `kotlin`, `swift`, `javascript`), code that calls it. "
        "Where a language's runtime cannot, a comment that says why.",
    )

    @property
    def tensors(self) -> list[ModelTensor]:
        return [*self.inputs, *self.outputs]
