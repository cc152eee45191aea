import numpy as np

from tests.support import rand

DTYPES = (np.float32, np.complex64)


def matrix(*shape, dtype=np.float32):
    return rand(*shape) + 1j * rand(*shape, seed=1) if dtype == np.complex64 else rand(*shape)


def positive(*shape, dtype=np.float32):
    a = matrix(*shape, dtype=dtype)
    return a @ a.conj().mT + shape[-1] * np.eye(shape[-1], dtype=dtype)
