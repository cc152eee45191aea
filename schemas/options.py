"""What a user may ask of a conversion. Query parameters, form fields, flags and registry tags all come from here."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from jax2tflite.schemas import text
from jax2tflite.schemas.declarations import FORMATS, TARGETS, Declaration, FormatName, TargetName
from jax2tflite.schemas.inspection import Role
from jax2tflite.schemas.problem import InvalidOption

_PIN = r"\s*[A-Za-z_]\w*\s*=\s*[0-9]{1,9}\s*"
_NAME_AND_SIZE = r"(\w+)\s*=\s*([0-9]+)"
_ROLE = r"([^=,]+)=\s*(data|weight|mask|position|logits|state)(?:(?<=state)\s*:([^=,]+)|\s*)"
PROVENANCE_ENTRY = "jax2tflite"
_RESERVED_ENTRIES = ("", PROVENANCE_ENTRY, "min_runtime_version", "buffer_location", "TFLITE_METADATA")
_ENTRIES = TypeAdapter(dict[str, str])
Precision = Literal["int4", "int8", "float16", "float32"]
Accelerator = Literal[
    "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256", "ethos-u65-512",
    "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024", "ethos-u85-2048",
]  # fmt: skip
TaskName = Literal[
    "none",
    "image_classification",
    "image_embedding",
    "image_segmentation",
    "audio_classification",
    "text_classification",
    "text_embedding",
]
_RECIPE = TypeAdapter(dict[str, Precision])
_SIZE = r"(\d+(?:\.\d+)?)\s*(?:([kmg])(i?))?b?"
BASELINE_OPTIONS = ("max_slowdown", "max_drift", "allow_signature_change")
GATE_OPTIONS = ("max_size", "max_memory", "oldest_runtime", *BASELINE_OPTIONS)
WITHOUT_STATE = ("gradient", "task")
_DECLARED: dict[str, Mapping[str, Declaration]] = {"format": FORMATS, "target": TARGETS}


def _any_of(option: str, values: Sequence[str]) -> str:
    return f"{option}={' or '.join(filter(None, [', '.join(values[:-1]), values[-1]]))}"


def _refuse_conflicts(pairs: Sequence[tuple[str, object]]) -> None:
    first: dict[str, object] = {}
    for name, value in pairs:
        if first.setdefault(name, value) != value:
            raise ValueError(f"it gives {name} as both {first[name]} and {value}. Keep one")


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
        "fast",
        description="`strict` fuses less, rounds half types after each op, and keeps NaN and infinity on any runtime.",
    )
    dims: str | None = Field(
        None, pattern=rf"^{_PIN}(,{_PIN})*$", description="Pins symbolic dimensions, such as `b=1,t=128`."
    )
    roles: str | None = Field(
        None,
        max_length=1 << 16,
        description="Overrides the inferred roles of inputs and outputs, such as `h=state:new_h,scores=logits`. "
        "The roles are `data`, `weight`, `state`, `mask`, `position` and `logits`.",
    )
    state: Literal["external", "internal"] = Field(
        "external",
        description="`internal` keeps the function's state in the model's variables, and adds a `reset` signature. "
        "With `external`, the caller passes it back in.",
    )
    float64: Literal["refuse", "narrow"] = Field(
        "refuse", description="TFLite has no float64 arithmetic. `narrow` computes it in float32."
    )
    target: TargetName = Field(
        "portable",
        description="`portable` uses only what tflite-runtime 2.14 runs; `litert` needs a current LiteRT; "
        "`gpu` suits its GPU accelerator, `micro` TFLite Micro, `ethos_u` Arm's NPUs, and `web` LiteRT.js.",
    )
    cpu_fallback: bool = Field(
        False, description="With `target=gpu`, leave to the CPU what does not fit, instead of refusing it."
    )
    npu: Accelerator = Field("ethos-u55-128", description="With `target=ethos_u`, the NPU and its number of MAC units.")
    npu_memory: Literal["Shared_Sram", "Sram_Only", "Dedicated_Sram"] = Field(
        "Shared_Sram", description="With `target=ethos_u`, the board's memory mode, as Vela names it."
    )
    npu_compile: bool = Field(
        False, description="With `target=ethos_u`, return the file that Vela compiles, which runs only on the board."
    )
    quantize: Literal["none", "float16", "int8_weights", "int4_weights", "int8", "int16x8", "auto"] = Field(
        "none",
        description="How to quantize the model. `int8` and `int16x8` are calibrated on the samples. "
        "`auto` finds a precision for each layer that meets `min_snr` and the other budgets.",
    )
    optimize_for: Literal["size", "latency"] = Field(
        "size",
        description="With `latency`, int4 weights get a scale for each channel, which is faster than one for each "
        "block and loses more, and `auto` searches for the fastest model instead of the smallest.",
    )
    quantize_io: Literal["float", "integer"] = Field(
        "float", description="With `int8` or `int16x8`, the type of the inputs and outputs that are floats in JAX."
    )
    quantize_cache: Literal["int8", "float"] = Field(
        "int8", description="With `int8_weights` or `int4_weights`, the type of a chat model's KV cache on the CPU."
    )
    quantize_skip: str | None = Field(
        None, max_length=4096, description="Layers to leave in float, by parts of their JAX names: `Conv_0,head/*`."
    )
    quantize_recipe: str | None = Field(
        None, max_length=1 << 20, description='Precisions by layer, as JSON: `{"mlp": "int4", "head": "float16"}`.'
    )
    min_snr: float | None = Field(
        None, ge=-100, le=200, description="The signal-to-noise ratio, in dB, that a quantized model must keep."
    )
    min_top1: float | None = Field(
        None, ge=0, le=1, description="The share of top choices in which a quantized model must agree with JAX."
    )
    max_kl: float | None = Field(
        None, ge=0, description="The KL divergence from JAX's logits, in nats, that a quantized model may have."
    )
    max_accuracy_drop: float | None = Field(
        None,
        ge=0,
        le=1,
        description="How far a quantized model's accuracy on the samples' labels may fall below JAX's.",
    )
    format: FormatName = Field(
        "tflite",
        description="What to return. `saved_model` (a zip), `graph_def` and `tfjs` (a zip) are plain TF ops. "
        "`onnx` is for ONNX Runtime. `litertlm` is a chat model for LiteRT-LM, and needs `tokenizer`.",
    )
    c_name: str | None = Field(
        None,
        pattern=r"^[A-Za-z][A-Za-z0-9_]{0,62}$",
        description="With `format=c_header`, the C identifier that starts each name in it. The default is `model`.",
    )
    gradient: bool = Field(
        False, description="Add each artifact's gradient as a signature. It must be serialized with `vjp_order=1`."
    )
    metadata: str | None = Field(
        None, max_length=1 << 16, description='Metadata entries for the model, as JSON: `{"labels": "cat,dog"}`.'
    )
    task: TaskName = Field(
        "none", description="Write the standard TFLite metadata with which this MediaPipe task runs the model."
    )
    image_mean: float | None = Field(
        None, description="The function takes `(pixel - image_mean) / image_std`, for pixels from 0 to 255."
    )
    image_std: float | None = Field(
        None, gt=0, description="For inputs from 0 to 1 it is 255, with a mean of 0. For -1 to 1, both are 127.5."
    )
    sample_rate: int | None = Field(None, ge=1, le=10**7, description="Of the audio that the function takes, in Hz.")
    rtol: float | None = Field(None, ge=0, description="Relative tolerance of the parity check.")
    atol: float | None = Field(None, ge=0, description="Absolute tolerance of the parity check.")
    max_size: int | None = Field(None, ge=1, description="A budget for the model's size: bytes, or such as `70 MB`.")
    max_memory: int | None = Field(
        None, ge=1, description="A budget for the peak memory of its tensors, without weights, such as `256 KiB`."
    )
    oldest_runtime: str | None = Field(
        None,
        pattern=r"^[0-9]{1,4}\.[0-9]{1,4}(\.[0-9]{1,4})?$",
        description="The oldest release of TFLite that must have all the model's ops, such as `2.14`.",
    )
    max_slowdown: float | None = Field(
        None, ge=1, description="A budget for its latency, as a multiple of the baseline's: `1.1` allows 10% more."
    )
    max_drift: float | None = Field(
        None, ge=0, description="How far its outputs on the samples may be from the baseline's: `0.05` allows 5%."
    )
    allow_signature_change: bool = Field(
        False, description="Accept inputs and outputs that differ from the baseline's."
    )

    @field_validator("max_size", "max_memory", mode="before")
    @classmethod
    def _a_size_may_have_a_unit(cls, given: Any) -> Any:
        """Not pydantic's ByteSize, which reads `70,000` as 70."""
        if not isinstance(given, str | float | bool):
            return given
        if not (found := re.fullmatch(_SIZE, str(given).strip().lower())):
            raise ValueError("it takes a number of bytes, or a number and one of kB, MB, GB, KiB, MiB and GiB")
        return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " kmg".index(found[2] or " "))

    @field_validator("image_mean", "image_std", mode="before")
    @classmethod
    def _all_channels_share_one_number(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) or (isinstance(given, str) and given.count(",") > 1):
            raise ValueError(
                "MediaPipe takes one number for all channels. Normalize each channel in the function, as in "
                "`lambda image: f((image - mean) / std)`, and pass image_mean=0 and image_std=255"
            )
        return given

    @field_validator("oldest_runtime", mode="before")
    @classmethod
    def _a_release_is_text(cls, given: Any) -> Any:
        if isinstance(given, float):
            raise ValueError("put it in quotes, since as numbers 2.2 and 2.20 are the same")
        return given

    @field_validator("dims")
    @classmethod
    def _each_dimension_has_one_size(cls, given: str | None) -> str | None:
        _refuse_conflicts([(name, int(size)) for name, size in re.findall(_NAME_AND_SIZE, given or "")])
        return given

    @field_validator("roles")
    @classmethod
    def _roles_are_names_and_roles(cls, given: str | None) -> str | None:
        if wrong := [item for item in (given.split(",") if given else ()) if not re.fullmatch(_ROLE, item)]:
            raise ValueError(
                f"{wrong[0].strip()!r} is neither INPUT=state:OUTPUT nor NAME=ROLE, with one of the roles "
                "data, weight, state, mask, position and logits"
            )
        return given

    @field_validator("metadata")
    @classmethod
    def _metadata_is_names_and_texts(cls, given: str | None) -> str | None:
        try:
            names = _ENTRIES.validate_json(given or "{}")
        except ValidationError:
            raise ValueError('it takes a JSON object of strings, such as {"labels": "cat,dog"}') from None
        if taken := [name for name in names if name in _RESERVED_ENTRIES]:
            raise ValueError(f"the name {taken[0]!r} is reserved. Choose another")
        json.loads(given or "{}", object_pairs_hook=_refuse_conflicts)
        return given

    @field_validator("quantize_recipe")
    @classmethod
    def _the_recipe_is_names_and_precisions(cls, given: str | None) -> str | None:
        try:
            _RECIPE.validate_json(given or "{}")
        except ValidationError:
            raise ValueError(
                'it takes a JSON object such as {"mlp": "int4"}, with int4, int8, float16 or float32 for each name'
            ) from None
        json.loads(given or "{}", object_pairs_hook=_refuse_conflicts)
        return given

    @model_validator(mode="before")
    @classmethod
    def _a_format_may_have_one_backend(cls, given: Any) -> Any:
        declared = FORMATS.get(str(given.get("format"))) if isinstance(given, dict) else None
        return given | {"backend": declared.backend} if declared and declared.backend else given

    @model_validator(mode="after")
    def _the_format_and_the_target_accept_them(self) -> Options:
        for kind, declarations in _DECLARED.items():
            declared = declarations[name := getattr(self, kind)]
            if unmet := [option for option, values in declared.accepts.items() if getattr(self, option) not in values]:
                given = " and ".join(f"{option}={getattr(self, option)}" for option in unmet)
                remedy = " and ".join(_any_of(option, declared.accepts[option]) for option in unmet)
                raise ValueError(f"{kind}={name} {declared.restriction}, so it does not take {given}. Pass {remedy}.")
        return self

    @model_validator(mode="after")
    def _nothing_rules_out_variables(self) -> Options:
        if self.state == "internal" and (others := self.among(WITHOUT_STATE)):
            raise ValueError(f"`{others[0]}` is for models that keep no state, so it does not go with state=internal.")
        return self

    @property
    def inapplicable(self) -> dict[str, str]:
        """The options that have no effect with these values, each with what it needs. The page hides them."""
        is_quantized = self.quantize != "none"
        needs = {
            "optimize_for": (self.quantize in ("int4_weights", "auto"), "quantize=int4_weights or quantize=auto"),
            "quantize_io": (self.is_calibrated, "quantize=int8 or quantize=int16x8"),
            "quantize_cache": (
                self.may_quantize_cache,
                "format=litertlm for the CPU, with int8_weights or int4_weights",
            ),
            **dict.fromkeys(("quantize_skip", "quantize_recipe"), (is_quantized, "`quantize`")),
            **dict.fromkeys(("min_snr", "min_top1", "max_kl"), (is_quantized, "`quantize`")),
            "max_accuracy_drop": (is_quantized and not self.is_chat_model, "`quantize`, and samples with labels"),
            **dict.fromkeys(("rtol", "atol"), (not is_quantized, "quantize=none; `min_snr` takes its place")),
            **dict.fromkeys(("image_mean", "image_std"), (self.task.startswith("image"), "an image `task`")),
            "sample_rate": (self.task.startswith("audio"), "task=audio_classification"),
        }
        for kind, declarations in _DECLARED.items():
            for option in dict.fromkeys(option for each in declarations.values() for option in each.options):
                names = [name for name, each in declarations.items() if option in each.options]
                if needs.get(option, (True,))[0]:  # both a format and a target may be needed
                    needs[option] = (getattr(self, kind) in names, _any_of(kind, names))
        return {name: need for name, (is_met, need) in needs.items() if not is_met}

    @classmethod
    def inapplicable_with(cls, given: dict[str, Any]) -> dict[str, str]:
        """`inapplicable` for options that are not validated yet. An invalid value counts as the default."""
        invalid = {name for name, _ in cls.mistakes(given)}
        return cls.model_construct(**{name: x for name, x in given.items() if name not in invalid}).inapplicable

    @model_validator(mode="after")
    def _each_option_has_an_effect(self) -> Options:
        given = self.among(list(self.inapplicable))
        if inapplicable := [f"`{name}` has no effect without {self.inapplicable[name]}." for name in given]:
            raise ValueError(" ".join(inapplicable))
        return self

    @model_validator(mode="after")
    def _the_task_takes_the_types(self) -> Options:
        if self.task != "none" and self.quantize_io == "integer":
            raise ValueError(
                f"task={self.task} takes no int8 or int16 inputs and outputs. Leave `quantize_io` out: the layers "
                "still compute in integers."
            )
        return self

    def instead(self, option: str, *values: str) -> str | None:
        """For advice: the first of these values that the format and the target accept, as `option=value`.

        It also names the options that must then be left out. None if no value is accepted.
        """
        declared = [each[getattr(self, kind)] for kind, each in _DECLARED.items()]
        for value in values:
            if all(value in each.accepts.get(option, values) for each in declared):
                lost = self.model_copy(update={option: value}).inapplicable
                given = [f"`{name}`" for name in self.among(list(lost))]
                return f"{option}={value}" + (f" without {' and '.join(given)}" if given else "")
        return None

    def among(self, names: Sequence[str]) -> list[str]:
        """Those of the named options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != Options.model_fields[name].default]

    @property
    def declared_roles(self) -> list[tuple[str, Role, str]]:
        """Each port's name, its role, and its partner's name or an empty string."""
        return [(name.strip(), role, partner.strip()) for name, role, partner in re.findall(_ROLE, self.roles or "")]

    @property
    def is_chat_model(self) -> bool:
        return FORMATS[self.format].takes_tokenizer

    @property
    def may_quantize_cache(self) -> bool:
        return self.is_chat_model and not self.is_for_a_gpu and self.quantize in ("int8_weights", "int4_weights")

    @property
    def metadata_entries(self) -> dict[str, str]:
        return _ENTRIES.validate_json(self.metadata or "{}")

    @property
    def is_calibrated(self) -> bool:
        return self.quantize in ("int8", "int16x8")

    @property
    def takes_finite_inputs(self) -> bool:
        """Whether no float input can be NaN or infinite: it is quantized to an integer, or the format rules it out."""
        return self.is_calibrated or FORMATS[self.format].finite_inputs

    @property
    def keeps_nan(self) -> bool:
        """Whether the model is promised to give JAX's result on any input, NaN and infinity included."""
        by_default = TARGETS[self.target].keeps_nan and self.uses_tflite_kernels
        return self.numerics == "strict" or (by_default and not self.takes_finite_inputs)

    @property
    def is_for_a_gpu(self) -> bool:
        return TARGETS[self.target].needs_gpu

    @property
    def runs_on_a_gpu(self) -> bool:
        """Whether the parity check runs the model on a GPU."""
        return self.is_for_a_gpu and self.parity != "off"

    @property
    def uses_samples(self) -> bool:
        """Whether quantization is calibrated on the samples, if there are any."""
        return self.quantize not in ("none", "float16")

    @property
    def recipe(self) -> dict[str, Precision]:
        return _RECIPE.validate_json(self.quantize_recipe or "{}")

    @property
    def skipped_layers(self) -> list[str]:
        return [name.strip() for name in (self.quantize_skip or "").split(",") if name.strip()]

    @property
    def uses_tflite_kernels(self) -> bool:
        return FORMATS[self.format].uses_tflite_kernels

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Options:
        """Validate what a user wrote, naming every mistake at once."""
        given = {name: text.checked(x, f"`{name}`") if isinstance(x, str) else x for name, x in given.items()}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InvalidOption(" ".join(cls._explain(mistake) for mistake in error.errors())) from None

    @classmethod
    def mistakes(cls, given: dict[str, Any]) -> list[tuple[str | None, str]]:
        """Each mistake's option and message. A wrong combination has no one option."""
        try:
            cls.model_validate(given)
        except ValidationError as error:
            return [(str(x["loc"][0]) if x["loc"] else None, cls._explain(x)) for x in error.errors()]
        return []

    @classmethod
    def _explain(cls, mistake: Any) -> str:
        if not mistake["loc"]:
            return str(mistake["msg"]).removeprefix("Value error, ")
        name = mistake["loc"][0]
        if mistake["type"] == "extra_forbidden":
            return f"There is no option {name!r}. The options are {', '.join(cls.model_fields)}."
        reason = cls.model_fields[name].description if mistake["type"] == "string_pattern_mismatch" else mistake["msg"]
        return f"{name}={mistake['input']!r} is not valid: {str(reason).removeprefix('Value error, ').rstrip('.')}."

    @property
    def pinned(self) -> dict[str, int]:
        return {name: int(size) for name, size in re.findall(_NAME_AND_SIZE, self.dims or "")}
