"""What the parity check asks of a runtime."""

from collections.abc import Mapping
from typing import Literal, Protocol

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array


class RunFailed(Exception):
    """The message is a clause about the model, such as "crashes the interpreter"."""

    def __init__(self, status: Literal["error", "crash", "hang", "inconclusive"], detail: str) -> None:
        super().__init__(detail)
        self.status = status


class RuntimeMissing(Exception):
    """The runtime itself does not start, which says nothing about the model."""


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def is_decisive(self) -> bool:
        """If not, its failures only advise."""

    @property
    def keeps_infinity(self) -> bool:
        """If not, a case that holds infinity cannot be held against the model."""

    @property
    def most_samples(self) -> int | None:
        """For one that is slow, or that has the kernels of another."""

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A signature's outputs, by name. Raises `RunFailed` or `RuntimeMissing`."""
