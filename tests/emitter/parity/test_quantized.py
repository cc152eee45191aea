"""Quantized models that are wrong in a part of their use must fail, and right ones must pass."""

import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from jax2tflite.emitter.frontend.loading import load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.parity.sizes import Range
from jax2tflite.emitter.quantize import calibration
from jax2tflite.reports.html import report_html
from jax2tflite.schemas import InvalidOption, InvalidSamples, Limits, Options
from tests.emitter.quantize.models import decibels, weight
from tests.support import Model, rand

X = rand(16, 8, 16)
W, OTHER = weight(16, 8), weight(16, 8, seed=1)
UNITS, RARE = np.float32([300] * 4 + [1] * 4), np.float32([0, 0, 0, -8, -9, -12, -14, -20])
INTEGER = {"quantize": "int8", "quantize_io": "integer"}
sigmoid = jax.nn.sigmoid


@pytest.fixture
def no_remedies(monkeypatch):
    monkeypatch.setattr("jax2tflite.emitter.pipeline.add_remedies", lambda *_: None)


def converted(bench, function, samples=X, shapes=None, **options):
    how = {"shapes": shapes} if shapes else {}
    return bench.export(function, samples[0], **how).convert(options=options, samples=[bench.npz(arr_0=samples)])


TWO_UNITS = {
    "boxes and scores": (lambda x: jnp.concatenate([640 * sigmoid(x @ W), sigmoid(x @ OTHER)], -1), 1, "8 to 15"),
    "one layer": (lambda x: (x @ W) * UNITS, 1, "4 to 7"),
    "folded into the weights": (lambda x: jax.nn.relu(x @ (W * UNITS) + UNITS), 1, "4 to 7"),
    "channels first": (lambda x: ((x @ W) * UNITS).T, 0, "4 to 7"),
    "interleaved": (lambda x: jnp.stack([500 * sigmoid(x @ W), sigmoid(x @ OTHER)], -1).reshape(8, 16), 1, "1, 3"),
    "rare scores": (lambda x: jnp.concatenate([640 * sigmoid(x @ W), sigmoid(x @ OTHER + RARE)], -1), 1, "8 to"),
    "a range of units": (lambda x: (x @ W) * np.geomspace(60, 1, 8, dtype=np.float32), 1, "7"),
    "in a second output": (lambda x: (x @ OTHER, sigmoid(x @ W) * UNITS), 1, "4 to 7"),
}


@pytest.mark.parametrize("kind", TWO_UNITS)
def test_channels_that_one_integer_tensor_cannot_hold_stop_the_model(bench, no_remedies, kind):
    function, axis, channels = TWO_UNITS[kind]
    report = converted(bench, function, **INTEGER)
    assert report.verdict == "fail"
    assert f"channels {channels}" in report.summary and f"of axis {axis}" in report.summary
    assert "Return two outputs" in report.summary


def test_one_sample_is_enough_for_channels_that_are_far_apart(bench, no_remedies):
    bench.export(TWO_UNITS["channels first"][0], X[0])
    assert "4 to 7 of axis 0" in bench.convert(options=INTEGER, samples=[bench.npz(x=X[0])]).summary


ONE_UNIT = {
    "softmax": lambda x: jax.nn.softmax(x @ W + RARE),
    "percentages": lambda x: 100 * jax.nn.softmax(x @ W + RARE).mean(0),
    "softmax on another axis": lambda x: jax.nn.softmax((x @ W + RARE).T, 0),
    "softmax in a loop": lambda x: jax.lax.map(lambda row: jax.nn.softmax(row @ W + RARE), jnp.tile(x, (20, 1))),
    "log-softmax": lambda x: jax.nn.log_softmax(x @ W + 12 * np.eye(8, dtype=np.float32)[0]),
    "logsumexp": lambda x: (y := x @ W + 12 * np.eye(8, dtype=np.float32)[0]) - jax.nn.logsumexp(y, -1, keepdims=True),
    "sigmoid": lambda x: sigmoid(x @ W + RARE),
    "silu": lambda x: jax.nn.silu(x @ W + RARE / 2),
    "relu": lambda x: jax.nn.relu(x @ W + RARE / 4),
    "pooled relu": lambda x: jax.nn.relu(x @ W + RARE / 4).mean(0),
    "dead and constant": lambda x: x @ (W * np.float32([1, 1, 1, 1, 1, 1e-9, 0, 0])) + np.float32([0] * 7 + [1e-3]),
    "two outputs": lambda x: (640 * sigmoid(x @ W), sigmoid(x @ OTHER + RARE)),
}


