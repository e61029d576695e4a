import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Fold
from tests.backends.checks import (
    REFERENCE,
    assert_close,
    channels_last,
    in_float64,
    map_arrays,
    sample,
    scattered,
    shifted,
    upload,
)


def make_fold(rng, weight, split, bias=True, arrange=np.asarray):
    channels = split[0] * split[2]
    statistics = np.promote_types(weight.dtype, np.float32)
    scale, offset, mean = (arrange(sample(rng, channels, statistics)) for _ in range(3))
    variance = arrange(rng.uniform(0, 2, channels).astype(statistics))
    bias = sample(rng, channels, weight.dtype) if bias else None
    return Fold(weight, split, bias, scale, offset, mean, variance, rng.uniform(1e-5, 1e-1))


def varied_folds(rng):
    return [
        make_fold(rng, sample(rng, (64, 3, 7, 7)), (1, 1, 64, 147), bias=False),
        make_fold(rng, sample(rng, (300, 12, 3, 3)), (1, 1, 300, 108)),
        make_fold(rng, sample(rng, (0, 4, 1, 1)), (1, 1, 0, 4)),
        make_fold(rng, sample(rng, (2, 1200, 3, 3)), (1, 1, 2, 10800)),
        make_fold(rng, sample(rng, (60, 21, 2, 2)), (3, 20, 21, 4)),  # grouped and transposed
        make_fold(rng, sample(rng, (33, 500)), (1, 33, 500, 1)),  # dense
        make_fold(rng, sample(rng, (500, 33)).T, (1, 33, 500, 1), arrange=scattered),
        make_fold(rng, channels_last(sample(rng, (20, 32, 3, 3))), (1, 1, 20, 288)),
        make_fold(rng, scattered(sample(rng, (5, 4, 3, 2, 2))), (1, 1, 5, 48)),
        make_fold(rng, shifted(sample(rng, (8, 4, 1, 1))), (1, 1, 8, 4)),
        make_fold(rng, sample(rng, (9, 8, 3, 3), "float16"), (1, 1, 9, 72)),
        make_fold(rng, sample(rng, (9, 8, 3, 3), "float64"), (1, 1, 9, 72)),
    ]


def test_every_kind_of_fold_in_one_call(backend, rng):
    folds = varied_folds(rng)
    results = backend.fold_batch_norms(map_arrays(lambda x: upload(backend, x), folds))
    expected = REFERENCE.fold_batch_norms(in_float64(folds))
    for fold, pair, wanted in zip(folds, results, expected, strict=True):
        for result, exact in zip(pair, wanted, strict=True):
            assert result.dtype == fold.weight.dtype
            assert layout.is_dense(result)
            assert_close(backend.to_host(result), exact)


def test_nothing_to_fold(backend):
    assert backend.fold_batch_norms([]) == []
