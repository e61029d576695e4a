"""suppress.cu against the host's suppression, which Paddle's recorded results hold."""

import numpy as np
import pytest

from gpugraph.ops.detection.overlaps import survivors


def check_suppression(gpu, rng, length, threshold, eta, extra, most, dtype="float32"):
    # Whole corners give equal boxes, ties with the threshold, and boxes inside out or of no area.
    low = rng.integers(0, 30, (3, length, 2))
    boxes = np.concatenate([low, low + rng.integers(-1, 12, low.shape)], 2).astype(dtype)
    boxes[0, length // 2 :: 97] = np.nan
    eligible = rng.random((3, length)) < [[0.8], [0], [1]]
    expected = np.zeros_like(eligible)
    for own, allowed, row in zip(boxes, eligible, expected, strict=True):
        row[np.flatnonzero(allowed)[survivors(own[allowed], threshold, eta, not extra, most)]] = 1
    arrays = map(gpu.from_host, (boxes, eligible))
    found = gpu.to_host(gpu.suppress(*arrays, threshold, eta, extra, most))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "case",
    [
        (700, 0.5, 1, 1, 700),
        (700, 0.9, 0.998, 0, 700),
        (700, 0.25, 1, 0, 150, "float64"),
        (512, 1, 1, 1, 256),
        (1, 0.5, 1, 0, 1),
        (0, 0.5, 1, 0, 0),
    ],
    ids=str,
)
def test_the_same_boxes_survive(gpu, rng, case):
    check_suppression(gpu, rng, *case)
