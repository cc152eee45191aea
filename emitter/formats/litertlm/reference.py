"""JAX's logits for a text: the user's own function, in one shape, so that it is compiled once."""

from collections.abc import Sequence

import numpy as np

from jax2tflite.emitter.formats.litertlm.contract import Step, Steps
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.parity.reference import Reference
from jax2tflite.emitter.parity.samples import Sample, as_port, shape_at

_AT_ONCE = 16


class Reader:
    """Raises `NotRunnable` where JAX's results cannot be had."""

    def __init__(self, steps: Steps, most: int, seconds: float, singly: bool = False) -> None:
        """For texts of up to `most` tokens. A call of several tokens, padded, takes little longer than one of one."""
        self._step, self._width = steps.decode, 1
        if not singly and (dims.is_symbolic(steps.context) or most + _AT_ONCE <= steps.context):
            for step in (x for x in steps.prefills if x.entry.artifact is steps.decode.entry.artifact):
                if _scores_each(step) and not step.entry.constraints.violated(_sizes(step, _AT_ONCE, most + _AT_ONCE)):
                    self._step, self._width = step, _AT_ONCE
        self._sizes = _sizes(self._step, self._width, most + self._width * (self._width > 1))
        self._reference = Reference(self._step.entry, seconds)

    def logits(self, tokens: Sequence[int]) -> Array:
        """After each of the tokens, from an empty cache."""
        self._position = 0
        self._cache = {x.name: np.zeros(shape_at(x, self._sizes), x.dtype) for x, _ in self._step.caches}
        return np.concatenate([self._read(tokens[at : at + self._width]) for at in range(0, len(tokens), self._width)])

    def answer(self, prompt: Sequence[int], stops: Sequence[int], most: int) -> list[int]:
        rows, tokens = self.logits(prompt), list[int]()
        while len(tokens) < most and (token := int(rows[-1].argmax())) not in stops:
            tokens.append(token)
            rows = self._read([token])
        return tokens

    def _read(self, tokens: Sequence[int]) -> Array:
        step, positions = self._step, self._position + np.arange(self._width)
        given = {step.tokens: np.array(tokens)} | dict.fromkeys(step.positions, positions)
        given |= dict.fromkeys(step.starts, positions[:1])
        if step.mask:
            rows = np.prod(shape_at(step.mask, self._sizes)) // self._width
            given[step.mask] = np.arange(rows) <= positions[:, None]
        inputs = {port.name: as_port(np.resize(x, shape_at(port, self._sizes)), port) for port, x in given.items()}
        results = self._reference.run(Sample("text", "user", inputs | self._cache, self._sizes)).results
        self._cache = {port.name: results[returned.position] for port, returned in step.caches}
        self._position += len(tokens)
        assert step.logits
        return np.asarray(results[step.logits.position], np.float32).reshape(self._width, -1)[: len(tokens)]


def _scores_each(step: Step) -> bool:
    return dims.is_symbolic(step.length) and step.logits is not None and step.length in step.logits.shape


def _sizes(step: Step, length: int, rows: int) -> dict[str, int]:
    return {str(size): n for size, n in ((step.length, length), (step.free_context, rows)) if dims.is_symbolic(size)}
