"""What `jax2tflite build` found for each variant, and what it remembers until its next run."""

from pydantic import BaseModel

from jax2tflite.schemas.problem import Problem
from jax2tflite.schemas.release import BudgetCheck, ModelComparison, ModelFacts


class VariantResult(BaseModel):
    name: str
    file: str
    """The model's path."""
    problem: Problem | None = None
    is_unchanged: bool = False
    """Whether this run skipped it. The figures are then those of the run that made it."""
    seconds: float = 0
    verdict: str | None = None
    summary: str | None = None
    size: int | None = None
    model: ModelFacts | None = None
    latency_ms: float | None = None
    gate: list[BudgetCheck] = []
    baseline: ModelComparison | None = None
    notes: list[str] = []

    @property
    def status(self) -> str:
        return "failed" if self.problem else "unchanged" if self.is_unchanged else "built"


class BuiltVariant(BaseModel):
    key: str
    """A digest of all that decides the result."""
    outputs: dict[str, str]
    """The SHA-256 of each file that was written, by the name of its result."""
    result: VariantResult


class KnownFile(BaseModel):
    stamp: tuple[int, ...]
    """Its size, its inode, and its times of modification and of change."""
    sha256: str


class BuildState(BaseModel):
    """A cache: if it is lost or cannot be read, every variant is built again."""

    variants: dict[str, BuiltVariant] = {}
    files: dict[str, KnownFile] = {}
