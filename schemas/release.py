"""What a .tflite holds, how it differs from a baseline, and whether it keeps its budgets.

These are stored, so fields are only ever added, each with a default.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pydantic import BaseModel, Field

from jax2tflite.schemas.problem import GateFailed, Problem


class ModelFacts(BaseModel):
    size: int = Field(description="In bytes.")
    ops: dict[str, int] = Field(description="Builtins and custom ops, counted over all subgraphs.")
    oldest_runtime: str = Field(
        description="The first release of TFLite or LiteRT that has its op versions and signatures."
    )


class DeclaredTensor(BaseModel):
    """An input or an output, as the file declares it."""

    name: str
    dtype: str
    shape: list[int] = Field(description="With -1 for a size that can vary.")
    scale: float | None = Field(None, description="Of a quantized tensor: real = scale * (stored - zero_point).")
    zero_point: int | None = None

    @property
    def spelled(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size < 0 else str(size) for size in self.shape)}]"


class DeclaredSignature(BaseModel):
    name: str = Field(description="Empty if the model has no signatures.")
    inputs: list[DeclaredTensor]
    outputs: list[DeclaredTensor]


class ModelDescription(ModelFacts):
    """What any .tflite says about itself."""

    sha256: str
    signatures: list[DeclaredSignature]
    metadata: dict[str, str] = Field(description="The entries that are text.")


class LatencyChange(BaseModel):
    """One signature of both models, timed in alternating rounds on one thread with XNNPACK."""

    signature: str
    old_ms: float = Field(description="The median over the rounds.")
    new_ms: float
    ratio: float = Field(description="The median of each round's new time divided by its old time.")
    low: float = Field(description="The lower quartile of those ratios.")
    high: float = Field(description="Their upper quartile.")
    rounds: int
    shapes: dict[str, list[int]] = Field(description="Of the inputs that were timed.")


class OutputChange(BaseModel):
    """One output of both models, on the same inputs. A figure is null where it is infinite."""

    signature: str
    name: str
    drift: float | None = Field(
        description="For floats: the RMS difference on the worst sample, divided by the old output's RMS over all "
        "samples. For integers and booleans: the share of all elements that differ."
    )
    max_abs_difference: float | None
    top1: float | None = Field(description="The share of rows whose largest element is in the same place.")
    worst_sample: str
    samples: int
    generated: bool = Field(description="Whether the inputs were random, since no sample was given.")

    @property
    def severity(self) -> float:
        return math.inf if self.drift is None else self.drift

    @property
    def spelled(self) -> str:
        return "unbounded" if self.drift is None else spelled_share(self.drift)


class BudgetCheck(BaseModel):
    name: str = Field(description="The option that sets the budget, or `signature`.")
    passed: bool
    message: str = Field(description="What was measured, and how far it is from the budget.")
    measured: float | str | None = Field(None, description="Null if it could not be measured, which fails the gate.")
    limit: float | str | None = None


class ModelComparison(BaseModel):
    old: ModelDescription
    new: ModelDescription
    signature_changes: list[str] = Field(description="Each change of a name, type, shape or order, as a sentence.")
    latency: list[LatencyChange] = []
    outputs: list[OutputChange] = []
    unmeasured: list[str] = Field([], description="Why a signature was not run, or an output not compared.")
    notes: list[str] = []
    gate: list[BudgetCheck] = Field([], description="From `compare` with budgets. A report has a `gate` of its own.")

    @property
    def summary(self) -> str:
        count = len(self.signature_changes)
        facts = [f"{count} change{'s' * (count > 1)} of signature" if count else "The same signature"]
        facts.append(f"size {spelled_change(self.new.size / self.old.size)}")
        if self.latency:
            facts.append(f"latency {spelled_change(max(x.ratio for x in self.latency))}")
        if worst := self.worst_output:
            facts.append(f"drift {worst.spelled}")
        return f"{', '.join(facts)}."

    @property
    def worst_output(self) -> OutputChange | None:
        return max(self.outputs, key=lambda x: x.severity, default=None)

    @property
    def changed_ops(self) -> dict[str, tuple[int, int]]:
        """The old and the new count of each op whose count differs."""
        counts = {op: (self.old.ops.get(op, 0), self.new.ops.get(op, 0)) for op in self.new.ops | self.old.ops}
        return {op: pair for op, pair in counts.items() if pair[0] != pair[1]}


def gate_problem(gate: Sequence[BudgetCheck]) -> Problem | None:
    broken = [check.message for check in gate if not check.passed]
    return GateFailed("\n".join(broken)).problem() if broken else None


def spelled_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count:.0f} bytes"


def spelled_change(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}"


def spelled_share(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 1 else f"{share:,.0%}"
