"""Checks the bundle in LiteRT-LM itself: it scores the text, holds a conversation, and answers a question."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.formats.litertlm import conversation
from jax2tflite.emitter.formats.litertlm.examination import ANSWER_TOKENS, Examination, perplexity
from jax2tflite.emitter.formats.litertlm.text import Passage
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import RunFailed, Worker

ENGINE = "litert_lm"
ROUNDING = 1e-3
"""The mean error of a log-probability that is put down to a runtime's own rounding."""


def check(exam: Examination, bundle: Path, want: Array, got: Array) -> None:
    with exam.trying(ENGINE, "litert_lm", "LiteRT-LM {}") as (worker, check):
        model = {"model": str(bundle)}
        detail = score(exam, ENGINE, worker, model, exam.text.passages, want, got, ROUNDING)
        if detail := detail or conversation.fault(worker, bundle, exam.template, exam.facts.most_tokens):
            check.status, check.detail = "fail", detail
        elif exam.facts.question:
            exam.facts.answers[ENGINE] = answer_of(exam, worker, model)


def score(
    exam: Examination,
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
    wanted = exam.scores(want)
    allowed = 2 * np.abs(exam.scores(got) - wanted).mean() + rounding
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
    if len(passages) == len(exam.text.passages):
        exam.facts.perplexity[name] = perplexity(scores)
    if error <= allowed:
        return ""
    return f"a token's log-probability is {error:.3g} from JAX's, where {allowed:.3g} is allowed"


def answer_of(exam: Examination, worker: Worker, model: Mapping[str, str]) -> str:
    request = {"questions": [exam.facts.question], "most": ANSWER_TOKENS, "room": exam.facts.most_tokens}
    _, answer = worker.exchange([], **model, context=conversation.CONTEXT, history=[], **request)
    return str(answer["turns"][0].get("answer", ""))
