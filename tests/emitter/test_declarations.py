"""Formats and targets are declarations, which the rest of the code reads and never names."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from jax2tflite.schemas import InvalidOption, Options
from jax2tflite.schemas.declarations import FORMATS, TARGETS

ROOT = Path(__file__).parents[2]
DECLARED = {"formats": FORMATS, "targets": TARGETS}


@pytest.mark.parametrize("kind", DECLARED)
def test_each_folder_is_a_value_of_the_option_and_names_real_options(kind):
    assert {path.parent.name for path in ROOT.glob(f"emitter/{kind}/*/declaration.toml")} == set(DECLARED[kind])
    fields = Options.model_json_schema()["properties"]
    for declared in DECLARED[kind].values():
        assert set(declared.options) <= set(fields)
        for option, values in declared.accepts.items():
            assert values and set(values) <= set(fields[option]["enum"])


@pytest.mark.parametrize("kind", DECLARED)
def test_no_code_outside_their_package_compares_with_their_names(kind):
    found = []
    for path in (x for top in ("emitter", "schemas") for x in (ROOT / top).rglob("*.py") if kind not in x.parts):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and kind[:-1] in ast.unparse(node):
                names = [x.value for x in ast.walk(node) if isinstance(x, ast.Constant)]
                found += [f"{path}:{node.lineno}" for name in names if name in DECLARED[kind]]
    assert not found


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"target": "web", "quantize": "int8", "quantize_io": "integer"}, "no int8 tensors.*Pass quantize_io=float."),
        ({"target": "gpu", "quantize": "auto"}, "Pass quantize=none, float16, int8_weights, int4_weights or int8."),
        ({"target": "web", "cpu_fallback": True}, "no effect without target=gpu."),
        ({"format": "tfjs", "metadata": "{}"}, "no effect without format=tflite, onnx, c_header or litertlm."),
    ],
)
def test_a_refusal_says_what_is_accepted(given, message):
    with pytest.raises(InvalidOption, match=message):
        Options.parse(given)


def test_options_are_refused_without_loading_the_compiler():
    script = """
import sys
from jax2tflite.schemas import InvalidOption, Options
try:
    Options.parse({"target": "micro", "quantize": "float16"})
except InvalidOption:
    print(sorted({"numpy", "jax", "tensorflow", "jax2tflite.emitter"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("given", "values", "advice"),
    [
        ({"quantize": "int8"}, ("int8_weights", "none"), "quantize=int8_weights"),
        ({"quantize": "int8", "target": "micro"}, ("int8_weights", "none"), "quantize=none"),
        ({"quantize": "int8", "quantize_io": "integer"}, ("none",), "quantize=none without `quantize_io`"),
        ({"quantize": "int8", "target": "gpu"}, ("int16x8", "auto"), None),
    ],
)
def test_advice_names_only_what_the_target_accepts(given, values, advice):
    assert Options(**given).instead("quantize", *values) == advice


@pytest.mark.parametrize(
    "given",
    [{"dims": "b=4, b=5"}, {"metadata": '{"b": "4", "b": "5"}'}, {"quantize_recipe": '{"b": "int4", "b": "int8"}'}],
)
def test_a_name_with_two_values_is_refused(given):
    with pytest.raises(InvalidOption, match="gives b as both"):
        Options.parse({"quantize": "int8", **given})
