"""Top-k by merges that keep only the first few, with every access checked."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("length", "count"),
    [
        (1, 1),
        (100, 7),
        (128, 128),
        (129, 1),
        (256, 5),
        (700, 3),
        (700, 130),
        (1100, 600),
        (513, 513),
    ],
)
def test_the_largest_are_the_start_of_a_stable_sort(checked, length, count):
    values = np.random.default_rng(length).integers(50, size=(length, 2)).astype(np.float32)
    values[length // 2] = np.nan
    found = checked.largest(checked.transpose(checked.from_host(values), (1, 0)), count)
    expected = np.argsort(-np.nan_to_num(values.T, nan=99), kind="stable")[:, :count]
    np.testing.assert_array_equal(checked.to_host(found), expected)
