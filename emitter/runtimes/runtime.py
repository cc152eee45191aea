"""What the parity check asks of a runtime."""

from collections.abc import Mapping
from typing import Literal, Protocol, Self

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array


class RunFailed(Exception):
    """The model failed to run. The message is a predicate about the model, such as "crashes the interpreter"."""

    def __init__(self, status: Literal["error", "crash", "hang", "inconclusive"], detail: str) -> None:
        super().__init__(detail)
        self.status = status

    @classmethod
    def error(cls, message: str) -> Self:
        return cls("error", f"does not run: {' '.join(message.split())[:300].rstrip('.')}")

    @classmethod
    def hang(cls, seconds: float) -> Self:
        return cls("hang", f"had not finished after {seconds:g} s")


class RuntimeMissing(Exception):
    """The runtime itself does not start, which says nothing about the model."""

    def __init__(self, reason: str, setting: str = "") -> None:
        super().__init__(reason)
        self.remedy = f"Correct or unset {setting}" if setting else "Install it again"


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def is_decisive(self) -> bool:
        """Whether its failures count towards the verdict."""

    @property
    def keeps_infinity(self) -> bool:
        """Whether its kernels keep infinity. If not, a sample with infinite values cannot fail the model."""

    @property
    def most_samples(self) -> int | None:
        """A limit on its samples, for a runtime that is slow or has the same kernels as another."""

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A signature's outputs, by name. Raises `RunFailed` or `RuntimeMissing`."""


class StatefulRuntime(Runtime, Protocol):
    """One that runs a model with variables, which last from one `run` to the next."""

    def reset(self) -> None:
        """Returns the variables to their initial values, in the way that an app on this runtime does."""
