"""Each platform and release calls the solvers in its own way. All must give what today's JAX gives on a CPU."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.lowering.linalg.old_calls import programs
from tests.emitter.lowering.linalg.samples import matrix, positive
from tests.support import assert_matches, check, convert, export, rand

ARGUMENTS = [rand(*shape) for shape in programs.SHAPES]


@pytest.mark.parametrize("name", ["factors", "spectra", "forms"])
def test_the_calls_of_jax_0_4(name):
    model = convert(Path(programs.__file__).with_name(f"{name}.jaxexport").read_bytes())
    assert_matches(model(*ARGUMENTS), jax.jit(getattr(programs, name))(*ARGUMENTS))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_factors_for_an_accelerator(platform):
    check(programs.factors, *ARGUMENTS, platforms=[platform], shapes=("b, 9, 9", "b, 9, 11"))


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_spectra_for_a_gpu(platform):
    check(programs.spectra, *ARGUMENTS, platforms=[platform])


@pytest.mark.parametrize("algorithm", [lax.linalg.SvdAlgorithm.QR, lax.linalg.SvdAlgorithm.JACOBI])
def test_cudas_complex_svd_of_a_wide_matrix(algorithm):
    def rebuilt(a):
        u, values, vh = lax.linalg.svd(a, full_matrices=False, algorithm=algorithm)
        return u * values @ vh

    a = matrix(9, 11, dtype=np.complex64)
    assert_matches(convert(export(rebuilt, a, platforms=["cuda"]))(a), a)


def test_tridiagonal_matrices_for_cuda():
    def uses(a, b):
        return lax.linalg.tridiagonal(a), lax.linalg.tridiagonal_solve(a[0], a.diagonal(), a[1], b)

    check(uses, positive(10, 10), rand(10, 2), platforms=["cuda"])


def test_eigh_and_svd_for_a_tpu():
    def uses(a):
        vectors, values = lax.linalg.eigh(a)
        return abs(vectors), values, jnp.linalg.pinv(a[:, :9])

    check(uses, positive(10, 10), platforms=["tpu"])
