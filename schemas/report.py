"""The report that comes with every model. Reports are stored, so fields are only ever added, each with a default."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from jax2tflite.schemas.devices import Accuracy, ChannelLoss, Gpu, Microcontroller, Npu, Quantization
from jax2tflite.schemas.language import Language
from jax2tflite.schemas.problem import Source, listed
from jax2tflite.schemas.release import BudgetCheck, ModelComparison, ModelFacts
from jax2tflite.schemas.signature import Signature, StateVariable

Verdict = Literal["pass", "fail", "unverified", "off"]
Status = Literal["pass", "fail", "error", "crash", "hang", "inconclusive"]
Origin = Literal["user", "generated", "probe"]
Cause = Literal[
    "wrong_op",
    "rounding",
    "ill_conditioned",
    "non_finite",
    "ambiguous",
    "expected_differs",
    "quantization",
    "unknown",
    "tie",
    "weights_differ",
]
Module = Annotated[
    str, Field(description="The module's path, such as `Encoder/layer_*/Dense_0`. `*` stands for repeated blocks.")
]


class Element(BaseModel):
    """The numbers are text, since JSON has no NaN, infinity, complex numbers or exact 64-bit integers."""

    index: list[int]
    got: str
    want: str


class Comparison(BaseModel):
    """One output of the model beside JAX's. An error is null where it is infinite or was not measured."""

    name: str
    passed: bool
    shape: list[int]
    dtype: str
    mismatch: str | None = Field(None, description="How the shape or the type differs from JAX's.")
    elements: int = Field(0, description="How many were compared.")
    outside: int = Field(0, description="How many of those are outside the tolerance.")
    excused: int = Field(
        0, description="How many more differ, and were left out since JAX's own rounding decides them."
    )
    max_abs_error: float | None = Field(None, description="Also the `atol` that would pass.")
    max_rel_error: float | None = Field(None, description="Over the elements that are not 0 in JAX.")
    cosine: float | None = None
    worst: Element | None = Field(None, description="The element that is furthest outside the tolerance, or nearest.")
    rtol: float = 0
    atol: float = Field(0, description="An element passes if |got - want| <= atol + rtol * |want|.")
    passing_rtol: float | None = Field(None, description="The least `rtol` that would pass, given without `atol`.")
    snr: float | None = Field(None, description="Of a quantized model: the signal-to-noise ratio, in dB.")
    top1: float | None = Field(
        None, description="Of a quantized model: the share of JAX's top choices, in all samples."
    )
    kl: float | None = Field(None, description="Of a quantized model's logits: the mean KL divergence, in nats.")
    channels: ChannelLoss | None = Field(None, description="Of a quantized model: its worst channels.")
    accuracy: Accuracy | None = Field(None, description="Of a quantized model, if the samples have labels.")
    min_snr: float | None = None
    min_top1: float | None = None
    max_kl: float | None = None

    @property
    def is_quantized(self) -> bool:
        """Whether it was judged by noise and top choices, and not by a tolerance."""
        return self.snr is not None or self.top1 is not None


class Check(BaseModel):
    """One sample, on one runtime."""

    signature: str
    sample: str
    origin: Origin
    sizes: dict[str, int] = Field({}, description="Of the symbolic dimensions.")
    runtime: str = Field(description="A key of the report's `runtimes`.")
    status: Status
    decisive: bool = Field(description="Whether it counts towards the verdict. The others are advisory.")
    detail: str = ""
    outputs: list[Comparison] = []

    @property
    def key(self) -> tuple[str, str]:
        """The same for one sample on every runtime."""
        return self.signature, self.sample

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "inconclusive")

    @property
    def is_measured(self) -> bool:
        """Whether its errors count in the report's figures. A passing probe's errors say nothing about typical use."""
        return self.decisive and (self.origin != "probe" or self.failed)


class Step(BaseModel):
    """A value on the way to the output that failed. Errors are the largest |got - want| / (|want| + typical |want|)."""

    op: str
    source: Source
    error: float = Field(description="1 for integers that differ, and for a NaN or infinity on one side only.")


