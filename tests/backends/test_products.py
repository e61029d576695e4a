import numpy as np
import pytest

from gpugraph.backends.base import Epilogue, Window
from gpugraph.backends.formula import ACTIVATIONS
from tests.backends.checks import FLOATS, channels_last, check, sample, scattered, shifted

PARAMETERS = {"clip": (-1, 2.5), "leaky_relu": (0.1,), "swish": (1.5,), "hard_swish": (6, 6, 3)}


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (37, 21, 19), (1, 40, 1000), (0, 3, 2), (3, 0, 2), (5, 3, 0)]
)
def test_matmul_shapes(backend, rng, m, n, k):
    check(backend, "matmul", sample(rng, (m, k)), sample(rng, (k, n)))


@pytest.mark.parametrize("arrange", [np.asfortranarray, scattered, shifted])
def test_matmul_layouts(backend, rng, arrange):
    check(backend, "matmul", arrange(sample(rng, (20, 24))), arrange(sample(rng, (24, 12))))


@pytest.mark.parametrize("dtype", FLOATS)
def test_batched_matmul_with_a_shared_operand(backend, rng, dtype):
    a = sample(rng, (3, 13, 700), dtype)
    b = np.broadcast_to(sample(rng, (700, 8), dtype), (3, 700, 8))
    epilogue = Epilogue(sample(rng, 8, dtype), sample(rng, (3, 13, 8), dtype), "relu")
    check(backend, "matmul", a, b, epilogue)


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS))
def test_activations(backend, rng, activation):
    a, b = sample(rng, (9, 8)) / 2, sample(rng, (8, 12))
    a[0, 0] = np.nan
    bias, residual = scattered(sample(rng, 12)), sample(rng, (12, 9)).T
    check(
        backend,
        "matmul",
        a,
        b,
        Epilogue(bias, residual, activation, PARAMETERS.get(activation, ())),
    )


def check_convolution(backend, rng, shape, filters, window, groups, dtype="float32", arrange=None):
    """The forward pass with an epilogue, and both gradients."""
    arrange = arrange or channels_last
    x = arrange(sample(rng, shape, dtype))
    weight = sample(rng, (filters, shape[1] // groups, *window.size), dtype)
    dy = arrange(sample(rng, (shape[0], filters, *window.positions(shape[2:])), dtype))
    check(backend, "conv2d", x, weight, window, groups, Epilogue(sample(rng, filters, dtype), dy))
    check(backend, "conv2d_data_grad", dy, weight, window, groups, shape[2:])
    check(backend, "conv2d_weight_grad", x, dy, window, groups, takes_out=False, same_layout=False)


SAME = Window((3, 3), (1, 1), (1, 1), (1, 1))
UNEVEN = Window((3, 2), (2, 3), (2, 0), (1, 3), (2, 1))
#: The input's shape, the number of filters, the window and the number of groups.
CONVOLUTIONS = {
    "3x3": ((2, 8, 7, 9), 12, SAME, 1),
    "pointwise": ((2, 12, 5, 3), 8, Window((1, 1)), 1),
    "strided pointwise": ((2, 8, 7, 6), 4, Window((1, 1), (2, 2)), 1),
    "stem": ((2, 3, 17, 15), 8, Window((7, 7), (2, 2), (3, 3), (3, 3)), 1),
    "uneven": ((3, 5, 11, 10), 7, UNEVEN, 1),
    "dilation beside stride": (
        (1, 4, 23, 20),
        4,
        Window((4, 3), (3, 4), (1, 5), (2, 0), (2, 6)),
        1,
    ),
    "stride beyond the image": ((2, 4, 2, 3), 4, Window((2, 2), (5, 4), (3, 2), (4, 3)), 1),
    "deep": ((1, 128, 3, 3), 128, SAME, 1),
    "groups": ((2, 8, 6, 7), 16, UNEVEN, 2),
    "odd groups": ((2, 9, 6, 7), 6, SAME, 3),
    "channel multiplier": ((2, 3, 6, 7), 6, SAME, 3),
    "depthwise": ((2, 8, 9, 7), 8, SAME, 8),
    "large depthwise": ((2, 16, 33, 35), 16, SAME, 16),
    "strided depthwise": ((2, 32, 45, 49), 32, Window((5, 5), (2, 2), (2, 1), (2, 2)), 32),
    "uneven depthwise": ((2, 5, 11, 10), 5, UNEVEN, 5),
    "overpadded depthwise": ((1, 4, 4, 5), 4, Window((2, 3), (1, 1), (3, 0), (0, 6), (1, 2)), 4),
    "no images": ((0, 8, 7, 9), 12, SAME, 1),
    "no depthwise images": ((0, 8, 7, 9), 8, SAME, 8),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(backend, rng, name):
    check_convolution(backend, rng, *CONVOLUTIONS[name])


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("name", ["groups", "depthwise"])
def test_convolution_dtypes(backend, rng, name, dtype):
    check_convolution(backend, rng, *CONVOLUTIONS[name], dtype)


@pytest.mark.parametrize("arrange", [np.asarray, scattered, lambda x: shifted(channels_last(x))])
@pytest.mark.parametrize("name", ["3x3", "uneven", "depthwise"])
def test_convolution_layouts(backend, rng, name, arrange):
    check_convolution(backend, rng, *CONVOLUTIONS[name], arrange=arrange)


@pytest.mark.parametrize("groups", [1, 8])
def test_nan_reaches_only_the_windows_that_cover_it(backend, rng, groups):
    x = channels_last(sample(rng, (2, 8, 7, 9)))
    x[0, 7, 6, 8], x[1, 0, 0, 0] = np.nan, np.inf
    weight = sample(rng, (8, 8 // groups, 3, 3))
    check(backend, "conv2d", x, weight, SAME, groups, Epilogue(activation="relu"))
    check(backend, "conv2d_data_grad", x, weight, SAME, groups, (7, 9))
    dy = sample(rng, x.shape)
    check(backend, "conv2d_weight_grad", x, dy, SAME, groups, takes_out=False, same_layout=False)
