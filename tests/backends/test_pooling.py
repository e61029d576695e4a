import numpy as np
import pytest

from gpugraph.backends.base import Window
from tests.backends.checks import channels_last, check, sample, scattered

WINDOWS = {
    "overlapping": Window((3, 3), (2, 2), (1, 1), (1, 1)),
    "tiling": Window((2, 2), (2, 2)),
    "with gaps": Window((2, 1), (3, 4), (1, 0), (0, 0)),
    "wholly in the padding": Window((2, 3), (2, 1), (2, 0), (3, 4)),
    "global": Window((9, 7)),
}


def check_pooling(backend, rng, x, window):
    image = x.shape[2:]
    dy = sample(rng, (*x.shape[:2], *window.positions(image)), x.dtype)
    if not x.flags.c_contiguous:
        dy = channels_last(dy)
    values = scattered(sample(rng, x.shape, x.dtype))
    check(backend, "max_pool", x, window, exact=True)
    check(backend, "max_pool_pick", x, values, window, exact=True, takes_out=False)
    check(backend, "max_pool_grad", x, dy, window, takes_out=False)
    for exclusive in (False, True):
        check(backend, "avg_pool", x, window, exclusive)
        check(backend, "avg_pool_grad", dy, window, exclusive, image, takes_out=False)


@pytest.mark.parametrize("arrange", [channels_last, np.asarray, scattered])
@pytest.mark.parametrize("name", WINDOWS)
def test_pooling_with_ties_and_nan(backend, rng, name, arrange):
    x = sample(rng, (2, 8, 9, 7), "int8").astype(np.float32)
    x[0, 0], x[0, 1, 3:5, 2:4] = -np.inf, np.nan
    check_pooling(backend, rng, arrange(x), WINDOWS[name])


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_pooling_dtypes(backend, rng, dtype):
    x = channels_last(sample(rng, (2, 4, 9, 7), dtype))
    check_pooling(backend, rng, x, WINDOWS["overlapping"])


def test_pooling_no_images(backend, rng):
    check_pooling(backend, rng, sample(rng, (0, 3, 9, 7)), WINDOWS["overlapping"])
