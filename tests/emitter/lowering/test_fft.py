import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import BACKENDS, check, convert, export, rand


def signal(*shape):
    return rand(*shape) + 1j * rand(*shape, seed=1)


def all_four(x, axes=(-1,)):
    lengths = [x.shape[axis] for axis in axes]
    real = jnp.fft.rfftn(x.real, axes=axes), jnp.fft.irfftn(x, lengths, axes)
    return jnp.fft.fftn(x, axes=axes), jnp.fft.ifftn(x, axes=axes), *real


# By definition, split once and twice, a small prime, and a multiple of a large one.
@pytest.mark.parametrize("length", [1, 6, 65, 8192, 127, 2 * 131])
def test_any_length(length):
    check(all_four, signal(2, length), tol=1e-5)


@pytest.mark.parametrize("shape", [(2, 5, 6), (3, 70, 4, 3)])
def test_several_axes(shape):
    check(lambda x: all_four(x, range(1, x.ndim)), signal(*shape), tol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_batch(backend):
    more = [(signal(1, 1, 90),), (signal(3, 5, 90),)]
    check(all_four, signal(2, 3, 90), more=more, shapes=("b, t, 90",), backend=backend, tol=1e-5)


def test_an_empty_batch():
    check(all_four, signal(0, 8))


@pytest.mark.parametrize("length", [6, 400])
def test_the_real_bins_of_a_real_signal_have_an_exact_phase(length):
    x = rand(16, length)
    (spectrum,) = convert(export(jnp.fft.rfft, x))(x)
    np.testing.assert_array_equal(np.angle(spectrum[:, [0, -1]]), np.angle(np.asarray(jnp.fft.rfft(x)[:, [0, -1]])))


@pytest.mark.parametrize("length", [2**17, 20011])
def test_a_long_signal_needs_no_long_table_and_no_loop(length):
    model = check(jnp.fft.rfft, rand(length), tol=1e-5)
    assert len(model.content) < 300_000
    assert "WHILE" not in model.counts
