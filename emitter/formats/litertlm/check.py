"""The parity check of a language model: on text, first through its signatures, and then in LiteRT-LM itself."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Iterator, Sequence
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
from jax2tflite.schemas import Check, Comparison, Culprit, Language, Limits, Options, Report

DEFAULT_KL = {"float16": 0.01, "int8_weights": 0.05, "int4_weights": 0.3, "auto": 0.05}
_SIGNATURES, _ENGINE = "compiled_model", "litert_lm"
_WORKER = Path(__file__).with_name("worker.py")
_QUESTION, _OPENING, _ANSWER_TOKENS = "Why is the sky blue?", "The sky is blue because", 20

Call = tuple[str, int, list[int]]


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
        except (NotRunnable, RuntimeMissing) as reason:
            remedy = reason.remedy if isinstance(reason, RuntimeMissing) else "Export the function for the CPU"
            self.report.verdict, self.report.summary = "unverified", messages.could_not_run(reason, remedy)
            return
        if failed := next((check for check in self.report.checks if check.failed), None):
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
        """LiteRT-LM reports only each token's log-probability. Its error may be a little above the signatures'."""
        with self._trying(_ENGINE, "litert_lm", "LiteRT-LM {}") as (worker, check):
            wanted = self._scores(want)
            allowed = 2 * np.abs(self._scores(got) - wanted).mean() + 1e-3
            # When it scores, release 0.18 writes an opening's last token over the one before. So that is sent twice.
            for repeats in (1, 0):
                parts = [(x.opening + x.opening[-1:] * repeats, x.rest) for x in self.text.passages]
                answers = [worker.exchange([], model=str(bundle), opening=x, rest=rest)[1] for x, rest in parts]
                if len(scores := np.concatenate([x["scores"] for x in answers])) != len(wanted):
                    raise RunFailed("error", f"makes {len(scores)} tokens of a text that has {len(wanted)}")
                if (error := np.abs(scores - wanted).mean()) <= allowed:
                    break
            self.facts.perplexity[_ENGINE] = _perplexity(scores)
            if not error <= allowed:
                check.status = "fail"
                check.detail = f"a token's log-probability is {error:.3g} from JAX's, where {allowed:.3g} is allowed"
            elif detail := conversation.fault(worker, bundle, self.template, self.facts.most_tokens):
                check.status, check.detail = "fail", detail
            elif question := self.facts.question:
                request = {
                    "history": [],
                    "questions": [question],
                    "most": _ANSWER_TOKENS,
                    "room": self.facts.most_tokens,
                }
                _, answer = worker.exchange([], model=str(bundle), context=conversation.CONTEXT, **request)
                self.facts.answers[_ENGINE] = answer["turns"][0].get("answer", "")

    @contextlib.contextmanager
    def _trying(self, name: str, package: str, description: str) -> Iterator[tuple[Worker, Check]]:
        check = Check(
            signature=DECODE, sample="text", origin=self.text.origin, runtime=name, status="pass", decisive=True
        )
        with contextlib.closing(Worker.running(_WORKER, package, self.limits.run_seconds)) as worker:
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
