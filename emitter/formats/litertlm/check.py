"""The parity check of a language model: on text, first through its signatures, and then in LiteRT-LM itself."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.formats.litertlm import conversation
from jax2tflite.emitter.formats.litertlm.contract import Steps
from jax2tflite.emitter.formats.litertlm.entries import DECODE
from jax2tflite.emitter.formats.litertlm.reference import Reader
from jax2tflite.emitter.formats.litertlm.template import Template
from jax2tflite.emitter.formats.litertlm.text import Passage, Text
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.parity import messages
from jax2tflite.emitter.parity.comparison import Closeness
from jax2tflite.emitter.parity.fidelity import EXACT, Fidelity, divergence, log_softmax, shortfall
from jax2tflite.emitter.parity.reference import NotRunnable
from jax2tflite.emitter.runtimes import RunFailed, RuntimeMissing, Worker
from jax2tflite.emitter.targets.gpu import runtime as accelerator
from jax2tflite.schemas import Check, Comparison, Culprit, Gpu, Language, Limits, Options, Report

DEFAULT_KL = {"float16": 0.01, "int8_weights": 0.05, "int4_weights": 0.3, "auto": 0.05}
_SIGNATURES, _ENGINE = "compiled_model", "litert_lm"
_GPU_FLOAT32, _GPU_FLOAT16 = "litert_lm_gpu_float32", "litert_lm_gpu_float16"
_ROUNDING, _FLOAT16_ROUNDING = 1e-3, 0.05
"""The mean error of a log-probability that is put down to a runtime's own rounding."""
_WORKER = Path(__file__).with_name("worker.py")
_QUESTION, _OPENING, _ANSWER_TOKENS = "Why is the sky blue?", "The sky is blue because", 20

Call = tuple[str, int, list[int]]


class _NoDriver(Exception):
    """The machine has no GPU driver."""


class _Untried(Exception):
    """The driver failed or was too slow, which says nothing about the model."""


