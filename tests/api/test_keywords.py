"""The types of the option keywords agree with `Options`."""

from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Union, Unpack, get_args, get_origin, get_type_hints

import pytest

import jax2tflite
from jax2tflite.api.keywords import OptionKeywords
from jax2tflite.api.tasks import Request
from jax2tflite.schemas.options import Options

KEYWORDS = get_type_hints(OptionKeywords)
# For each option that takes more than text in Python: the text, and the same value in each other type.
EQUIVALENTS = {
    "dims": ("b=1,t=2", {Mapping: {"b": 1, "t": 2}}),
    "roles": ("x=mask", {Mapping: {"x": "mask"}}),
    "quantize_skip": ("a,b", {list: ["a", "b"], tuple: ("a", "b")}),
    "quantize_recipe": ('{"a": "int4"}', {Mapping: {"a": "int4"}, Path: Path("recipe.json")}),
    "max_size": (1500, {str: "1.5 kB"}),
    "max_memory": (2 << 20, {str: "2MiB"}),
    "metadata": ('{"a": "b"}', {Mapping: {"a": "b"}}),
}


def alternatives(annotation):
    return set(get_args(annotation)) if get_origin(annotation) in (Union, UnionType) else {annotation}


@pytest.mark.parametrize("function", ["convert", "verify", "inspect", "compare"])
def test_each_function_takes_the_typed_keywords(function):
    assert get_type_hints(getattr(jax2tflite, function))["options"] == Unpack[OptionKeywords]


def test_each_option_is_a_keyword_of_its_type():
    assert list(KEYWORDS) == list(Options.model_fields)
    for name, field in Options.model_fields.items():
        typed, declared = alternatives(KEYWORDS[name]), alternatives(field.annotation) | {NoneType}
        assert declared <= typed, name
        assert {get_origin(x) or x for x in typed - declared} == set(EQUIVALENTS.get(name, ("", {}))[1]), name


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_each_other_type_means_the_same_as_the_text(name, tmp_path, monkeypatch):
    text, others = EQUIVALENTS[name]
    monkeypatch.chdir(tmp_path)
    Path("recipe.json").write_text(str(text))
    for value in others.values():
        request = Request({"quantize": "int8", name: value}, None, None)
        with request.storage:
            assert getattr(request.options, name) == text
