"""The text that a language model is calibrated and checked on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jax2tflite.files.texts import read_text_samples
from jax2tflite.files.tokenizer import Tokenizer
from jax2tflite.schemas import InvalidSamples, Origin

WINDOW = 128
_BUILT_IN = Path(__file__).with_name("passages.txt")
_FEWEST_TOKENS = 8
_MOST_WINDOWS, _CHECKED, _CHECKED_TOKENS, _IN_A_CHAT = 128, 4, 56, 4


@dataclasses.dataclass(frozen=True)
class Passage:
    """The `opening` goes through prefill, and each token of the `rest` is predicted."""

    opening: list[str]
    """In two parts, of which the last is one token."""
    rest: str
    tokens: list[int]
    given: int
    """How many of the tokens are the opening's."""


class Text:
    """The text in windows. A few, spread evenly, are for the check, and the others are for calibration."""

    def __init__(self, paths: Sequence[Path], tokenizer: Tokenizer, most_tokens: int) -> None:
        self.origin: Origin = "user" if paths else "generated"
        self._tokenizer, tokens = tokenizer, tokenizer.encode(read_text_samples(paths or [_BUILT_IN]))
        if len(tokens) < _FEWEST_TOKENS:
            raise InvalidSamples(f"The samples hold {len(tokens)} tokens of text. Send some pages, or leave them out.")
        self.window = min(WINDOW, most_tokens, len(tokens))
        windows = [tokens[i : i + self.window] for i in range(0, len(tokens) - self.window + 1, self.window)]
        checked = _spread(len(windows), _CHECKED)
        length = max(min(_CHECKED_TOKENS, most_tokens - 8), 2)
        self.passages = [self._passage(windows[i][:length], most_tokens) for i in checked]
        self._first_window, self._most_tokens = windows[checked[0]], most_tokens
        self.is_held_out = len(windows) >= 3 * _CHECKED
        others = [x for i, x in enumerate(windows) if i not in checked or not self.is_held_out]
        self._windows = [others[i] for i in _spread(len(others), _MOST_WINDOWS)]

    def calibration_rows(self, length: int) -> list[list[int]]:
        """Rows of this many tokens. Some are the answer in a chat, so that the template's tokens are seen too."""
        tokenizer, rows = self._tokenizer, []
        stream = [token for window in self._windows for token in window]
        for number, at in enumerate(range(0, len(stream), length), 1):
            before = tokenizer.prompt("Go on.") if tokenizer.chats and not number % _IN_A_CHAT else tokenizer.begun([])
            rows.append(np.resize(before[: length // 2] + stream[at : at + length], length).tolist())
        return rows

    def lengthen_first_opening(self, count: int) -> None:
        """Puts text before the first passage, so that its opening has about `count` tokens, or as many as fit."""
        encode, decode, passage = self._tokenizer.encode, self._tokenizer.decode, self.passages[0]
        room = min(count - passage.given, self._most_tokens - len(passage.tokens) - _FEWEST_TOKENS)
        lead = np.resize(np.roll(self._first_window, -_CHECKED_TOKENS), max(room, 0)).tolist()
        while lead and len(encode(decode(lead))) > room:
            lead.pop()
        start, last = decode(lead) + passage.opening[0], passage.opening[1]
        first = self._tokenizer.begun(encode(start) + encode(last))
        self.passages[0] = Passage([start, last], passage.rest, first + passage.tokens[passage.given :], len(first))

    def _passage(self, window: list[int], most_tokens: int) -> Passage:
        """LiteRT-LM takes text, so the tokens are those of the parts, each by itself."""
        encode, decode = self._tokenizer.encode, self._tokenizer.decode
        cuts = range(len(window) // 4, len(window) - 1)
        cut = next((at for at in cuts if len(encode(decode([window[at]]))) == 1), None)
        last, cut = ("a", cuts.start) if cut is None else (decode([window[cut]]), cut)
        start, rest = decode(window[:cut]) or "a", decode(window[cut + 1 :]) or "a"
        first = self._tokenizer.begun(encode(start) + encode(last))
        while rest[1:] and len(first + encode(rest)) >= most_tokens - 1:
            rest = rest[:-1]
        return Passage([start, last], rest, first + encode(rest), len(first))


def _spread(count: int, most: int) -> list[int]:
    return sorted({int((i + 0.5) * count / most) for i in range(most)})
