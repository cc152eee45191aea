"""What a model takes and gives."""

from __future__ import annotations

import math

from pydantic import BaseModel, Field

from jax2tflite.schemas.inspection import Tensor

RENAMED_INPUTS = {"self": "self_"}
"""LiteRT's and TensorFlow's signature runners take inputs as keywords, beside a `self` of their own."""
RESET = "reset"
"""The signature that returns a model's variables to their initial values."""
INITIAL_STATE = "initial_state"
"""The key of a checkpoint under which those values are."""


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


class StateVariable(BaseModel):
    name: str = Field(description="That of the input which it replaces.")
    shape: list[int]
    dtype: str = Field(description="The type in the model.")
    starts_at_zero: bool

    @property
    def spelled(self) -> str:
        return f"{self.name} {self.dtype}{self.shape}{'' if self.starts_at_zero else ' (with an initial value)'}"


class Signature(BaseModel):
    name: str
    inputs: list[ModelTensor]
    outputs: list[ModelTensor]
    kept_results: list[int] = Field(
        [], description="The positions of the function's flattened results that go to variables, and are no outputs."
    )
    code: dict[str, str] = Field(
        {},
        description="By language (`python`, `kotlin`, `swift`, `javascript`), code that calls it. "
        "Where a language's runtime cannot, a comment that says why.",
    )

    @property
    def tensors(self) -> list[ModelTensor]:
        return [*self.inputs, *self.outputs]