@dataclasses.dataclass
class Examiner:
    steps: Steps
    entries: Sequence[Entry]
    """The model's signatures, `decode` first."""
    template: Template
    text: Text
    options: Options
    limits: Limits
    report: Report
    facts: Language

    def check(self, model: Path, bundle: Path) -> None:
        """Fills in the verdict. The runtimes run in sequence, so only one has the weights in memory."""
        try:
            want = self._in_jax()
            gc.collect()  # XLA's copy of the weights
            got = self._through_signatures(model, want)
            if got is not None:
                self._in_the_engine(bundle, want, got)
                if self.options.is_for_a_gpu and not any(check.failed for check in self.report.checks):
                    self._on_the_gpu(bundle, want, got)
        except _NoDriver:
            self.report.notes.append(accelerator.NO_DRIVER)
        except _Untried as reason:
            self.report.verdict, self.report.summary = "unverified", f"It passes the checks on the CPU. {reason}"
            return
        except (NotRunnable, RuntimeMissing) as reason:
            remedy = reason.remedy if isinstance(reason, RuntimeMissing) else "Export the function for the CPU"
            self.report.verdict, self.report.summary = "unverified", messages.could_not_run(reason, remedy)
            return
        if failed := next((check for check in self.report.checks if check.failed and check.decisive), None):
            remedy = f" {self.report.culprit.remedy}" if self.report.culprit else ""
            self.report.verdict = "fail"
            self.report.summary = f"In {self.report.runtimes[failed.runtime]}, {failed.detail}.{remedy}"
            return
        facts, self.report.verdict = self.facts, "pass"
        self.report.summary = (
            f"On {facts.tokens} tokens of text, the model has a KL divergence of {facts.kl:.3g} from JAX, and the "
            f"same first choice in {facts.top1:.1%}. The perplexity is {facts.perplexity[_ENGINE]:g} in LiteRT-LM, and "
            f"{facts.perplexity['jax']:g} in JAX."
        )
        if self.report.gpu:
            self.report.summary += " It passes on the GPU too." if self.report.gpu.adapter else " No GPU ran it."

    def _in_jax(self) -> Array:
        """The logits that predict each passage's rest."""
        tokenizer, passages = self.template.tokenizer, self.text.passages
        prompt = tokenizer.prompt(question := _QUESTION if tokenizer.chats else _OPENING)
        rows = max(len(prompt) + _ANSWER_TOKENS, *(len(x.tokens) for x in passages))
        reader = Reader(self.steps, min(rows, self.facts.most_tokens), self.limits.run_seconds)
        want = np.concatenate([reader.logits(x.tokens[:-1])[x.given - 1 :] for x in passages])
        if not np.isfinite(want.max(-1)).all():
            raise NotRunnable("JAX itself gives logits that are not finite on this text")
        if len(prompt) + _ANSWER_TOKENS < self.facts.most_tokens:
            self.facts.question = question
            self.facts.answers["jax"] = tokenizer.decode(reader.answer(prompt, tokenizer.stops, _ANSWER_TOKENS))
        self.facts.tokens, self.facts.perplexity["jax"] = len(want), _perplexity(self._scores(want))
        return want

    def _through_signatures(self, model: Path, want: Array) -> Array | None:
        """The model's logits, or None if this check failed."""
        with self._trying(_SIGNATURES, "ai_edge_litert", "ai-edge-litert {} through CompiledModel") as (worker, check):
            got = np.concatenate(
                [self._logits(worker, model, self._calls(x), want.shape[-1]) for x in self.text.passages]
            )
            check.outputs = [output := self._judged(got, want)]
            self.facts.kl, self.facts.top1 = divergence(got, want), float(np.mean(got.argmax(-1) == want.argmax(-1)))
            self.facts.perplexity[_SIGNATURES] = _perplexity(self._scores(got))
            if output.passed:
                return got
            check.status = "fail"
            check.detail = f"logits {shortfall(output)}" if output.is_quantized else messages.difference([output])
            self.report.culprit = self._culprit(worker, model, got, want)
        return None

    def _in_the_engine(self, bundle: Path, want: Array, got: Array) -> None:
        with self._trying(_ENGINE, "litert_lm", "LiteRT-LM {}") as (worker, check):
            model = {"model": str(bundle)}
            detail = self._score(_ENGINE, worker, model, self.text.passages, want, got, _ROUNDING)
            if detail := detail or conversation.fault(worker, bundle, self.template, self.facts.most_tokens):
                check.status, check.detail = "fail", detail
            elif self.facts.question:
                self.facts.answers[_ENGINE] = self._answer(worker, model)

    def _on_the_gpu(self, bundle: Path, want: Array, got: Array) -> None:
        """Float16 does not change the verdict, since the bundle asks for float32."""
        passages = self.text.passages[: accelerator.most_samples(bundle)]
        assert self.report.model
        self.report.gpu = gpu = Gpu(ops=sum(self.report.model.ops.values()))
        environment, description = accelerator.with_lavapipe(), "LiteRT-LM {} on the GPU in float"
        with self._trying(_GPU_FLOAT32, "litert_lm", description + "32", environment) as (worker, check):
            model = {"model": str(bundle), "mode": "gpu"}
            self._load_on_the_gpu(worker, model, gpu)
            detail = self._score(_GPU_FLOAT32, worker, model, passages, want, got, _ROUNDING)
            if not detail and self.facts.question:  # only generation runs the GPU's sampler
                answer, on_cpu = self._answer(worker, model), self.facts.answers[_ENGINE]
                if answer != on_cpu and self.options.quantize == "none":  # the CPU rounds a quantized layer's input
                    detail = f"the answer is {answer!r}, and on the CPU it is {on_cpu!r}"
            if detail:
                check.status, check.detail = "fail", detail
        if check.status == "inconclusive":
            raise _Untried(f"On the GPU, {check.detail}. Check it on a machine with a GPU.")
        if check.failed:
            return
        with self._trying(_GPU_FLOAT16, "litert_lm", description + "16", environment) as (worker, check):
            model, check.decisive = {"model": str(bundle), "mode": "gpu float16"}, False
            if detail := self._score(_GPU_FLOAT16, worker, model, passages, want, got, _FLOAT16_ROUNDING):
                check.status, check.detail = "fail", detail
        outcome = f"In float16, {check.detail}." if check.failed else "It also passes in float16, if an app sets that."
        self.report.notes.append(f"The bundle asks the GPU for float32. {outcome}")

    def _load_on_the_gpu(self, worker: Worker, model: Mapping[str, str], gpu: Gpu) -> None:
        """LiteRT-LM loads a model only if the accelerator takes all of its ops."""
        try:
            worker.request(**model)
        except RunFailed as failure:
            gpu.adapter = accelerator.adapter_of(worker)
            if not gpu.adapter:
                breakdown = accelerator.breakdown_of(worker, failure)
                raise (_Untried(accelerator.why_none_ran(breakdown)) if breakdown else _NoDriver()) from None
            if failure.status == "hang" and worker.why_slow:
                raise RunFailed("inconclusive", f"{failure}, {worker.why_slow}") from None
            raise
        gpu.adapter, gpu.delegated_ops = accelerator.adapter_of(worker) or accelerator.UNNAMED, gpu.ops

    def _score(
        self,
        name: str,
        worker: Worker,
        model: Mapping[str, str],
        passages: Sequence[Passage],
        want: Array,
        got: Array,
        rounding: float,
    ) -> str:
        """What is wrong on the text's first `passages`, or an empty string.

        LiteRT-LM reports only each token's log-probability. Its error may be a little above the signatures'.
        """
        wanted = self._scores(want)
        allowed = 2 * np.abs(self._scores(got) - wanted).mean() + rounding
        wanted = wanted[: sum(len(x.tokens) - x.given for x in passages)]
        tried = []
        # When it scores, release 0.18 writes an opening's last token over the one before. So that is sent twice.
        for repeats in (1, 0):
            parts = [(x.opening + x.opening[-1:] * repeats, x.rest) for x in passages]
            answers = [worker.exchange([], **model, opening=x, rest=rest)[1] for x, rest in parts]
            if len(scores := np.concatenate([x["scores"] for x in answers])) != len(wanted):
                raise RunFailed("error", f"makes {len(scores)} tokens of a text that has {len(wanted)}")
            tried.append((error := np.abs(scores - wanted).mean(), scores))
            if error <= allowed:
                break
        error, scores = min(tried, key=lambda each: np.nan_to_num(each[0], nan=np.inf))
        if len(passages) == len(self.text.passages):
            self.facts.perplexity[name] = _perplexity(scores)
        if error <= allowed:
            return ""
        return f"a token's log-probability is {error:.3g} from JAX's, where {allowed:.3g} is allowed"

    def _answer(self, worker: Worker, model: Mapping[str, str]) -> str:
        request = {"questions": [self.facts.question], "most": _ANSWER_TOKENS, "room": self.facts.most_tokens}
        _, answer = worker.exchange([], **model, context=conversation.CONTEXT, history=[], **request)
        return str(answer["turns"][0].get("answer", ""))

    @contextlib.contextmanager
    def _trying(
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

    def _calls(self, passage: Passage) -> list[Call]:
        """The opening goes in two turns, as a conversation would. Fixed prefills alternate, padded where they fit."""
        tokens, end, calls, at = passage.tokens, passage.given - 1, list[Call](), 0
        prefills = [(entry.name, entry.inputs[0].shape[1]) for entry in self.entries[1:]]
        while at < end:
            fitting = [x for x in prefills if dims.is_symbolic(x[1]) or at + x[1] <= self.steps.context]
            name, length = fitting[(len(calls) + self.text.passages.index(passage)) % len(fitting)]
            count = min(end - at, end // 2 + 1, dims.estimate(length))
            calls.append((name, count if dims.is_symbolic(length) else length, tokens[at : at + count]))
            at += count
        return calls + [(DECODE, 1, [token]) for token in tokens[end:-1]]

    def _logits(self, worker: Worker, model: Path, calls: Sequence[Call], vocabulary: int) -> Array:
        rows = sum(length for _, length, _ in calls) if self.facts.grows else self.steps.context
        request = {"calls": calls, "rows": rows, "resize": self.facts.grows, "vocabulary": vocabulary}
        return worker.exchange([], model=str(model), **request)[0][0]

    def _judged(self, got: Array, want: Array) -> Comparison:
        decode, options = self.steps.decode, self.options
        if options.quantize != "none":
            judge = dataclasses.replace(Fidelity.of(with_a_budget(options)), logits=["logits"])
            if options.min_snr is not None:
                return judge("logits", got, want, finite_only=True)
            judge = dataclasses.replace(judge, min_snr=-EXACT, tie_snr=judge.tie_snr or judge.min_snr)
            return judge("logits", got, want, finite_only=True).model_copy(update={"min_snr": None})
        assert decode.logits
        found = Closeness.of(decode.entry, options)(decode.logits.name, got, want, finite_only=True)
        return found.model_copy(update={"name": "logits"})

    def _culprit(self, worker: Worker, model: Path, got: Array, want: Array) -> Culprit:
        """Tries the first passage again, a token at a time in both JAX and the model."""
        passage = self.text.passages[0]
        tokens, rest = passage.tokens[:-1], slice(passage.given - 1, None)
        wanted = Reader(self.steps, len(tokens), self.limits.run_seconds, singly=True).logits(tokens)[rest]
        alone = self._logits(worker, model, [(DECODE, 1, [token]) for token in tokens], want.shape[-1])[rest]
        before = divergence(got[: len(alone)], want[: len(alone)])
        if self._judged(alone, wanted).passed and divergence(alone, wanted) < before / 4:
            remedy = (
                "A token at a time the model matches JAX, and after prefill it does not. Make sure that the function "
                "starts at the given position, that no token attends to a later one, and that all artifacts agree."
            )
            return Culprit(cause="unknown", remedy=remedy, output="logits")
        if self.options.quantize == "none":
            remedy = "To have the op named, convert the same artifact with format=tflite."
            return Culprit(cause="unknown", remedy=remedy, output="logits")
        remedy = (
            "You can send text that is typical of its use as `samples`, have quantize=auto find a precision for each "
            "layer, use a wider type, or loosen that limit if this is close enough."
        )
        return Culprit(cause="quantization", remedy=remedy, output="logits")

    def _scores(self, logits: Array) -> Array:
        """The log-probability of each next token of the text."""
        following = [token for x in self.text.passages for token in x.tokens[x.given :]]
        return log_softmax(logits)[np.arange(len(following)), following]


def with_a_budget(options: Options) -> Options:
    """Limits the KL divergence by default. The SNR would count a shift of all logits, which no sampler sees."""
    return (
        options if options.max_kl is not None else options.model_copy(update={"max_kl": DEFAULT_KL[options.quantize]})
    )


def _perplexity(scores: Array) -> float:
    return float(f"{math.exp(min(np.nan_to_num(-scores.mean(), nan=50), 50)):.4g}")
