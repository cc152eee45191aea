"""Writes the docs that are generated from the code: `make docs`."""

import importlib
import json
from collections import defaultdict
from pathlib import Path

from jax2tflite.emitter.lowering.refusals import REASONS
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.schemas import Report

_INTRODUCTION = """# Coverage

Generated from the lowering rules by `make docs`. Every op here converts on both back ends, with symbolic shapes
wherever JAX exports them. A composite that is not listed converts through its decomposition. Types are in
[numerics](numerics.md). `jax2tflite inspect` lists what would not convert in a given artifact.
"""


def coverage() -> str:
    families = defaultdict(list)
    for name, rule in sorted(RULES.items()):
        families[rule.function.__module__].append(f"`{name}`")
    lines = [_INTRODUCTION, "| Family | StableHLO ops, composites and custom calls |", "| --- | --- |"]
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
    return "\n".join([*lines, *(f"- {reason}" for reason in REASONS.values())])


if __name__ == "__main__":
    Path("docs/coverage.md").write_text(coverage() + "\n")
    Path("docs/report.schema.json").write_text(json.dumps(Report.model_json_schema(), indent=2) + "\n")