class Culprit(BaseModel):
    """Why the worst of the decisive checks failed."""

    cause: Cause
    remedy: str
    output: str
    op: str | None = Field(None, description="The StableHLO op at which the model diverges from JAX, if found.")
    source: Source | None = None
    inside: str = Field("", description="The loop iterations and the branches in which the op was found.")
    exact: bool = Field(True, description="If not, the fault is in this op or in one next to it.")
    error_in: float | None = None
    error_out: float | None = None
    sensitivity: float | None = Field(None, description="How much JAX's own value there changes when it is perturbed.")
    trace: list[Step] = Field([], description="In the order of the program.")
    position: int | None = Field(None, description="The culprit's, in `trace`.")


class Condition(BaseModel):
    """A choice that depends on the inputs, and that those which were compared did not make every way."""

    signature: str
    op: str = Field(description="`select` for a `where`, and `case` for a `cond` or a `switch`.")
    source: Source
    module: Module = ""
    never: list[str] = Field(description="`true`, `false`, or branches such as `branch 2`.")


class Finding(BaseModel):
    """Ops of one kind, from one line and module, that a delegate or runtime does not take."""

    op: str
    count: int
    source: Source = Source()
    module: Module = ""
    reason: str = ""


class LineCost(BaseModel):
    """The ops of one source line and module."""

    source: Source = Field(description="With the part of the name stack that the ops share.")
    module: Module = ""
    ms: float = Field(description="Their share of the latency.")
    peak_bytes: int = Field(description="The peak memory of their results.")
    ops: dict[str, int]


class Costs(BaseModel):
    peak_bytes: int = Field(description="The peak memory of inputs and computed tensors, without weights.")
    lines: list[LineCost] = Field(description="The 15 slowest, in order, and any others of the five largest.")
    other_ms: float = Field(0, description="The share of the latency that `lines` leaves out.")


class Timing(BaseModel):
    """Repeated runs of one sample, on one thread with XNNPACK."""

    fastest_ms: float
    median_ms: float
    slowest_ms: float
    runs: int
    sample: str
    sizes: dict[str, int] = Field(description="Of the symbolic dimensions.")
    shapes: dict[str, list[int]] = Field(description="Of the inputs.")

    @property
    def conditions(self) -> str:
        """The spread, and the sizes at which it was measured."""
        sizes = [f"{name}={size}" for name, size in self.sizes.items()]
        at = listed(sizes or [f"{name}{shape}" for name, shape in self.shapes.items()], most=4)
        spread = f"fastest of {self.runs} runs, median {self.median_ms:g}, slowest {self.slowest_ms:g}"
        return f"{spread}; at {at}" if at else spread


class Deployment(BaseModel):
    latency_ms: dict[str, float] = Field({}, description="By signature, the fastest run of its `timings`.")
    timings: dict[str, Timing] = Field({}, description="By signature, on its first sample.")
    costs: dict[str, Costs] = Field({}, description="By signature, if it was converted here and takes 0.1 ms or more.")
    xnnpack_partitions: int | None = Field(None, description="Of the first signature's main graph.")
    outside_xnnpack: list[Finding] = []
    gpu_obstacles: list[Finding] = []
    micro_obstacles: list[Finding] = []


class FileRecord(BaseModel):
    part: str = Field(description="`model`, or the part of the request that it was, such as `artifact` or `samples`.")
    name: str = Field(description="Empty if it was given none.")
    size: int = Field(description="In bytes.")
    sha256: str = Field(description="For a folder: the digest of its files' sorted digests.")


