"""A tokenizer, with what Hugging Face's files beside it say of stopping, length and chat."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from jax2tflite.files.chat_templates import JINJA, Message, conversation
from jax2tflite.files.tokenizer_models import HuggingFace, SentencePiece
from jax2tflite.schemas import InvalidTokenizer, listed

MARK = "7310958264"
"""Stands for an answer, to show where a template puts it. Filters such as `upper` and `trim` leave it as it is."""
_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LENGTHS = ("max_position_embeddings", "n_positions", "model_max_length")
_UNLIMITED = 1 << 24
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Tokenizer:
    def __init__(self, files: Mapping[str, Path]) -> None:
        """`files` has the tokenizer's files by their published names."""
        self._files = files
        has_json = "tokenizer.json" in files
        self.model = (
            HuggingFace(self._text("tokenizer.json"))
            if has_json
            else SentencePiece(files["tokenizer.model"].read_bytes())
        )
        self.encode, self.decode, self.text_of = self.model.encode, self.model.decode, self.model.text_of
        self._settings = (
            self.model.settings | self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        )
        self._configs = [self._json("generation_config.json"), self._json("config.json")]
        self.special = {name: text for name in _SPECIAL if (text := self._special_token(name))}
        self._template = self._chat_template() or None
        self.template = self._template or _PLAIN_TEMPLATE
        self.size = self.model.size
        self.start = self._start()
        """The token that begins every sequence, if there is one."""
        self.start_text = "" if self.start is None else self.text_of(self.start)

    @property
    def chats(self) -> bool:
        return self._template is not None

    def begun(self, tokens: list[int]) -> list[int]:
        return tokens if self.start is None else [self.start, *tokens]

    @property
    def stops(self) -> list[int]:
        found = [self.model.token_of(self.special.get("eos_token", ""))]
        for given in (config.get("eos_token_id") for config in self._configs):
            found += given if isinstance(given, list) else [given]
        found.append(self._end_of_turn())
        if not (stops := [x for x in dict.fromkeys(found) if type(x) is int and 0 <= x < self.size]):
            raise InvalidTokenizer(
                "Nothing says which token ends an answer. Add tokenizer_config.json with its `eos_token`, or "
                "generation_config.json with its `eos_token_id`."
            )
        return stops

    @property
    def most_tokens(self) -> int | None:
        given = (config.get(key) for config in (*self._configs, self._settings) for key in _LENGTHS)
        return min((x for x in given if type(x) is int and 0 < x < _UNLIMITED), default=None)

    def prompt(self, question: str) -> list[int]:
        """The tokens of a chat with one question, as Hugging Face would make them."""
        return self.begun(self.encode(self.render(conversation(question)).removeprefix(self.start_text)))

    def render(self, messages: list[Message], template: jinja2.Template | None = None) -> str:
        """The text that asks for the next answer, by the chat template or by the one given."""
        try:
            return (template or self._compiled).render(messages=messages, add_generation_prompt=True, **self.special)
        except Exception as error:  # a template is a program
            what = "a conversation" if messages[1:] else "one message of a user"
            raise InvalidTokenizer(
                f"The chat template fails on {what}: {error}. Put one that works in chat_template.jinja."
            ) from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return JINJA.from_string(self.template)

    def _start(self) -> int | None:
        """A chat model has one if its template writes `bos_token`, and any other if its tokenizer adds it."""
        text = self.special.get("bos_token", "")
        if self._template is not None:
            is_written = text and "bos_token" in self._template and self.render(conversation("a")).startswith(text)
            return self.model.token_of(text) if is_written else None
        return self.model.added_start(self._settings | {"bos_token": text})

    def _end_of_turn(self) -> int | None:
        """The special token with which the template closes an answer. Not every model's files list it as a stop."""
        if not self.chats:
            return None
        text = self.render(conversation("a", MARK, "b"))
        if unreadable := self.model.unreadable(text.removeprefix(self.start_text), self._settings):
            raise InvalidTokenizer(
                f"The chat template writes {listed(unreadable)}, which tokenizer.model would spell out as ordinary "
                "text. Give the model's tokenizer.json."
            )
        return self.model.leading_special(text.partition(MARK)[2].lstrip())

    def _chat_template(self) -> str | None:
        if "chat_template.jinja" in self._files:
            return self._text("chat_template.jinja")
        match self._settings.get("chat_template"):
            case str(template):
                return template
            case list(named):
                default = [x for x in named if isinstance(x, dict) and x.get("name") == "default"]
                return str(default[0].get("template")) if default else None
        return None

    def _special_token(self, name: str) -> str | None:
        match self._settings.get(name):
            case str(text) | {"content": str(text)}:
                return text
        return None

    def _text(self, name: str) -> str:
        try:
            return self._files[name].read_text("utf-8-sig")
        except UnicodeError:
            raise InvalidTokenizer(f"{name} is not UTF-8. Save it as that.") from None

    def _json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads(self._text(name)) if name in self._files else {}
        except (ValueError, RecursionError) as error:
            raise InvalidTokenizer(f"{name} is not JSON: {error}.") from None
        if not isinstance(found, dict):
            raise InvalidTokenizer(f"{name} is not a JSON object.")
        return found