@pytest.mark.parametrize("kind", ONE_UNIT)
def test_channels_that_are_switched_off_do_not_stop_it(bench, no_remedies, kind):
    report = converted(bench, ONE_UNIT[kind], **INTEGER)
    assert report.verdict == "pass", report.summary


def test_a_sample_with_results_near_zero_is_measured_against_the_typical_size(bench, no_remedies):
    samples = X.copy()
    samples[3] /= 100
    assert converted(bench, lambda x: x @ W, samples, quantize="int8").verdict == "pass"
    samples[:2] = X[:2] * 1000  # a few huge samples are not typical, and their range drowns the rest
    assert converted(bench, lambda x: x @ W, samples, **INTEGER).verdict == "fail"


@pytest.mark.parametrize(
    ("shapes", "constraints", "given", "ends"),
    [
        ("t, 16", ["t <= 256"], (8, 16), [{"t": 1}, {"t": 256}]),
        ("t, 16", [], (8, 16), [{"t": 1}, {"t": 32}]),
        ("8*t, 16", ["t >= 2", "8*t <= 100"], (24, 16), [{"t": 2}, {"t": 12}]),
        ("t, 16", ["t <= 100", "mod(t, 8) == 0"], (16, 16), [{"t": 8}, {"t": 96}]),
        ("a, b", ["a + b <= 50"], (4, 4), [{"a": 1, "b": 1}, {"a": 49, "b": 1}, {"a": 1, "b": 49}]),
        ("a, b", ["a <= 50", "b >= a"], (4, 6), [{"a": 1, "b": 1}, {"a": 50, "b": 52}, {"a": 4, "b": 24}]),
    ],
)
def test_the_ends_of_the_range_of_sizes(bench, shapes, constraints, given, ends):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shapes, constraints=constraints), np.float32)
    artifact = bench.file(jax.export.export(jax.jit(lambda x: x + 1))(spec).serialize())
    with workspace():
        [entry] = load_entries(artifact, Options(), [], Limits(), lambda _: None)
        assert Range(entry, [{"x": rand(*given)}]).ends == ends


TABLE = jnp.asarray(rand(128, 16) * np.linspace(0.5, 6, 128, dtype=np.float32)[:, None])


@pytest.mark.parametrize("bound", [["t <= 128"], []])
def test_a_table_is_calibrated_and_checked_to_its_end(bench, no_remedies, monkeypatch, bound):
    def encode(x):
        t = x.shape[0]
        return (x + 0.7 * (TABLE[:t] if bound else TABLE.at[jnp.arange(t)].get(mode="clip"))) @ W

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 16", constraints=bound), np.float32)
    bench.artifact = bench.file(jax.export.export(jax.jit(encode))(spec).serialize())
    request = {"options": {"quantize": "int8"}, "samples": [bench.npz(x=X)]}
    assert bench.convert(**request).verdict == "pass"
    x = rand(128, 16)
    assert decibels(Model(bench.model.read_bytes())(x)[0], np.asarray(encode(x))) > 25

    uncalibrated = SimpleNamespace(Range=lambda entry, _: Range(entry, []))
    monkeypatch.setattr("jax2tflite.emitter.quantize.sizes", uncalibrated)
    report = bench.convert(**request)
    assert report.verdict == "fail" and "t=128" in report.summary


