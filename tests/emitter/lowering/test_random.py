import jax
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p

from tests.support import assert_matches, check, convert, export

# The counter's low word is about to carry, and so is its high word.
STATES = [np.uint32([1, 2**32 - 5, 2**32 - 2, high]) for high in (7, 2**32 - 1)]
ALGORITHMS = [lax.RandomAlgorithm.RNG_PHILOX, lax.RandomAlgorithm.RNG_THREE_FRY]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "uint32"), ((3, 5, 5), "uint32"), ((3, 2, 4), "uint8"), ((7,), "uint16"), ((0,), "uint32")],
)
def test_the_bits_and_the_next_state(algorithm, shape, dtype):
    check(lambda state: lax.rng_bit_generator(state, shape, dtype, algorithm), STATES[0], more=[STATES[1:]])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_64_bits(algorithm):
    with jax.enable_x64():
        check(lambda state: lax.rng_bit_generator(state, (3, 3), "uint64", algorithm), STATES[1].view(np.uint64))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_shape(algorithm):
    first, *more = ((STATES[1], np.zeros(shape, np.float32)) for shape in [(3, 4), (2, 6), (3, 5), (5, 3), (1, 1)])
    shapes = (None, "m, n")
    check(lambda state, x: lax.rng_bit_generator(state, x.shape, algorithm=algorithm), *first, more=more, shapes=shapes)


@pytest.mark.parametrize("kind", ["unsafe_rbg", "rbg"])
def test_rbg_keys(kind):
    def draw(data):
        return jax.random.bits(jax.random.split(jax.random.wrap_key_data(data, impl=kind))[1], (5,))

    check(draw, STATES[0], backend="tf" if kind == "rbg" else "direct")


def test_threefry_as_a_gpu_kernel():
    def kernel(*words):
        return jax.ffi.ffi_call("cu_threefry2x32_ffi", words[:2])(*words)

    words = list(np.random.default_rng(0).integers(0, 2**32, (4, 6), np.uint32))
    assert_matches(convert(export(kernel, *words))(*words), threefry2x32_p.bind(*words))