class Report(BaseModel):
    version: int = Field(1, description="Of this format.")
    verdict: Verdict
    summary: str = Field(description="The cause and the remedy, for a person.")
    backend: Literal["tf", "direct"] | None = Field(description="The one that made the model. Null from `verify`.")
    functions: dict[str, str] = Field({}, description="By signature, the name of the JAX function.")
    artifacts: list[str] = Field([], description="The artifacts' file names, where they were given.")
    files: list[FileRecord] = Field([], description="The model that was made or checked, and each input file.")
    created_at: datetime | None = Field(None, description="When the conversion or the check ended.")
    signatures: list[Signature] = Field([], description="What the model takes and gives.")
    state: list[StateVariable] = Field([], description="With `state=internal`, the variables that the model keeps.")
    bound: dict[str, list[str]] = Field({}, description="By signature, the arguments that `weights` made constants.")
    options: dict[str, Any] = {}
    model: ModelFacts | None = None
    suits_old_runtime: bool = Field(False, description="Whether the model was made for tflite-runtime 2.14 too.")
    runtimes: dict[str, str] = Field({}, description="What each runtime that was tried is.")
    checks: list[Check] = []
    culprit: Culprit | None = None
    untried: list[Condition] = Field([], description="Where the model may be wrong although it passes.")
    notes: list[str] = Field([], description="What limits the check, or deserves a look whatever the verdict.")
    deployment: Deployment | None = None
    quantization: Quantization | None = None
    micro: Microcontroller | None = Field(None, description="With `target=micro`, or `npu_compile`.")
    npu: Npu | None = Field(None, description="With `target=ethos_u`, if Vela is installed.")
    gpu: Gpu | None = Field(None, description="With `target=gpu` or `web`, unless parity is off.")
    language: Language | None = Field(None, description="With `format=litertlm`.")
    gate: list[BudgetCheck] = Field([], description="Each budget. Breaking one fails the job, whatever the verdict.")
    baseline: ModelComparison | None = Field(None, description="How the model differs from the `baseline`.")
    versions: dict[str, str] = Field({}, description="Of the packages that made and checked the model.")
    seconds: dict[str, float] = Field({}, description="By stage, in order. The stages' names may change.")

    def summarize_weights(self) -> None:
        """End the summary with the arguments that are no longer inputs."""
        if names := list(dict.fromkeys(name for each in self.bound.values() for name in each)):
            self.summary += f" Bound as weights: {listed([f'`{name}`' for name in names])}."

    @property
    def model_file(self) -> FileRecord | None:
        return next((file for file in self.files if file.part == "model"), None)

    def worst_outputs(self) -> list[tuple[Check, Comparison]]:
        """Each output with the sample on which it came nearest to failing, and with any probe on which it failed worst.

        The worst comes first. Different samples may be the worst by different measures, so each measure is the worst of
        them all. A probe's inputs may be extreme, so its figures are never mixed with those of the samples.
        """
        found = [(check, output) for check in self.checks if check.is_measured for output in check.outputs]
        found.sort(key=lambda pair: pair[1].snr or 0)  # decides for a quantized model
        found.sort(key=lambda pair: (pair[1].passed, -(pair[1].passing_rtol or float(not pair[1].passed))))
        groups: dict[tuple[str, str, bool], tuple[Check, list[Comparison]]] = {}
        for check, output in found:
            if check.origin != "probe":
                groups.setdefault((check.signature, output.name, False), (check, []))[1].append(output)
            elif not output.passed:
                groups.setdefault((check.signature, output.name, True), (check, [output]))
        return [(check, _worst_of(outputs)) for check, outputs in groups.values()]

    def label(self, check: Check, output: Comparison) -> str:
        name = f"{check.signature}: {output.name}" if len(self.functions) > 1 else output.name
        if check.origin == "probe":
            return f"{name}, on the probe with {check.sample}"
        return f"{name}, on the samples" if any(x.origin == "probe" and x.is_measured for x in self.checks) else name


def _worst_of(outputs: Sequence[Comparison]) -> Comparison:
    measured = [output for output in outputs if output.elements]
    extremes: dict[str, float | None] = {}
    for name in ("max_abs_error", "max_rel_error", "passing_rtol", "kl"):
        errors = [getattr(output, name) for output in measured]
        extremes[name] = None if None in errors else max(errors, default=None)
    for name in ("cosine", "snr", "top1"):
        extremes[name] = min((x for output in measured if (x := getattr(output, name)) is not None), default=None)
    return outputs[0].model_copy(update=extremes)


if __name__ == "__main__":
    print(json.dumps(Report.model_json_schema(), indent=2))
