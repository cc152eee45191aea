"""Compares whole rows of logits: JAX's, and those of the model's signatures through `CompiledModel`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.formats.litertlm.entries import DECODE
from jax2tflite.emitter.formats.litertlm.examination import ANSWER_TOKENS, Examination, perplexity
from jax2tflite.emitter.formats.litertlm.reference import Reader
from jax2tflite.emitter.formats.litertlm.text import Passage
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.parity import messages
from jax2tflite.emitter.parity.comparison import Closeness
from jax2tflite.emitter.parity.fidelity import EXACT, Fidelity, divergence, shortfall
from jax2tflite.emitter.parity.reference import NotRunnable
from jax2tflite.emitter.runtimes import Worker
from jax2tflite.schemas import Comparison, Culprit, Options

DEFAULT_KL = {"float16": 0.01, "int8_weights": 0.05, "int4_weights": 0.3, "auto": 0.05}
_SIGNATURES = "compiled_model"
_QUESTION, _OPENING = "Why is the sky blue?", "The sky is blue because"

Call = tuple[str, int, list[int]]


def with_a_budget(options: Options) -> Options:
    """Limits the KL divergence by default. The SNR would count a shift of all logits, which no sampler sees."""
    return (
        options if options.max_kl is not None else options.model_copy(update={"max_kl": DEFAULT_KL[options.quantize]})
    )


def in_jax(exam: Examination) -> Array:
    """The logits that predict each passage's rest."""
    tokenizer, passages = exam.template.tokenizer, exam.text.passages
    prompt = tokenizer.prompt(question := _QUESTION if tokenizer.chats else _OPENING)
    rows = max(len(prompt) + ANSWER_TOKENS, *(len(x.tokens) for x in passages))
    reader = Reader(exam.steps, min(rows, exam.facts.most_tokens), exam.limits.run_seconds)
    want = np.concatenate([reader.logits(x.tokens[:-1])[x.given - 1 :] for x in passages])
    if not np.isfinite(want.max(-1)).all():
        raise NotRunnable("JAX itself gives logits that are not finite on this text")
    if len(prompt) + ANSWER_TOKENS < exam.facts.most_tokens:
        exam.facts.question = question
        exam.facts.answers["jax"] = tokenizer.decode(reader.answer(prompt, tokenizer.stops, ANSWER_TOKENS))
    exam.facts.tokens, exam.facts.perplexity["jax"] = len(want), perplexity(exam.scores(want))
    return want


def through_signatures(exam: Examination, model: Path, want: Array) -> Array | None:
    """The model's logits, or None if this check failed."""
    with exam.trying(_SIGNATURES, "ai_edge_litert", "ai-edge-litert {} through CompiledModel") as (worker, check):
        got = np.concatenate(
            [_logits(exam, worker, model, _calls(exam, x), want.shape[-1]) for x in exam.text.passages]
        )
        worker.stop()  # the comparison takes much memory too
        check.outputs = [output := _judged(exam, got, want)]
        exam.facts.kl, exam.facts.top1 = divergence(got, want), float(np.mean(got.argmax(-1) == want.argmax(-1)))
        exam.facts.perplexity[_SIGNATURES] = perplexity(exam.scores(got))
        if output.passed:
            return got
        check.status = "fail"
        check.detail = f"logits {shortfall(output)}" if output.is_quantized else messages.difference([output])
        exam.report.culprit = _culprit(exam, worker, model, got, want)
    return None


def _calls(exam: Examination, passage: Passage) -> list[Call]:
    """The opening goes in two turns, as a conversation would. Fixed prefills alternate, padded where they fit."""
    tokens, end, calls, at = passage.tokens, passage.given - 1, list[Call](), 0
    prefills = [(entry.name, entry.inputs[0].shape[1]) for entry in exam.entries[1:]]
    while at < end:
        fitting = [x for x in prefills if dims.is_symbolic(x[1]) or at + x[1] <= exam.steps.context]
        name, length = fitting[(len(calls) + exam.text.passages.index(passage)) % len(fitting)]
        count = min(end - at, end // 2 + 1, dims.estimate(length))
        calls.append((name, count if dims.is_symbolic(length) else length, tokens[at : at + count]))
        at += count
    return calls + [(DECODE, 1, [token]) for token in tokens[end:-1]]


def _logits(exam: Examination, worker: Worker, model: Path, calls: Sequence[Call], vocabulary: int) -> Array:
    # One length for all passages: a loaded model fails to allocate its outputs once its cache has shrunk.
    rows = max(len(x.tokens) - 1 for x in exam.text.passages) if exam.facts.grows else exam.steps.context
    arrays = (port for port in exam.entries[0].inputs if port.role == "state")
    cache = {port.name: [rows if dims.is_symbolic(size) else size for size in port.shape] for port in arrays}
    request = {"calls": calls, "rows": rows, "cache": cache, "resize": exam.facts.grows, "vocabulary": vocabulary}
    return worker.exchange([], model=str(model), **request)[0][0]


def _judged(exam: Examination, got: Array, want: Array) -> Comparison:
    decode, options = exam.steps.decode, exam.options
    if options.quantize != "none":
        judge = dataclasses.replace(Fidelity.of(with_a_budget(options)), logits=["logits"])
        if options.min_snr is not None:
            return judge("logits", got, want, finite_only=True)
        judge = dataclasses.replace(judge, min_snr=-EXACT, tie_snr=judge.tie_snr or judge.min_snr)
        return judge("logits", got, want, finite_only=True).model_copy(update={"min_snr": None})
    assert decode.logits
    found = Closeness.of(decode.entry, options)(decode.logits.name, got, want, finite_only=True)
    return found.model_copy(update={"name": "logits"})


def _culprit(exam: Examination, worker: Worker, model: Path, got: Array, want: Array) -> Culprit:
    """Tries the first passage again, a token at a time in both JAX and the model."""
    passage = exam.text.passages[0]
    tokens, rest = passage.tokens[:-1], slice(passage.given - 1, None)
    wanted = Reader(exam.steps, len(tokens), exam.limits.run_seconds, singly=True).logits(tokens)[rest]
    alone = _logits(exam, worker, model, [(DECODE, 1, [token]) for token in tokens], want.shape[-1])[rest]
    before = divergence(got[: len(alone)], want[: len(alone)])
    if _judged(exam, alone, wanted).passed and divergence(alone, wanted) < before / 4:
        remedy = (
            "A token at a time the model matches JAX, and after prefill it does not. Make sure that the function "
            "starts at the given position, that no token attends to a later one, and that all artifacts agree."
        )
        return Culprit(cause="unknown", remedy=remedy, output="logits")
    if exam.options.quantize == "none":
        remedy = "To have the op named, convert the same artifact with format=tflite."
        return Culprit(cause="unknown", remedy=remedy, output="logits")
    remedy = (
        "You can send text that is typical of its use as `samples`, have quantize=auto find a precision for each "
        "layer, use a wider type, or loosen that limit if this is close enough."
    )
    return Culprit(cause="quantization", remedy=remedy, output="logits")
