"""Translates a chat template into one that LiteRT-LM renders alike, and can extend turn by turn.

For each new message, the runtime renders the history without a generation prompt, and then the history and the message
with one. The first text must be a prefix of the second, and the rest is what the model reads. Published templates break
that: they end a closed conversation with a stop token, or write the last answer differently from the earlier ones.

So the translation renders a history as the next turn will show it, up to the stop token that the model itself wrote.
"""

import dataclasses
from typing import Self

from jax2tflite.emitter.formats.litertlm import minijinja
from jax2tflite.files.chat_templates import JINJA, Message, conversation
from jax2tflite.files.tokenizer import MARK, Tokenizer
from jax2tflite.schemas import InvalidTokenizer

SYSTEM = "Be brief."
_REMEDY = "Put a template that does without it in chat_template.jinja."
_REWRITES = (
    "The chat template rewrites earlier turns, for example to drop an answer's reasoning or move the system message. "
    "LiteRT-LM keeps them as the model first read them, and renders only each new turn as Hugging Face does."
)
_WRAPPER = """\
{%- set _chat = namespace(messages=[], question=[{"role": "user", "content": "?"}]) -%}
{%- for message in messages -%}
{%- if message.content is string or (message.tool_calls and not message.content) -%}
{%- set _chat.messages = _chat.messages + [message] -%}
{%- else -%}
{%- set text = (message.content or []) | selectattr("text") | map(attribute="text") | join -%}
{%- set _chat.messages = _chat.messages + [dict(message, content=text)] -%}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
{%- set _text = _published(_chat.messages, true) -%}
{%- elif _chat.messages and _chat.messages[-1].role == "assistant" -%}
{%- set _text = _published(_chat.messages + _chat.question, true) -%}
{%- set _marked = _published(_chat.messages[:-1] + [{"role": "assistant", "content": _mark}] + _chat.question, true) -%}
{%- set _text = _text[:(_text | length) - (_marked | split(_mark) | last | length) + (_answer_end | length)] -%}
{%- else -%}
{%- set _text = _published(_chat.messages, false) if _chat.messages else "" -%}
{%- set _text = _text if _published(_chat.messages + _chat.question, true) is startingwith(_text) else "" -%}
{%- endif -%}
{{- _text[_start | length:] if _text is startingwith(_start) else _text -}}"""
"""The runtime gives a message's content as a list of parts, and puts the start token first by itself."""


@dataclasses.dataclass(frozen=True)
class Template:
    source: str
    """For the runtime."""
    tokenizer: Tokenizer
    answer_end: str
    """The text after an answer that the model has written itself, which is its stop token."""
    takes_system: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """Raises `InvalidTokenizer` if the runtime could not hold a conversation with the tokenizer's template."""
        tokenizer.render(conversation("a"))
        try:
            tokenizer.render(conversation("a", system=SYSTEM))
            system: str | None = SYSTEM
        except InvalidTokenizer:
            system = None
        tree = minijinja.Restriction().visit(JINJA.parse(tokenizer.template))
        try:
            body = minijinja.statements(tree.body)
        except minijinja.Untranslatable as what:
            raise InvalidTokenizer(f"The chat template has a {what}, which LiteRT-LM lacks. {_REMEDY}") from None
        restricted = JINJA.from_string(tree.set_environment(JINJA))  # last, since compiling changes the tree
        for probe in (conversation("a"), conversation("a", "b", "c", system=system)):
            tokenizer.render(probe, restricted)
        texts = [tokenizer.render(conversation("a", MARK, question, system=system)) for question in ("b", "c")]
        if texts[0].count(MARK) != 1 or texts[0].partition(MARK)[0] != texts[1].partition(MARK)[0]:
            raise InvalidTokenizer(
                "LiteRT-LM extends a conversation turn by turn, and the chat template does not write each earlier "
                "answer once, ahead of the new message. Put one that does in chat_template.jinja."
            )
        end = _answer_end(tokenizer, texts[0].partition(MARK)[2])
        given = tokenizer.special | {"_mark": MARK, "_answer_end": end, "_start": tokenizer.start_text}
        names = "".join(f"{{% set {name} = {minijinja.literal(x)} %}}" for name, x in given.items())
        names += "".join(f"{{% set {x} = {x} if {x} is defined else none %}}" for x in ("tools", "documents"))
        macro = f"{{% macro _published(messages, add_generation_prompt) %}}{body}{{% endmacro %}}"
        return cls(names + macro + _WRAPPER, tokenizer, end, system is not None)

    def new_text(self, messages: list[Message], is_first: bool) -> str:
        """What the model should read for the last of the messages: all of them, if it has not answered yet."""
        if is_first:
            return self.tokenizer.render(messages).removeprefix(self.tokenizer.start_text)
        marked = [*messages[:-2], {"role": "assistant", "content": MARK}, messages[-1]]
        return self.tokenizer.render(marked).rpartition(MARK)[2].removeprefix(self.answer_end)

    @property
    def notes(self) -> list[str]:
        """Where a conversation in the runtime cannot have the tokens of Hugging Face's rendering."""
        tokenizer, answer = self.tokenizer, "<think>\nb\n</think>\n\nc"
        messages = conversation("a", answer, "d", system=SYSTEM if self.takes_system else None)
        parts = [tokenizer.render(messages[:-2]), answer, self.answer_end, self.new_text(messages, False)]
        if "".join(parts).replace(" ", "") != tokenizer.render(messages).replace(" ", ""):
            return [_REWRITES]
        if not _splits_alike(tokenizer, self.answer_end, parts[-1]):
            return [
                "LiteRT-LM tokenizes each turn by itself, so a later turn's first token differs from Hugging Face's."
            ]
        return []


def _answer_end(tokenizer: Tokenizer, after: str) -> str:
    """`after` is the text that follows an answer. Some stop tokens absorb the whitespace behind them."""
    stops = (stop for stop in map(tokenizer.text_of, tokenizer.stops) if after.lstrip().startswith(stop))
    if not (stop := max(stops, key=len, default="")):
        return ""
    rest = after.partition(stop)[2]
    cuts = [len(after) - len(rest), len(after) - len(rest.lstrip())]
    return after[: next((cut for cut in cuts if _splits_alike(tokenizer, after[:cut], after[cut:])), cuts[0])]


def _splits_alike(tokenizer: Tokenizer, first: str, second: str) -> bool:
    return tokenizer.encode(first) + tokenizer.encode(second) == tokenizer.encode(first + second)
