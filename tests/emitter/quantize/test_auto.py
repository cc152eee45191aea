"""Precisions by layer: found by `auto`, or given as a recipe."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest

from jax2tflite.emitter.quantize import calibration
from jax2tflite.emitter.reporting import Stopwatch
from jax2tflite.reports.html import report_html
from jax2tflite.schemas.problem import InvalidOption, InvalidSamples
from tests.emitter.quantize.models import Subject, conv, weight
from tests.support import rand


@functools.cache
def subject():
    """Its side branches count for little, and so tolerate the coarsest weights."""

    def classify(image):
        with jax.named_scope("side"):
            x = image + conv(image, weight(1, 1, 64, 64)) / 50
            x += jnp.einsum("bhwc,cd->bhwd", jnp.tanh(x), weight(64, 64, seed=1)) / 50
        with jax.named_scope("head"):
            return {"logits": 3 * jnp.tanh(x @ weight(64, 64, seed=2)) @ weight(64, 32, seed=3)}

    return Subject(classify, *((rand(1, 4, 4, 64, seed=seed),) for seed in range(8)))


def weights(model):
    return [bytes(x.data) for x in model.unpacked.buffers if x.data is not None and len(x.data) > 1000]


def test_the_layers_that_tolerate_it_go_to_int4_and_the_recipe_replays():
    model, report = subject().model(quantize="auto", max_kl=0.002, parity="report")
    found = report.quantization
    assert report.verdict == "pass", report.summary
    assert "KL divergence" in report.summary
    assert list(found.recipe.values()) == ["int4", "int4", "int8", "int8"]
    (chosen,) = (each for each in found.tried if each.chosen)
    assert (chosen.size, chosen.meets) == (report.model.size, True)
    assert not any(each.meets for each in found.tried if each.size < chosen.size)
    assert len(found.held_out["serving_default"]) == 2
    assert report_html(report).count("dB, KL") == len(found.tried) > 2

    again, replayed = subject().model(quantize="auto", quantize_recipe=found.recipe_json)
    assert (weights(again), replayed.quantization.tried) == (weights(model), [])


def test_for_latency_only_layers_on_few_rows_go_to_int4():
    def classify(x):
        return jnp.tanh(x @ weight(64, 64)).mean(0, keepdims=True) @ weight(64, 32, seed=1)

    source = Subject(classify, *((rand(16, 64, seed=seed),) for seed in range(8)))
    budget = {"quantize": "auto", "min_snr": 10, "min_top1": 0}
    recipes = [
        list(source.convert(**budget, optimize_for=x)[1].quantization.recipe.values()) for x in ("size", "latency")
    ]
    assert recipes == [["int4", "int4"], ["int8", "int4"]]


def test_a_tight_budget_takes_wider_layers_and_the_users_own_choice_holds():
    _, report = subject().model(quantize="auto", min_snr=50, quantize_recipe='{"side/*#2": "float32"}', parity="report")
    assert report.verdict == "pass", report.summary
    assert list(report.quantization.recipe.values()) == ["int8", "float32", "float16", "float16"]


@pytest.mark.parametrize("mode", ["int4_weights", "int8"])
def test_a_recipe_overrides_any_mode_and_its_last_entry_holds(mode):
    recipe = json.dumps({"*": "int8", "head": "float16", "head/dot_general#2": "int4"})
    model, report = subject().model(quantize=mode, quantize_recipe=recipe)
    assert list(report.quantization.recipe.values()) == ["int8", "int8", "float16", "int4"]
    assert subject().snr(model) > 18


def test_a_small_first_layer_and_a_small_head_get_more_bits_unless_a_recipe_says_otherwise():
    def classify(patches):
        x = jnp.tanh(jnp.tanh(patches @ weight(32, 32)) @ weight(32, 512)) @ weight(512, 256)
        return jnp.tanh(x).mean(0) @ weight(256, 32)

    def precisions(**options):
        return list(Subject(classify, (rand(16, 32),)).convert(**options)[1].quantization.recipe.values())

    assert precisions(quantize="int4_weights") == ["float16", "int4", "int4", "int8"]
    assert precisions(quantize="int8_weights") == ["float16", "int8", "int8", "int8"]
    assert precisions(quantize="int4_weights", quantize_recipe='{"*": "int4"}') == ["int4"] * 4


def test_what_auto_and_recipes_refuse():
    with pytest.raises(InvalidSamples, match=r"has only one\. A sample is one call"):
        subject().convert(subject().samples[:1] * 3, quantize="auto")
    with pytest.raises(InvalidOption, match=r"`quantize_recipe` names 'head#3'.*head/dot_general#2"):
        subject().convert(quantize="int8_weights", quantize_recipe='{"head#3": "int8"}')


def test_a_long_run_says_how_far_it_is(monkeypatch):
    told, clock = [], iter([0, 1, 3, 3, 4])
    monkeypatch.setattr(calibration.time, "monotonic", lambda: next(clock))
    tell = calibration.throttled(stage := Stopwatch(told.append), "quantize")
    for number in (1, 2, 3):
        tell(f"sample {number}")
    monkeypatch.undo()
    assert (told, list(stage.seconds())) == (["quantize: sample 2"], ["quantize"])


def test_samples_that_are_nearly_alike_stay_on_one_side():
    samples = [(rand(1, 4, 4, 64, seed=i % 5) + rand(1, 4, 4, 64, seed=100 + i) / 20,) for i in range(20)]
    _, report = subject().convert(samples, quantize="auto", parity="report")
    numbers = [int(name.split()[-1]) for name in report.quantization.held_out["serving_default"]]
    assert (len(numbers), len({number % 5 for number in numbers})) == (8, 2)
