"""What the checks of a language model share: their inputs, the report that they fill in, and their workers."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.formats.litertlm.contract import Steps
from jax2tflite.emitter.formats.litertlm.entries import DECODE
from jax2tflite.emitter.formats.litertlm.template import Template
from jax2tflite.emitter.formats.litertlm.text import Text
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.fidelity import log_softmax
from jax2tflite.emitter.runtimes import RunFailed, Worker
from jax2tflite.schemas import Check, Language, Limits, Options, Report

ANSWER_TOKENS = 20
_WORKER = Path(__file__).with_name("worker.py")


@dataclasses.dataclass
class Examination:
    steps: Steps
    entries: Sequence[Entry]
    """The model's signatures, `decode` first."""
    template: Template
    text: Text
    options: Options
    limits: Limits
    report: Report
    facts: Language

    @contextlib.contextmanager
    def trying(
        self, name: str, package: str, description: str, environment: Mapping[str, str] = {}
    ) -> Iterator[tuple[Worker, Check]]:
        check = Check(
            signature=DECODE, sample="text", origin=self.text.origin, runtime=name, status="pass", decisive=True
        )
        worker = Worker.running(_WORKER, package, self.limits.run_seconds, environment=environment)
        with contextlib.closing(worker):
            try:
                yield worker, check
            except RunFailed as reason:
                check.status, check.detail = reason.status, f"the model {reason}"
            self.report.runtimes[name] = description.format(worker.version)
            self.report.checks.append(check)

    def scores(self, logits: Array) -> Array:
        """The log-probability of each next token of the text."""
        following = [token for x in self.text.passages for token in x.tokens[x.given :]]
        return log_softmax(logits)[np.arange(len(following)), following]


def perplexity(scores: Array) -> float:
    return float(f"{math.exp(min(np.nan_to_num(-scores.mean(), nan=50), 50)):.4g}")
