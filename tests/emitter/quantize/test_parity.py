import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite.emitter.parity.fidelity import Fidelity, divergence, shortfall, snr
from jax2tflite.emitter.runtimes import OLD_RUNTIME
from jax2tflite.emitter.tflite.kernels import KERNELS
from jax2tflite.reports.html import report_html
from jax2tflite.reports.text import evidence
from tests.emitter.quantize.models import Subject, cnn, language_model
from tests.service.harness import needs
from tests.support import rand


@pytest.mark.parametrize(
    ("subject", "mode"), [(cnn, "int8_weights"), (language_model, "int8"), (language_model, "int16x8")]
)
def test_the_old_runtime_agrees(subject, mode):
    needs(os.environ.get(OLD_RUNTIME), f"tflite-runtime 2.14: set {OLD_RUNTIME}")
    _, report = subject().convert(quantize=mode, parity="report")
    assert report.verdict == "pass", report.summary
    assert {x.runtime for x in report.checks if x.status == "pass"} == {
        "xnnpack",
        "builtin",
        "compiled_model",
        "tflite_runtime",
    }


def every_integer_op(x, keep):
    """But for those of `cnn`."""
    y = x * 0.7 + 0.2
    window = (1, 2, 2, 1)
    return {
        "arithmetic": (x * y[..., :1] + x, x - y[:, :1], jnp.maximum(x, y[:1] * 2)),
        "activations": [f(x) for f in (jnp.tanh, jax.nn.sigmoid, jax.nn.softmax, jax.nn.relu, jax.nn.hard_swish)],
        "gelu": jax.nn.gelu(x),
        "reductions": (y.mean((1, 2)), y.mean(-1), y.sum(2)),
        "moves": (x.transpose(3, 1, 0, 2), x[:, 1:3], x[:, ::2], jnp.concatenate([x, y], 1), x[:, np.int32([3, 0, 1])]),
        "pads": (jnp.pad(x, 1), jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)), constant_values=1.5)),
        "choice": jnp.where(keep, x, y[..., :1]),
        "products": (x @ y.mT, x @ rand(6, 5), jnp.einsum("bhwc,bhcd->bhwd", x, rand(2, 4, 6, 3))),
        "pool": jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID"),
        "resizes": [jax.image.resize(x, (2, 8, 8, 6), method) for method in ("linear", "nearest")],
    }


@pytest.mark.parametrize(("mode", "target"), [("int8", "portable"), ("int16x8", "portable"), ("int8", "micro")])
def test_every_integer_op_is_right_on_every_runtime(mode, target):
    subject = Subject(every_integer_op, (rand(2, 4, 4, 6), rand(2, 4, 4, 6, seed=1) > 0))
    _, report = subject.convert(quantize=mode, target=target, parity="report", min_snr=24)
    assert report.verdict == "pass", report.summary
    in_float = {each.op for each in report.quantization.float_ops}
    assert len({kernel.name for kernel in KERNELS if kernel.integer} & set(report.model.ops) - in_float) >= 18


def test_int4_is_as_good_without_xnnpack():
    _, report = cnn().convert(quantize="int4_weights", parity="report")
    ratios = {check.runtime: check.outputs[0].snr for check in report.checks}
    assert report.verdict == "pass", report.summary
    assert ratios["builtin"] == pytest.approx(ratios["xnnpack"], abs=1)


def test_the_layer_that_loses_most_is_named_and_leaving_it_out_helps():
    first, fragile, last = rand(64, 64) / 8, rand(64, 64, seed=1) / 8, rand(64, 16) / 8
    first[:, 0], fragile[0] = 0, 300  # a weight that meets only zeros sets the scale of all others

    def function(x):
        x = jax.nn.relu(x @ first)
        x = jax.nn.relu(x @ fragile)
        return x @ last

    subject = Subject(function, (rand(16, 64),))
    _, report = subject.convert([], quantize="int8_weights", parity="report")
    worst, *others = report.quantization.losses
    assert (report.verdict, report.culprit.cause) == ("fail", "quantization")
    assert (worst.source.file, worst.source.line) == (__file__, function.__code__.co_firstlineno + 2)
    assert worst.snr < 3
    assert [each.snr > 35 for each in others] == [True, True]
    assert "`min_snr` is 20" in report.summary
    assert f"Converted with quantize_skip={worst.layer} (" in report.summary
    assert worst.source.name in evidence(report)
    assert worst.source.name in report_html(report)

    _, report = subject.convert([], quantize="int8_weights", parity="report", quantize_skip=worst.layer)
    assert report.verdict == "pass", report.summary
    assert list(report.quantization.recipe.values()) == ["int8", "float32", "int8"]


