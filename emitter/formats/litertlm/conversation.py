"""Checks the chat template in LiteRT-LM: each turn must have the tokens that Hugging Face's rendering has for it."""

from itertools import takewhile
from operator import eq
from pathlib import Path

from jax2tflite.emitter.formats.litertlm.template import SYSTEM, Template
from jax2tflite.emitter.runtimes import Worker
from jax2tflite.files.chat_templates import NOW, conversation

CONTEXT = {"now": int(NOW.timestamp())}
"""Gives the runtime's `strftime_now` the time that Jinja's has."""
_QUESTIONS = ("Hello.", " Go on, é. ", "Thanks.\n")
_HISTORY = ("Hi.", "<think>\nHm.\n</think>\n\nYes? ", " One\n\ntwo", "Three.", "Why?")
_ANSWER_TOKENS, _SPARE_TOKENS = 4, 16
_EXCERPT = 40


def fault(worker: Worker, bundle: Path, template: Template, most_tokens: int) -> str:
    """What is wrong, or an empty string. It renders a given history, and then holds as many of three turns as fit."""
    tokenizer, system = template.tokenizer, SYSTEM if template.takes_system else None
    for history, questions in ((_HISTORY[:-1], _HISTORY[-1:]), ((), _QUESTIONS)):
        messages = conversation(*history, system=system)
        room = 0 if history else most_tokens - _ANSWER_TOKENS - _SPARE_TOKENS
        request = {"history": messages, "questions": questions, "most": _ANSWER_TOKENS, "room": room}
        turns = worker.exchange([], model=str(bundle), context=CONTEXT, **request)[1]["turns"]
        for number, (question, turn) in enumerate(zip(questions, turns), 1):
            messages = [*messages, {"role": "user", "content": question}]
            wanted = template.new_text(messages, is_first=number == 1)
            where = "a given history" if history else f"message {number} of a conversation"
            if turn["text"] != wanted:
                at = max(len(list(takewhile(bool, map(eq, turn["text"], wanted)))) - _EXCERPT // 4, 0)
                got = repr(turn["text"][at : at + _EXCERPT]) if turn["text"] else "an error"
                return (
                    f"the chat template gives {got} for {where}, and {wanted[at : at + _EXCERPT]!r} in Jinja. "
                    "Put a simpler one in chat_template.jinja"
                )
            tokens = tokenizer.encode(wanted)
            count = len(tokenizer.begun(tokens) if number == 1 else tokens)
            if turn["tokens"] != tokens or turn.get("read", count) != count:
                return f"the tokens of {where} are not the {count} that Hugging Face's tokenizer gives"
            messages.append({"role": "assistant", "content": turn.get("answer", "")})
    return ""
