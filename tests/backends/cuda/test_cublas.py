"""Our call of cuBLAS, against its documented meaning. cupy_calls.py holds it to CuPy's wrapper."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from gpugraph.backends.cuda.runtime import cublas
from tests.support import normal

TYPES = {0: np.float32, 1: np.float64, 2: np.float16}


def matrix(address, kind, leading, rows, columns):
    """By columns."""
    size = np.dtype(TYPES[kind]).itemsize
    memory = (ctypes.c_char * (size * (leading * (columns - 1) + rows))).from_address(address)
    return np.ndarray((rows, columns), TYPES[kind], memory, strides=(size, size * leading))


class Library:
    mode = 3

    def getMathMode(self, handle):
        return self.mode

    def setMathMode(self, handle, mode):
        self.mode = mode

    def gemmEx(self, handle, turn_a, turn_b, m, n, k, alpha, *rest):
        a, b, beta, c, (compute, _) = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10:]
        a = matrix(*a, k, m).T if turn_a else matrix(*a, m, k)
        b = matrix(*b, n, k).T if turn_b else matrix(*b, k, n)
        alpha, beta = (matrix(x, int(compute == 70), 1, 1, 1) for x in (alpha, beta))
        matrix(*c, m, n)[...] = alpha * (a.astype(np.float64) @ b) + beta * matrix(*c, m, n)
        self.used = compute, self.mode


def described(x):
    data = SimpleNamespace(ptr=x.ctypes.data)
    return SimpleNamespace(shape=x.shape, strides=x.strides, dtype=x.dtype, data=data)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 5, 7), (1, 5, 7), (3, 1, 7), (3, 5, 1)])
@pytest.mark.parametrize(
    ("dtype", "tf32", "compute"),
    [("float16", False, 68), ("float32", False, 68), ("float32", True, 77), ("float64", False, 70)],
)
def test_a_product_never_sums_in_a_narrower_type(dtype, tf32, compute, m, k, n, orders):
    a = np.asarray(normal(m, k), dtype, order=orders[0])
    b = np.asarray(normal(k, n, seed=1), dtype, order=orders[1])
    library, out = Library(), np.ones((m, n), dtype)
    cublas.multiply(library, 0, *map(described, (a, b, out)), tf32)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b, rtol=4 * np.finfo(dtype).eps)
    assert (library.used, library.mode) == ((compute, 16), 3)
