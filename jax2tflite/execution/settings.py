"""The JAX2TFLITE_* environment variables that apply to one task."""

from typing import Any, Literal, Self

from pydantic import PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import Options

PREFIX = "JAX2TFLITE_"


class Misconfigured(Exception):
    """The program cannot start as it is set up. The message says what to change."""


def _explain(error: Any) -> str:
    name = f"{PREFIX}{'_'.join(map(str, error['loc'])).upper()}: " if error["loc"] else ""
    return f"{name}{error['msg'].removeprefix('Value error, ')}."


class TaskSettings(BaseSettings):
    """The settings that apply to one task, in the service, the command and the Python API."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, env_nested_delimiter="_", env_nested_max_split=1, frozen=True
    )

    backend: Literal["tf", "direct"] = Options().backend
    job_seconds: PositiveInt = 1800
    memory_bytes: PositiveInt = 16 << 30
    limit: Limits = Limits()

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the environment. A flag that was given overrides it."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            raise Misconfigured(" ".join(map(_explain, error.errors()))) from None

    def options(self, given: dict[str, Any]) -> Options:
        return Options.parse({"backend": self.backend, **given})
