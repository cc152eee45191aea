"""Writes the docs that are generated from the code: `make docs`."""

import importlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax2tflite.emitter.lowering.refusals import REASONS
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.schemas import Options, Report
from jax2tflite.schemas.declarations import FORMATS, TARGETS
from jax2tflite.schemas.options import GATE_OPTIONS

_COVERAGE = """# Coverage

Generated from the lowering rules by `make docs`. Every op here converts on both back ends, with symbolic shapes
wherever JAX exports them. A composite that is not listed converts through its decomposition. Types are in
[numerics](numerics.md). `jax2tflite inspect` lists what would not convert in a given artifact.
"""

_OPTIONS = """# Options

Generated from the `Options` model by `make docs`. The command, the HTTP API, the registry hook and the Python API take
the same options. An option is refused if what it needs is not set, since it would have no effect.
"""

_SPELLINGS = """## How to write an option

| Where | Example |
| --- | --- |
| [Command line](command-line.md) | `--quantize int8 --min-snr 25` |
| [HTTP](http-api.md#requests) query or form field | `?quantize=int8&min_snr=25`, or `-F quantize=int8 -F min_snr=25` |
| [Registry](registry.md#what-is-read) tag | `tags={"jax2tflite.quantize": "int8", "jax2tflite.min_snr": "25"}` |
| [Python](python.md) keyword | `convert(f, x, quantize="int8", min_snr=25)` |
| [Project file](releases.md#the-project-file) key | `quantize = "int8"` and `min_snr = 25` |

- The setting `JAX2TFLITE_BACKEND` changes the default of `backend`.
- `--quantize-recipe` also takes the name of a JSON file.
- In Python, `dims`, `roles`, `metadata` and `quantize_recipe` also take a dict, `quantize_recipe` a `Path`, and
  `quantize_skip` a list. `None` means the default.
- Text, in an option or in a file, must be UTF-8. A byte-order mark is ignored.
"""

_GUIDES = {
    "models.md#back-ends": ["backend"],
    "parity.md": ["parity"],
    "numerics.md#nan-infinity-and-large-numbers": ["numerics"],
    "models.md#symbolic-dimensions": ["dims"],
    "models.md#roles": ["roles"],
    "state.md": ["state"],
    "language-models.md#the-cache": ["quantize_cache"],
    "numerics.md#types": ["float64"],
    "targets.md": ["target"],
    "targets.md#gpu": ["cpu_fallback"],
    "quantization.md": ["quantize"],
    "quantization.md#integer-inputs-and-outputs": ["quantize_io"],
    "quantization.md#when-a-model-loses-too-much": ["quantize_skip"],
    "quantization.md#faster-int4": ["optimize_for"],
    "quantization.md#a-precision-for-each-layer": ["quantize_recipe"],
    "quantization.md#parity": ["min_snr", "min_top1", "max_kl"],
    "quantization.md#labels": ["max_accuracy_drop"],
    "from-jax2tf.md": ["format"],
    "microcontroller.md#the-header": ["c_name"],
    "ethos-u.md": ["npu", "npu_memory", "npu_compile"],
    "models.md#several-signatures": ["gradient"],
    "models.md#metadata": ["metadata"],
    "mediapipe.md": ["task"],
    "mediapipe.md#images": ["image_mean", "image_std"],
    "mediapipe.md#audio": ["sample_rate"],
    "parity.md#tolerance": ["rtol", "atol"],
    "releases.md#the-gate": list(GATE_OPTIONS),
}


def coverage() -> str:
    families = defaultdict(list)
    for name, rule in sorted(RULES.items()):
        families[rule.function.__module__].append(f"`{name}`")
    lines = [_COVERAGE, "| Family | StableHLO ops, composites and custom calls |", "| --- | --- |"]
    for module, names in sorted(families.items()):
        summary = str(importlib.import_module(module).__doc__).splitlines()[0].split(". ")[0].rstrip(".")
        lines.append(f"| {summary} | {', '.join(names)} |")
    lines += [
        "",
        "## Refused",
        "",
        "Each is reported with its source line, as is any custom call not listed above.",
        "",
    ]
    return "\n".join([*lines, *(f"- {reason}" for reason in REASONS.values()), ""])


def options() -> str:
    fields = Options.model_json_schema()["properties"]
    guides = {name: page for page, names in _GUIDES.items() for name in names}
    variants = [Options(quantize="float16"), *(Options.parse({"format": name}) for name in FORMATS)]
    needs = {name: need for each in variants for name, need in each.inapplicable.items()}
    meanings = [
        (f"[`{name}`]({guides[name]})", _values(x), _code(x["default"]), needs.get(name, ""), x["description"])
        for name, x in fields.items()
    ]
    restrictions = [
        (f"`{kind}={name}`", "; ".join(f"`{option}`: {_code(*values)}" for option, values in each.accepts.items()))
        for kind, declarations in (("format", FORMATS), ("target", TARGETS))
        for name, each in declarations.items()
        if each.accepts
    ]
    spellings = [(_flags(name, x), _code(name), _code(f"jax2tflite.{name}")) for name, x in fields.items()]
    sections = [
        _OPTIONS,
        _table(("Option", "Values", "Default", "Needs", "What it does"), meanings),
        "## Restrictions of formats and targets\n",
        _table(("Format or target", "Accepts only these values"), restrictions),
        _SPELLINGS,
        _table(("Flag", "Query or form field, and Python keyword", "Registry tag"), spellings),
    ]
    return "\n".join(sections)


def _values(field: dict[str, Any]) -> str:
    """The values that a field's JSON schema allows."""
    match field.get("anyOf", [field])[0]:
        case {"enum": values}:
            return _code(*values)
        case {"type": "boolean"}:
            return _code(True, False)
        case {"minimum": low, "maximum": high}:
            return f"A number from {low} to {high}"
        case {"minimum": low}:
            return f"A number, at least {low}"
        case {"type": "number"}:
            return "A number"
        case {"maxLength": length}:
            return f"Text of up to {length:,} characters"
    return "Text"


def _flags(name: str, field: dict[str, Any]) -> str:
    flag = name.replace("_", "-")
    return _code(f"--{flag}", f"--no-{flag}") if field.get("type") == "boolean" else _code(f"--{flag}")


def _code(*values: str | bool | None) -> str:
    return ", ".join(f"`{x if isinstance(x, str) else json.dumps(x)}`" for x in values if x is not None)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def report_schema() -> str:
    return json.dumps(Report.model_json_schema(), indent=2) + "\n"


PAGES = {"coverage.md": coverage, "options.md": options, "report.schema.json": report_schema}


if __name__ == "__main__":
    for page, content in PAGES.items():
        Path("docs", page).write_bytes(content().encode())
