"""Symbolic sizes mean what integer arithmetic means, and deep networks keep them short and cheap."""

import operator
import random

import jax
import numpy as np
import pytest

from jax2tflite.emitter.ir import dims, inequalities
from jax2tflite.emitter.ir.windows import Slide
from tests.support import check, rand

SIZES = dict(zip("mn", (x.ravel() for x in np.meshgrid(*[[*range(1, 41), 97, 256, 1001]] * 2))))
ON_ARRAYS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": np.maximum, "min": np.minimum}
m, n = map(dims.variable, "mn")


def drawn(rng, depth):
    """A random expression, and its value at each of SIZES by NumPy's arithmetic."""
    if not depth or rng.random() < 0.1:
        return rng.choice([(m, SIZES["m"]), (n, SIZES["n"]), (n, SIZES["n"]), (rng.randint(-9, 9),) * 2])
    (a, x), (b, y), k = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth)), rng.choice([-3, 2, 2, 3, 4, 5])
    return rng.choice([
        lambda: (a + b, x + y), lambda: (a - b, x - y), lambda: (a * k, x * k), lambda: (a + k, x + k),
        lambda: (a // k, x // k), lambda: (a // abs(k), x // abs(k)), lambda: (a % k, x % k), lambda: (a * b, x * y),
        lambda: (dims.maximum(a, b), np.maximum(x, y)), lambda: (dims.minimum(a, b), np.minimum(x, y)),
        lambda: (dims.maximum(a, k), np.maximum(x, k)), lambda: (a // m, x // SIZES["m"]),
        lambda: (a % dims.maximum(b, 1), x % np.maximum(y, 1)),
        lambda: (a // dims.maximum(b, 1), x // np.maximum(y, 1)),
    ])()  # fmt: skip


def test_random_expressions_keep_their_values_and_their_bounds_hold():
    rng = random.Random(0)
    for _ in range(1000):
        size, wanted = drawn(rng, 4)
        assert np.all(dims.evaluate(size, SIZES, ON_ARRAYS) == wanted), size
        assert np.all(dims.evaluate(str(size), SIZES, ON_ARRAYS) == wanted), size
        assert inequalities.least(size) <= np.min(wanted) and np.max(wanted) <= -inequalities.least(-size), size


@pytest.mark.parametrize(
    ("small", "large"),
    [
        (n // 2, dims.ceil_div(n, 2)),
        (n // 4 * 2, n // 2),
        (n, dims.ceil_div(n, 8) * 8),
        (n % 4, n),
        (n % m, m - 1),
        (n // m, n),
        (n, m * n),
        (0, (m - 1) // 2 * ((n - 1) // 2)),
        (dims.maximum(n - 3, 0), dims.maximum(n - 2, 0)),
        (dims.minimum(n, 8), dims.minimum(n + m, 9)),
    ],
    ids=str,
)
def test_proofs(small, large):
    assert dims.at_most(small, large) and not dims.at_most(large + 1, small)


def test_equal_sizes_have_one_form():
    assert -(-n // 2) == (n - 1) // 2 + 1 == dims.ceil_div(n, 2)
    assert (2 * n + 1) // 4 == n // 2 and n // 2 // 3 == n // 6 and (m * n + m) // (n + 1) == m


def test_a_chain_of_windows_is_one_division():
    length = n
    for taps, stride in ((10, 5), *[(3, 2)] * 4, (2, 2), (2, 2)):
        length = Slide(taps, stride).count(length)
    assert length == dims.maximum((n - 400) // 320 + 1, 0)


def test_the_work_of_a_proof_grows_slowly_with_the_nesting():
    """Sizes that do not collapse, since each layer reads its input's size twice."""

    def steps(layers):
        before, length = inequalities.least.cache_info().misses, dims.variable(f"length_of_{layers}")
        for _ in range(layers):
            length = Slide(3, 2).count(length + length % 3)
        return inequalities.least.cache_info().misses - before

    assert steps(40) < 3 * steps(20)


def test_many_strided_convolutions_of_any_length():
    def features(x):
        for seed, (taps, stride) in enumerate(((10, 5), *[(3, 2)] * 4, (2, 2))):
            x = jax.lax.conv(x, rand(2, 2, taps, seed=seed), [stride], "VALID")
        return x

    check(features, rand(1, 2, 240), more=[(rand(1, 2, 1001),)], shapes=["1, 2, n"], constraints=["n >= 240"])
