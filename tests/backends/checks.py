"""Running one kernel on a backend and on the NumPy reference, and comparing the two."""

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.cpu.reference import NumpyBackend
from gpugraph.backends.layout import Layout

REFERENCE = NumpyBackend()
FLOATS = ("float32", "float64", "float16")

#: The error allowed against float64, as a share of the largest expected value.
TOLERANCES = {"float16": 1e-3, "float32": 3e-6, "float64": 1e-13}


def sample(rng, shape, dtype="float32"):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.integers(-9 if dtype.kind == "i" else 0, 10, shape)).astype(dtype)


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def scattered(x):
    """The same values with gaps between them, and the first axis running backwards."""
    room = np.full([2 * n + 1 for n in x.shape], 99, x.dtype)
    view = room[tuple(slice(1, None, 2) for _ in x.shape)][::-1]
    view[...] = x
    return view


def shifted(x):
    """The same values and strides, one element off any alignment."""
    room = np.zeros(x.size + 1, x.dtype)
    view = np.ndarray(x.shape, x.dtype, room, x.itemsize, x.strides)
    view[...] = x
    return view


def upload(backend, x):
    """`x` on the backend, with its strides and its offset in the array that owns its memory."""
    owner = x
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner is x and x.flags.c_contiguous:
        return backend.from_host(x)
    offset = x.ctypes.data - owner.ctypes.data if x.size else 0
    memory = backend.from_host(owner.ravel(order="K"))
    return backend.view(memory, Layout(x.shape, x.strides, x.dtype, offset))


def map_arrays(function, value):
    if isinstance(value, np.ndarray):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_arrays(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def in_float64(value):
    return map_arrays(lambda x: x.astype(np.float64) if x.dtype.kind == "f" else x, value)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = TOLERANCES[actual.dtype.name] * scale
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance)


def check(backend, kernel, *args, exact=False, takes_out=True, same_layout=True):
    """Compare the values, dtype and layout of a kernel's result, with and without `out`."""
    model = getattr(REFERENCE, kernel)(*args)
    expected = model if exact else getattr(REFERENCE, kernel)(*in_float64(args))
    given = map_arrays(lambda x: upload(backend, x), args)
    order = layout.order_of(model)
    results = [getattr(backend, kernel)(*given)]
    if takes_out:
        out = backend.empty(model.shape, model.dtype, order)
        assert getattr(backend, kernel)(*given, out=out) is out
        results.append(out)
    for result in results:
        assert (result.shape, result.dtype) == (model.shape, model.dtype)
        assert layout.is_dense(result, order if same_layout else layout.order_of(result))
        (np.testing.assert_array_equal if exact else assert_close)(
            backend.to_host(result), expected
        )
