"""Random operands in awkward layouts, and comparison with the reference in float64."""

import contextlib
from unittest import mock

import numpy as np

from gpugraph.backends import cpu, layout
from gpugraph.backends.base import Epilogue, Window
from gpugraph.backends.cpu.reference import NumpyBackend

REFERENCE = NumpyBackend()
ANY_ORDER = object()
ACTIVATIONS = {
    None: (),
    "relu": (),
    "clip": (-0.5, 0.75),
    "leaky_relu": (0.125,),
    "hard_swish": (6.0, 6.0, 3.0),
    "swish": (1.5,),
    "sigmoid": (),
    "tanh": (),
    "gelu": (),
    "approximate_gelu": (),
}


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def normal(rng, shape, scale=1.0):
    return np.asarray(rng.standard_normal(shape) * scale, np.float32)


def scrambled(rng, x):
    """The same values in a random layout, with NaN in any gaps between them."""
    style = rng.integers(4)
    if style == 0 or x.ndim == 0:
        return x
    channels_last = x.ndim == 4 and rng.integers(2)
    order = layout.CHANNELS_LAST if channels_last else tuple(rng.permutation(x.ndim))
    steps = [pick(rng, (1, 1, 2, -1)) if style == 3 else 1 for _ in x.shape]
    shape = tuple(n * abs(step) for n, step in zip(x.shape, steps, strict=True))
    room = REFERENCE.empty(shape, x.dtype, order)
    room[...] = np.nan if x.dtype.kind == "f" else 1
    result = room[tuple(slice(None, None, step) for step in steps)]
    result[...] = x
    return result


def operand(rng, shape, scale=1.0):
    return scrambled(rng, normal(rng, shape, scale))


def random_window(rng, dilated=True):
    """A window, and the size of an image that it fits."""

    def pair(options):
        return pick(rng, options), pick(rng, options)

    size = pair((1, 2, 3, 3, 3, 5))
    dilation = pair((1, 1, 1, 2, 3)) if dilated else (1, 1)
    window = Window(size, pair((1, 1, 2, 3)), pair((0, 1, 2)), pair((0, 1, 2)), dilation)
    least = [max(1, d * (n - 1) + 1 - a - b) for n, _, a, b, d in zip(*window, strict=True)]
    return window, (least[0] + pick(rng, range(9)), least[1] + pick(rng, range(24)))


def random_epilogue(rng, shape, channels):
    activation = pick(rng, ACTIVATIONS)
    bias = operand(rng, (channels,)) if rng.integers(2) else None
    residual = operand(rng, shape) if rng.integers(2) else None
    affine = pick(rng, (None, None, (-0.75, 0.25)))
    return Epilogue(bias, residual, activation, ACTIVATIONS[activation], affine)


def widened(value):
    if isinstance(value, np.ndarray) and value.dtype == np.float32:
        return value.astype(np.float64)
    if isinstance(value, Epilogue):
        return Epilogue(*map(widened, value))
    return [widened(item) for item in value] if isinstance(value, list) else value


def assert_close(actual, expected, tolerance=1e-5):
    """Relative to the largest finite value. NaN and infinity must be in the same places."""
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


@contextlib.contextmanager
def numpy_forbidden(*kernels):
    """Fails if a call falls back, which would compare the reference with itself."""
    with contextlib.ExitStack() as stack:
        for kernel in kernels:
            refusal = AssertionError(f"{kernel} fell back to NumPy")
            stack.enter_context(mock.patch.object(NumpyBackend, kernel, side_effect=refusal))
        yield


def check(backend, kernel, *args, order=None, tolerance=1e-5):
    """Compare a native kernel with the reference, and with itself on other thread counts."""
    expected = getattr(REFERENCE, kernel)(*map(widened, args))
    results = []
    with numpy_forbidden(kernel):
        for threads in (1, 3):
            cpu.set_num_threads(threads)
            results.append(getattr(backend, kernel)(*args))
    assert results[0].dtype == np.float32
    assert layout.is_dense(results[0], layout.order_of(results[0]) if order is ANY_ORDER else order)
    assert_close(results[0], expected, tolerance)
    np.testing.assert_array_equal(*results)
    return results[0]
