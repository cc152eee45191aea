"""The options as the page offers them: what a model may be for, and a control for each option."""

import itertools
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args, get_origin

from jax2tflite.schemas.options import BASELINE_OPTIONS, GATE_OPTIONS, Options
from jax2tflite.schemas.problem import InvalidOption, Problem


class Purpose(NamedTuple):
    title: str
    description: str
    options: Mapping[str, str]


class Control(NamedTuple):
    name: str
    label: str
    description: str
    default: str
    choices: Mapping[str, str]
    """What each value is called. Empty where the value is typed."""
    needs: Mapping[str, tuple[str, ...]]
    """The control is offered only while each of these options has one of the listed values.

    `kind` stands for the kind of task, and `baseline` for whether there is one.
    """


PURPOSES = (
    Purpose("Phone CPU", "A `.tflite` for Android, iOS or a computer.", {}),
    Purpose("GPU", "Only ops that LiteRT's GPU accelerator takes and gets right.", {"target": "gpu"}),
    Purpose(
        "Microcontroller",
        "A C header for TFLite Micro, all in int8. It needs samples and fixed sizes.",
        {"target": "micro", "quantize": "int8", "quantize_io": "integer", "format": "c_header"},
    ),
    Purpose("Browser", "A `.tflite` for LiteRT.js, on WebGPU or WebAssembly. It needs fixed sizes.", {"target": "web"}),
    Purpose(
        "Chat",
        "For LiteRT-LM, with int8 weights. Drop its step function and its tokenizer's files.",
        {"format": "litertlm", "quantize": "int8_weights", "backend": "direct"},
    ),
)

LEADING, _OTHER = "Leading", "Other"
# Each option's label, by group. One that is not here is offered last, under its own name.
_GROUPS = {
    LEADING: {"quantize": "Quantization", "dims": "Fixed sizes"},
    "The file": {
        "format": "Format",
        "c_name": "Name in C",
        "target": "Runtime",
        "cpu_fallback": "Fall back to the CPU",
        "npu": "NPU",
        "npu_memory": "Its memory mode",
        "npu_compile": "Compile with Vela",
        "backend": "Back end",
        "state": "State",
        "gradient": "Gradient",
        "metadata": "Metadata",
        "roles": "Roles of inputs and outputs",
    },
    "MediaPipe Tasks": {
        "task": "Task",
        "image_mean": "Image mean",
        "image_std": "Image standard deviation",
        "sample_rate": "Sample rate",
    },
    "The numbers": {
        "numerics": "NaN and infinity",
        "float64": "64-bit floats",
        "optimize_for": "Optimize for",
        "quantize_io": "Inputs and outputs",
        "quantize_cache": "KV cache",
        "quantize_skip": "Layers left in float",
        "quantize_recipe": "Precisions by layer",
    },
    "The check against JAX": {
        "parity": "If the model differs",
        "rtol": "Relative tolerance",
        "atol": "Absolute tolerance",
        "min_snr": "Least signal to noise",
        "min_top1": "Least agreement",
        "max_kl": "Most KL divergence",
        "max_accuracy_drop": "Most loss of accuracy",
    },
    "Budgets": {
        "max_size": "Largest size",
        "max_memory": "Most memory",
        "oldest_runtime": "Oldest runtime",
        "max_slowdown": "Largest slowdown",
        "max_drift": "Largest drift",
        "allow_signature_change": "Allow another signature",
    },
}
_CHOICES = {
    "quantize": {
        "none": "keep the floats",
        "float16": "half the size",
        "int8_weights": "a quarter of the size",
        "int4_weights": "smallest, and least exact",
        "int8": "integer arithmetic",
        "int16x8": "finer than int8, and slow",
        "auto": "the smallest within your budget",
    },
    "parity": {"enforce": "fail the job", "report": "only say so", "off": "do not check"},
}
_YES_OR_NO = {"False": "no", "True": "yes"}
_ONLY_CONVERTING = (
    "format",
    "backend",
    "gradient",
    "metadata",
    "quantize_cache",
    "quantize_skip",
    "quantize_recipe",
    "optimize_for",
    "cpu_fallback",
    "c_name",
    "task",
    *("npu", "npu_memory", "npu_compile"),
)


def grouped(defaults: Options) -> dict[str, list[Control]]:
    labelled = {name for labels in _GROUPS.values() for name in labels}
    others = {name: name.replace("_", " ").capitalize() for name in Options.model_fields if name not in labelled}
    groups = {**_GROUPS, _OTHER: others}
    return {group: [_control(*each, defaults) for each in labels.items()] for group, labels in groups.items() if labels}


def _control(name: str, label: str, defaults: Options) -> Control:
    field, default, meanings = Options.model_fields[name], getattr(defaults, name), _CHOICES.get(name, {})
    choices = {value: f"{value}: {meanings[value]}" if value in meanings else value for value in _values(name)}
    return Control(
        name,
        label,
        field.description or "",
        "" if default is None else str(default),
        _YES_OR_NO if field.annotation is bool else choices,
        _needs(name),
    )


def _values(name: str) -> tuple[str, ...]:
    annotation = Options.model_fields[name].annotation
    return tuple(map(str, get_args(annotation))) if get_origin(annotation) is Literal else ()


def _needs(name: str) -> dict[str, tuple[str, ...]]:
    """Derived from `Options.inapplicable`, by trying each value of each other option while this one has an effect."""
    needs: dict[str, tuple[str, ...]] = {"baseline": ("True",)} if name in BASELINE_OPTIONS else {}
    if name not in GATE_OPTIONS:
        needs["kind"] = ("convert",) if name in _ONLY_CONVERTING else ("convert", "verify")
    choices = [(other, x) for other in Options.model_fields for x in _values(other)]
    changes = (each for count in (1, 2) for each in itertools.combinations(choices, count))
    changed = (Options().model_copy(update=dict(each)) for each in changes)
    effective = next(each for each in changed if name not in each.inapplicable)
    for other in Options.model_fields:
        values = _values(other)
        fitting = tuple(x for x in values if name not in effective.model_copy(update={other: x}).inapplicable)
        if 0 < len(fitting) < len(values):
            needs[other] = fitting
    return needs


def _options_at_fault(detail: str) -> list[str]:
    """The options that a refusal is about: those with an invalid value, or else all that it mentions."""
    invalid = [name for name in Options.model_fields if re.search(rf"\b{name}=(['\"]).*?\1 is not valid", detail)]
    return invalid or [name for name in Options.model_fields if re.search(rf"`{name}`|\b{name}=", detail)]


def fault(problem: Problem) -> dict[str, object]:
    """What the page's script needs to mark the fields and files at fault."""
    options = _options_at_fault(problem.detail) if problem.code == InvalidOption.code else []
    return {**problem.model_dump(include={"code", "detail", "files"}), "options": options}


def chosen(options: Mapping[str, object], defaults: Options) -> dict[str, object]:
    """The job's options that differ from the defaults."""
    return {name: value for name, value in options.items() if value != getattr(defaults, name, None)}
