"""Jobs, as the HTTP API shows them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from jax2tflite.schemas.problem import Problem
from jax2tflite.schemas.task import Kind, Protections

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")


class StoredFile(BaseModel):
    size: int
    sha256: str


class Job(BaseModel):
    id: str
    kind: Kind
    status: Status
    stage: str | None = Field(description="What a running job is doing. For display: the names may change.")
    artifacts: list[str] = Field(description="The file names of the artifacts, or of two compared models, if given.")
    options: dict[str, Any]
    cached: bool = Field(description="Whether the job shares the run of an earlier, identical request.")
    created_at: datetime
    finished_at: datetime | None
    expires_at: datetime | None = Field(description="When the job and its files will be deleted.")
    verdict: str | None = Field(description="The report's verdict.")
    summary: str | None = Field(description="The report's summary.")
    problem: Problem | None = Field(description="Why the job failed.")
    files: dict[str, StoredFile] = Field(description="The job's results, by their names in `links`.")
    links: dict[str, str] = Field(
        description="`self`, and any of `model`, `report`, `inspection`, `comparison` and `failing_inputs`."
    )

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class JobPage(BaseModel):
    jobs: list[Job] = Field(description="Newest first.")
    next: int | None = Field(description="Pass it as `before` to get the next page.")


class Readiness(BaseModel):
    version: str
    release: str = Field("", description="Changes with the software and the default back end, which decide a result.")
    workers: int = Field(description="Live worker processes. With none, jobs are accepted and wait.")
    protections: Protections | None = Field(description="Those that are on in every live worker.")
