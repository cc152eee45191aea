import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays

from jax2tflite.emitter.parity.comparison import compare

f32 = np.float32


def judged(got, want, rtol=1e-3, atol=None, finite_only=False):
    return compare("y", np.asarray(got), np.asarray(want), rtol, atol, finite_only)


def test_the_measures():
    result = judged(f32([[3, 0], [0, 4.5]]), f32([[3, 0], [0, 4]]))
    assert (result.passed, result.outside, result.elements) == (False, 1, 4)
    assert (result.max_abs_error, result.max_rel_error, result.passing_rtol) == (0.5, 0.125, 0.0667)
    assert result.cosine == pytest.approx(27 / 5 / np.hypot(3, 4.5))
    assert result.worst.model_dump() == {"index": [1, 1], "got": "4.5", "want": "4.0"}


@pytest.mark.parametrize(
    ("got", "want", "options", "passed"),
    [
        (f32([10, 0.009]), f32([10, 0]), {}, True),
        (f32([10, 0.011]), f32([10, 0]), {}, False),
        (f32([-3e38, 1.1]), f32([-3e38, 1]), {}, False),
        (f32([np.nan, np.inf, 1]), f32([np.nan, np.inf, 1]), {}, True),
        (f32([np.nan]), f32([1]), {"rtol": 1e9}, False),
        (f32([1]), f32([np.nan]), {}, False),
        (f32([-np.inf]), f32([np.inf]), {}, False),
        (f32([0, 1]), f32([np.nan, 1]), {"finite_only": True}, True),
        (f32([0, np.nan]), f32([np.nan, 1]), {"finite_only": True}, False),
        (f32([0]), f32([1e-40]), {}, True),
        (f32([1.5]), f32([1]), {"rtol": 0, "atol": 0.5}, True),
        (np.complex64([1 + 1j]), np.complex64([1 - 1j]), {}, False),
        (np.int32([1001]), np.int32([1000]), {"rtol": 0.1}, False),
        (np.uint8([0]), np.uint8([1]), {"atol": 1}, True),
        (np.uint8([0]), np.uint8([255]), {"atol": 1}, False),
        (np.int64([2**62 + 1]), np.int64([2**62]), {}, False),
        (np.bool_(True), np.bool_(False), {}, False),
        (np.zeros((0, 2), f32), np.zeros((0, 2), f32), {}, True),
        (f32([1, 1]), f32([[1, 1]]), {}, False),
        (np.int64([1]), np.int32([1]), {}, False),
    ],
)
def test_verdicts(got, want, options, passed):
    result = judged(got, want, **options)
    assert result.passed == passed
    assert type(result).model_validate_json(result.model_dump_json()) == result


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(*2 * [arrays(f32, 4, elements=st.floats(-(2.0**30), 2.0**30, width=32))])
def test_the_tolerances_that_would_pass_do(got, want):
    result = judged(got, want)
    assert judged(got, want, rtol=0, atol=result.max_abs_error).passed
    assert result.passing_rtol is None or judged(got, want, rtol=result.passing_rtol).passed
