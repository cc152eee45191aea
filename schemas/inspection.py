"""What an artifact or a .tflite holds."""

from typing import Literal

from pydantic import BaseModel, Field

from jax2tflite.schemas.problem import Obstacle
from jax2tflite.schemas.release import ModelDescription

Role = Literal["data", "weight", "state", "mask", "position", "logits"]


class Tensor(BaseModel):
    name: str = Field(description="As in the model's signature, in samples and in reports.")
    shape: list[int | str] = Field(description="A symbolic dimension is its expression, such as `2*b`.")
    dtype: str = Field(description="The type in the model.")
    jax_dtype: str = Field(description="The type in the artifact.")
    role: Role | None = Field(None, description="Inferred, or set by `roles`. Null in the reports of older releases.")
    partners: list[str] = Field(
        [],
        description="Of state: the outputs that feed this input, or the inputs that this output feeds. "
        "One in another signature is `SIGNATURE/NAME`.",
    )

    @property
    def spelled_role(self) -> str:
        """Empty for data, the usual role."""
        return f"state ({', '.join(self.partners)})" if self.partners else (self.role or "").removeprefix("data")

    @property
    def spelled(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Inspection(BaseModel):
    function: str
    jax_version: str | None = Field(description="Recorded by JAX 0.11 and later.")
    platforms: list[str]
    devices: int
    has_gradient: bool = Field(description="Whether the artifact was serialized with `vjp_order`.")
    dimensions: list[str] = Field(description="Symbolic dimensions that are not pinned.")
    inputs: list[Tensor]
    outputs: list[Tensor]
    ops: dict[str, int] = Field(description="StableHLO ops, counted.")
    obstacles: list[Obstacle] = Field(description="All that would not convert. Empty when the artifact converts.")
    model: ModelDescription | None = Field(
        None,
        description="If the file is a .tflite. The other fields then describe its first signature and its builtin ops, "
        "and `obstacles` has the ops that `target` does not run.",
    )