def test_labels_are_counted_over_all_samples():
    """int8 cannot tell the last sample's two scores apart."""
    scores = [np.float32([1, 0])] * 4 + [np.float32([0.4, 0.4001])]
    subject = Subject(lambda x: (x * 3).argmax(), *((x,) for x in scores))
    _, report = subject.convert(quantize="int8", parity="report")
    assert report.verdict == "fail"
    assert "80.0% of its top choices" in report.summary
    _, report = subject.convert(quantize="int8", parity="report", min_top1=0.8)
    assert report.verdict == "pass"


@pytest.mark.parametrize(
    ("got", "want", "decibels"),
    [
        ([1.1, -0.9], [1, -1], 19.9),
        ([1, 2], [1, 2], 200),
        ([0, 0], [0, 0], 200),
        ([1, 0], [0, 0], -200),
        ([np.nan, 1], [1, 1], -200),
        ([1.1, -1e9], [1, -1e9], 19.9),
        ([1, 1], [1, -1e9], -0.1),
        ([1, -3e38, np.nan], [1, -np.inf, np.nan], 200),
        ([1, 5], [1, np.nan], -200),
    ],
)
def test_the_ratio(got, want, decibels):
    assert snr(np.float32(got), np.float32(want)) == pytest.approx(decibels, abs=0.11)


def test_a_near_tie_may_go_either_way_and_a_clear_choice_may_not():
    want = np.float32([[10, 9.99, 0], [10, 7, 0]])
    assert Fidelity(20, 0.9)("y", np.float32([[9.99, 10, 0], [10, 7, 0]]), want).passed
    swapped = Fidelity(15, 0.9)("y", np.float32([[10, 9.99, 0], [8.4, 8.6, 0]]), want)
    assert (swapped.passed, swapped.top1, swapped.snr > 15) == (False, 0.5, True)


def test_scores_that_differ_by_less_than_the_noise_have_no_top_choice():
    want = 4 + rand(50, 8) * np.float32(0.002)
    result = Fidelity(20, 0.9)("y", want + rand(50, 8, seed=1) * np.float32(0.004), want)
    assert (result.passed, round(result.snr)) == (True, 60)
    shifted = rand(50, 8) - 100
    assert not Fidelity(20, 0.9)("y", shifted + rand(50, 8, seed=1) * 3, shifted).passed


def test_the_divergence_of_logits_and_of_probabilities():
    want, got = np.float32([[0.5, 0.5, 0]]), np.float32([[0.25, 0.75, 0]])
    logits = [np.log(x + 1e-30) + shift for x, shift in ((got, 7), (want, 0))]
    assert [divergence(got, want), divergence(*logits)] == pytest.approx([0.5 * np.log(4 / 3)] * 2, rel=1e-3)
    judge = Fidelity(-10, 0.9, max_kl=0.1, logits=["logits"])
    assert "`max_kl` is 0.1" in shortfall(judge("logits", got, want))
    assert judge("cache", got, want).kl is None


def test_the_samples_held_out_do_not_shape_the_model_and_are_checked():
    samples = [(rand(4, 8, seed=seed),) for seed in range(8)]
    subject = Subject(lambda x: x @ rand(8, 8), *samples)
    model, report = subject.model(quantize="int8", parity="report")
    unseen = report.quantization.held_out["serving_default"]
    seen = [each for number, each in enumerate(samples, 1) if f"sample {number}" not in unseen]
    assert len(seen) == 6
    assert {check.sample for check in report.checks} >= set(unseen)
    np.testing.assert_array_equal(subject.model(samples=seen, quantize="int8")[0](*samples[0]), model(*samples[0]))


def test_a_model_with_nothing_quantized_says_so():
    _, report = Subject(lambda x: x @ rand(8, 8), (rand(2, 8),)).convert(quantize="int8_weights")
    assert report.notes == [
        "Nothing was quantized, so this is the float model. Of its largest layer: It is too small to gain by it."
    ]
