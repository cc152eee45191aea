"""The compiler's limits for one request."""

from pydantic import BaseModel, Field


class Limits(BaseModel, frozen=True):
    ops: int = Field(1_000_000, gt=0, description="Ops in an artifact, once its functions are inlined.")
    nesting: int = Field(64, gt=0, description="Depth of nested regions and calls.")
    tensor_bytes: int = Field(8 << 30, gt=0, description="The largest array that an artifact's shapes may demand.")
    samples_bytes: int = Field(4 << 30, gt=0, description="All samples of a request, unpacked.")
    run_seconds: float = Field(120, gt=0, description="One run of the model, or of JAX, in the parity check.")
