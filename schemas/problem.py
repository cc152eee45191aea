"""Refusals: exceptions inside the program, RFC 9457 problem documents outside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field

from jax2tflite.schemas.redaction import redact


class Source(BaseModel, frozen=True):
    """Where the user's JAX program made an op."""

    file: str | None = None
    line: int | None = None
    name: str = Field("", description="JAX's name stack, such as `jit(apply)/Encoder/Dense_0/dot_general`.")

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unrecorded line"
        return f"{place} ({self.name})" if self.name else place


class Obstacle(BaseModel, frozen=True):
    """One op that does not convert."""

    op: str
    reason: str = Field(description="The cause, and a way around it.")
    source: Source = Source()

    def __str__(self) -> str:
        return f"{self.op} at {self.source}: {self.reason}"


class Problem(BaseModel):
    title: str
    status: int
    code: str = Field(description="Stable; match on this.")
    detail: str = Field(description="The cause and the remedy.")
    files: list[str] = Field([], description="The names of the request's files that are at fault, if known.")
    obstacles: list[Obstacle] = Field([], description="For `unsupported`: every op that does not convert.")
    links: dict[str, str] = Field({}, description="For `parity_failed` and `gate_failed`: the job's results.")


class Refusal(Exception):
    """A request that cannot be met. The message names the cause and the remedy."""

    status: ClassVar[int]
    code: ClassVar[str]
    file: Path | None = None
    """The input file that is at fault."""
    alias: str = ""
    """What the message calls that file, at its start."""

    def problem(self) -> Problem:
        title = self.code.replace("_", " ").capitalize()
        return Problem(title=title, status=self.status, code=self.code, detail=redact(str(self)))


@contextlib.contextmanager
def concerning(file: Path, alias: str = "") -> Iterator[None]:
    """Blames this file for any refusal."""
    try:
        yield
    except Refusal as refusal:
        refusal.file, refusal.alias = file, alias
        raise


class InvalidArtifact(Refusal):
    status, code = 400, "invalid_artifact"


class InvalidOption(Refusal):
    status, code = 400, "invalid_option"


class InvalidSamples(Refusal):
    status, code = 400, "invalid_samples"


class InvalidWeights(Refusal):
    status, code = 400, "invalid_weights"


class InvalidTokenizer(Refusal):
    status, code = 400, "invalid_tokenizer"


class InvalidClassNames(Refusal):
    status, code = 400, "invalid_class_names"


class InvalidModel(Refusal):
    status, code = 400, "invalid_model"


class InvalidEvent(Refusal):
    status, code = 400, "invalid_event"


class Unauthorized(Refusal):
    status, code = 401, "unauthorized"


class Forbidden(Refusal):
    status, code = 403, "forbidden"


class NotFound(Refusal):
    status, code = 404, "not_found"


class NotReady(Refusal):
    status, code = 409, "not_ready"


class NoResult(Refusal):
    status, code = 409, "no_result"


class Cancelled(Refusal):
    status, code = 409, "cancelled"


class TooLarge(Refusal):
    status, code = 413, "too_large"


class Busy(Refusal):
    status, code = 429, "busy"


class Internal(Refusal):
    status, code = 500, "internal"


class Unavailable(Refusal):
    status, code = 503, "unavailable"


class ParityFailed(Refusal):
    status, code = 422, "parity_failed"


class GateFailed(Refusal):
    status, code = 422, "gate_failed"


class LimitExceeded(Refusal):
    status, code = 422, "limit_exceeded"


class Unsupported(Refusal):
    status, code = 422, "unsupported"

    def __init__(self, obstacles: Sequence[Obstacle]) -> None:
        self.obstacles = list(dict.fromkeys(obstacles))
        super().__init__(self.obstacles)

    def __str__(self) -> str:
        return "\n".join(["These ops do not convert:", *(f"- {obstacle}" for obstacle in self.obstacles)])

    def problem(self) -> Problem:
        return super().problem().model_copy(update={"obstacles": self.obstacles})


def listed(items: Sequence[str], separator: str = ", ", most: int = 20) -> str:
    """Join the first items for a message, and count the rest. A checkpoint may have thousands of names."""
    return separator.join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")
