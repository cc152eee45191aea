"""What a user may ask of a conversion. Query parameters, form fields, flags and registry tags all come from here."""

from __future__ import annotations

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from schemas.problem import InvalidOption

_PIN = r"\s*[A-Za-z_]\w*\s*=\s*[0-9]{1,9}\s*"


class Options(BaseModel):
    """Every field is a scalar, so that it can be written as `name=text`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    backend: Literal["tf", "direct"] = Field(
        "tf", description="`tf` goes through TF ops and the TFLite converter; `direct` writes the flatbuffer itself."
    )
    parity: Literal["enforce", "report", "off"] = Field(
        "enforce", description="`enforce` makes any verdict but `pass` an error; `report` only records it."
    )
    numerics: Literal["fast", "strict"] = Field(
        "fast", description="`strict` adds the guards that make NaN and infinity propagate as in JAX."
    )
    dims: str | None = Field(
        None, pattern=rf"^{_PIN}(,{_PIN})*$", description="Pins symbolic dimensions, such as `b=1,t=128`."
    )
    float64: Literal["refuse", "narrow"] = Field(
        "refuse", description="TFLite has no float64 arithmetic. `narrow` computes it in float32."
    )
    target: Literal["portable", "litert"] = Field(
        "portable", description="`portable` keeps to what tflite-runtime 2.14 runs; `litert` needs a current LiteRT."
    )
    quantize: Literal["none"] = Field("none", description="How to quantize the model.")
    format: Literal["tflite", "saved_model", "graph_def", "tfjs"] = Field(
        "tflite", description="What to return. `saved_model` (a zip), `graph_def` and `tfjs` (a zip) are plain TF ops."
    )
    rtol: float | None = Field(None, ge=0, description="Relative tolerance of the parity check.")
    atol: float | None = Field(None, ge=0, description="Absolute tolerance of the parity check.")

    @model_validator(mode="after")
    def _plain_tensorflow_is_not_tflite(self) -> Options:
        needed = {"backend": "tf", "quantize": "none", "target": "portable"}
        unmet = [name for name, value in needed.items() if getattr(self, name) != value]
        if self.is_plain_tensorflow and unmet:
            given = " and ".join(f"{name}={getattr(self, name)}" for name in unmet)
            remedy = " and ".join(f"{name}={needed[name]}" for name in unmet)
            raise ValueError(f"format={self.format} is plain TensorFlow, and {given} is for TFLite. Pass {remedy}.")
        return self

    @property
    def is_plain_tensorflow(self) -> bool:
        return self.format in ("saved_model", "graph_def", "tfjs")

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Options:
        """Validate what a user wrote, naming every mistake at once."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InvalidOption(" ".join(cls._explain(mistake) for mistake in error.errors())) from None

    @classmethod
    def _explain(cls, mistake: Any) -> str:
        if not mistake["loc"]:
            return str(mistake["msg"]).removeprefix("Value error, ")
        name = mistake["loc"][0]
        if mistake["type"] == "extra_forbidden":
            return f"There is no option {name!r}. The options are {', '.join(cls.model_fields)}."
        reason = cls.model_fields[name].description if mistake["type"] == "string_pattern_mismatch" else mistake["msg"]
        return f"{name}={mistake['input']!r} is not valid: {str(reason).rstrip('.')}."

    @property
    def pinned(self) -> dict[str, int]:
        return {name: int(size) for name, size in re.findall(r"(\w+)\s*=\s*([0-9]+)", self.dims or "")}
