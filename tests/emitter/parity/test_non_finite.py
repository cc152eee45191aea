"""What the check's NaN probes stop, and what they must let through."""

import jax
import jax.numpy as jnp
import pytest

import jax2tflite
from tests.support import rand

FIRST, SECOND = rand(64, 64) / 8, rand(64, 32) / 8


def report_of(function, x, **options):
    return jax2tflite.convert(function, x, backend="direct", parity="report", **options).report


@pytest.mark.parametrize("quantize", ["int8_weights", "int8"])
def test_a_quantized_model_that_tests_for_nan_is_right_or_stopped(quantize):
    options = {"quantize": quantize, "samples": [(rand(4, 64, seed=i),) for i in range(8)]}
    late = report_of(lambda x: jnp.nan_to_num(jax.nn.relu(x @ FIRST) @ SECOND, nan=1), rand(4, 64), **options)
    assert (late.verdict, late.culprit.cause) == ("fail", "non_finite") and "before the first layer" in late.summary
    early = report_of(lambda x: jax.nn.relu(jnp.nan_to_num(x) @ FIRST) @ SECOND, rand(4, 64), **options)
    assert early.verdict == "pass" and "a missing value" in [check.sample for check in early.checks]


def test_the_tests_inside_jaxs_own_functions_are_not_the_programs():
    def function(x):
        scores = jnp.sort(jax.nn.softplus(x @ FIRST)) - jax.nn.logsumexp(x @ SECOND, -1, keepdims=True)
        return jnp.where(scores > -9, scores, 0)

    report = report_of(function, rand(4, 64), quantize="int8_weights")
    assert report.verdict == "pass" and "probe" not in [check.origin for check in report.checks]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.sigmoid(jax.image.resize(x, (8, 128), "linear")),
        lambda x: (x.astype(jnp.float16) @ FIRST.astype(jnp.float16)) ** 2 @ SECOND.astype(jnp.float16),
        lambda x: jnp.sin(1e7 * x.round()),
    ],
    ids=["infinity in a resize", "float16 that overflows", "large angles"],
)
def test_a_right_model_passes(function):
    assert report_of(function, rand(4, 64)).verdict == "pass"