def test_labels_give_both_accuracies_and_a_budget_bounds_the_drop(bench, no_remedies):
    """int8 cannot tell the last sample's two scores apart, and the first one's label is not JAX's choice."""
    scores = np.float32([[1, 0]] * 4 + [[0.4, 0.4001]])
    bench.export(lambda x: x * 3, scores[:1])
    samples = [bench.npz(x=scores, labels=[1, 0, 0, -1, 1])]
    report = bench.convert(options={"quantize": "int8"}, samples=samples)
    assert report.verdict == "pass"
    assert "an accuracy of 50.0% on 4 labels, where JAX has 75.0%" in report.summary
    assert "50.0% on 4 labels" in report_html(report).partition('id="outputs"')[2]
    for budget, verdict in ((0.25, "pass"), (0.2, "fail")):
        report = bench.convert(options={"quantize": "int8", "max_accuracy_drop": budget}, samples=samples)
        assert report.verdict == verdict
    assert "raise `max_accuracy_drop`" in report.summary


def test_auto_keeps_within_the_accuracy_budget(bench):
    head, inputs = weight(64, 32), rand(8, 64, 64)
    samples = [bench.export(lambda x: x @ head, inputs[0]).npz(x=inputs, labels=(inputs @ head).argmax(-1))]
    for budget, precision in ((0.5, "int4"), (0.04, "int8")):
        options = {"quantize": "auto", "max_accuracy_drop": budget, "min_top1": 0}
        report = bench.convert(options=options, samples=samples)
        assert (report.verdict, *report.quantization.recipe.values()) == ("pass", precision)


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({}, "needs labels"),
        ({"labels": np.zeros(8)}, "could be for several outputs"),
        ({"labels_a": np.eye(8)}, r"needs \[8\]"),
        ({"labels_a": np.arange(1, 9)}, "numbers of classes"),
        ({"labels_a": np.array(["cat"] * 8)}, "numbers of classes"),
        ({"labels_b": np.zeros(8)}, "two or more scores"),
    ],
)
def test_bad_labels_are_refused(bench, arrays, complaint):
    bench.export(lambda x: {"a": x @ W, "b": x[:, :1]}, X[0])
    with pytest.raises(InvalidSamples, match=complaint):
        bench.convert(options={"quantize": "int8", "max_accuracy_drop": 0}, samples=[bench.npz(x=X[0], **arrays)])


def test_only_a_remedy_that_passes_is_suggested(bench):
    options = {"quantize": "int4_weights", "min_snr": 55}
    layers = [weight(64, 64, seed=seed) for seed in range(5)]
    report = converted(
        bench, lambda x: functools.reduce(lambda h, w: jnp.tanh(h @ w), layers, jnp.tile(x, 4)), **options
    )
    tried = [(x.options["quantize"], x.passed) for x in report.quantization.remedies if "quantize" in x.options]
    assert tried == [("int8_weights", False), ("float16", True)]
    assert re.search(r"Converted with quantize=float16 .*passes. It also fails with .*int8_weights", report.summary)


def test_a_bad_layer_name_is_refused_before_calibration(bench, monkeypatch):
    monkeypatch.delattr(calibration.Observer, "run")
    with pytest.raises(InvalidOption, match="no part of any op"):
        converted(bench, lambda x: x @ W, quantize="int8", quantize_skip="nothing")


def test_a_stream_goes_on_from_another_signature(bench, no_remedies):
    """The samples of `decode` have no cache, so its range can only come from `prefill`."""
    keys = weight(16, 16)

    def decode(token, cache):
        return {"y": (token * cache.mean(0)) @ W, "cache": jnp.concatenate([cache[1:], token @ keys])}

    prefill = bench.export(lambda prompt: {"cache": 4 * prompt @ keys}, X[0]).artifact
    artifacts = {"prefill": prefill, "decode": bench.export(decode, X[0, :1], X[0]).artifact}
    samples = [bench.npz(prompt=X), bench.npz(token=X[:, :1], cache=0 * X)]
    report = bench.convert(artifacts, options=INTEGER, samples=samples)
    assert report.verdict == "pass", report.summary
    assert any("the stream after prefill" in check.sample for check in report.checks)
    runner = Interpreter(str(bench.model)).get_signature_runner
    ends = [
        runner("prefill").get_output_details(),
        runner("decode").get_input_details(),
        runner("decode").get_output_details(),
    ]
    assert len({each["cache"]["quantization"] for each in ends}) == 1
