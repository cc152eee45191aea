"""What MLflow sends to the registry hook."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class MlflowEvent(BaseModel):
    entity: str
    action: str
    data: dict[str, Any]
    workspace: str | None = None


class ModelVersion(BaseModel, frozen=True):
    name: str
    version: str
    workspace: str | None = None


class Receipt(BaseModel):
    status: Literal["accepted", "ignored"] = Field(description="Only a new model version or a retry tag is acted on.")
