"""The two kinds of file that turn text into tokens: Hugging Face's tokenizer.json, and a SentencePiece model."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from jax2tflite.schemas import InvalidTokenizer


class HuggingFace:
    def __init__(self, text: str) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InvalidTokenizer(f"tokenizer.json is not a tokenizer: {error}. Download it again.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size = 1 + max(self._tokenizer.get_vocab().values(), default=0)
        self.settings: dict[str, Any] = {}

    @property
    def content(self) -> bytes:
        """Without the padding and truncation that the file may ask for."""
        return str(self._tokenizer.to_str()).encode()

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def text_of(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def token_of(self, text: str) -> int | None:
        return self._tokenizer.token_to_id(text)

    def added_start(self, settings: Mapping[str, Any]) -> int | None:
        """The token that the tokenizer puts before plain text."""
        if settings.get("add_bos_token") is True and (start := self.token_of(settings["bos_token"])) is not None:
            return start
        first = self._tokenizer.encode("a").ids[:1]
        return int(first[0]) if first != self.encode("a")[:1] else None

    def leading_special(self, text: str) -> int | None:
        """The special token that `text` starts with."""
        added = self._tokenizer.get_added_tokens_decoder()
        return next((x for x in self.encode(text)[:1] if x in added and added[x].special), None)

    def unreadable(self, text: str, settings: Mapping[str, Any]) -> list[str]:
        """The special tokens in `text` that `encode` would spell out as ordinary text."""
        return []


class SentencePiece:
    """It has the methods of `HuggingFace`."""

    def __init__(self, content: bytes) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2  # few models need it

        self.content, self._processor = content, SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(content)
        except (RuntimeError, ValueError):
            raise InvalidTokenizer(
                "tokenizer.model is not a SentencePiece model. Download it again, or give the model's tokenizer.json."
            ) from None
        proto = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined, unused-ignore]
        pieces, kinds = proto.pieces, proto.SentencePiece
        self._tokens = {x.piece: i for i, x in enumerate(pieces)}
        self._control = [x.piece for x in pieces if x.type == kinds.CONTROL]
        self._user_defined = [x.piece for x in pieces if x.type == kinds.USER_DEFINED]
        self.size = len(pieces)
        ends = {"bos_token": self._processor.bos_id(), "eos_token": self._processor.eos_id()}
        self.settings: dict[str, Any] = {name: pieces[x].piece for name, x in ends.items() if x >= 0}
        """What the model itself says, which tokenizer_config.json overrides."""

    def encode(self, text: str) -> list[int]:
        return list(self._processor.encode(text))

    def decode(self, tokens: list[int]) -> str:
        """A model may score more tokens than its tokenizer has."""
        return str(self._processor.decode([x for x in tokens if x < self.size]))

    def text_of(self, token: int) -> str:
        return str(self._processor.id_to_piece(token))

    def token_of(self, text: str) -> int | None:
        return self._tokens.get(text)

    def added_start(self, settings: Mapping[str, Any]) -> int | None:
        return self.token_of(settings["bos_token"]) if settings.get("add_bos_token", True) else None

    def leading_special(self, text: str) -> int | None:
        return self.token_of(max(filter(text.startswith, self._user_defined), key=len, default=""))

    def unreadable(self, text: str, settings: Mapping[str, Any]) -> list[str]:
        """SentencePiece never reads a control token from text, nor one that Hugging Face's files add to the model."""
        listed = settings.get("added_tokens_decoder")
        added = [x.get("content") for x in listed.values() if isinstance(x, dict)] if isinstance(listed, dict) else []
        special = [*self._control, *(x for x in added if isinstance(x, str) and x not in self._tokens)]
        return [x for x in special if x in text]
