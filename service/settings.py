"""The service's settings: the environment's JAX2TFLITE_* variables. docs/deployment.md describes each."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    HttpUrl,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import NoDecode

from jax2tflite.execution.addresses import host_of
from jax2tflite.execution.settings import PREFIX, TaskSettings

_CALLBACK_SECRET = "`whsec_` and at least 24 bytes in base64, such as `whsec_$(openssl rand -base64 32)`"


def _split(text: Any) -> Any:
    return [item.strip() for item in text.split(",") if item.strip()] if isinstance(text, str) else text


def _host_names(entries: list[str]) -> list[str]:
    names = [host_of(entry) for entry in entries]
    if not all(re.fullmatch(r"\w[\w.-]*|[\da-f:]+", name) for name in names):
        raise ValueError("It takes whole host names with commas between them, such as convert.example,api")
    return names


class Settings(TaskSettings):
    data_dir: Path = Field(default_factory=lambda: Path.home() / ".local/share/jax2tflite")
    database_url: SecretStr | None = None
    storage_url: str | None = None

    tokens: Annotated[list[SecretStr], NoDecode, BeforeValidator(_split)] = Field([])
    allow_anonymous: bool = False
    allowed_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split), AfterValidator(_host_names)] = Field([])

    upload_bytes: PositiveInt = 16 << 30
    queue_length: PositiveInt = 1000
    concurrency: PositiveInt = 2
    retention_seconds: PositiveFloat = Field(7 * 24 * 3600, le=10**11)  # Dates end in the year 9999.
    drain_seconds: NonNegativeFloat = 25
    takeover_seconds: PositiveFloat = 20

    callback_prefixes: Annotated[list[HttpUrl], NoDecode, BeforeValidator(_split)] = Field([])
    callback_secret: SecretStr | None = None

    mlflow_url: HttpUrl | None = None
    mlflow_secret: SecretStr | None = None
    mlflow_token: SecretStr | None = None
    mlflow_catch_up_seconds: PositiveFloat = 60

    @property
    def callback_key(self) -> bytes:
        secret = self.callback_secret.get_secret_value() if self.callback_secret else ""
        try:
            return base64.b64decode(secret.strip().removeprefix("whsec_"), validate=True)
        except ValueError:
            raise ValueError(f"{PREFIX}CALLBACK_SECRET must be {_CALLBACK_SECRET}") from None

    @model_validator(mode="after")
    def _hooks_are_signed(self) -> Settings:
        if self.callback_prefixes and len(self.callback_key) < 24:
            raise ValueError(f"{PREFIX}CALLBACK_PREFIXES needs {PREFIX}CALLBACK_SECRET: {_CALLBACK_SECRET}")
        if bool(self.mlflow_url) != bool(self.mlflow_secret):
            raise ValueError(f"{PREFIX}MLFLOW_URL and {PREFIX}MLFLOW_SECRET go together")
        return self
