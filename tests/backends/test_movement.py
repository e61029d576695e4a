import numpy as np
import pytest

from gpugraph.backends.layout import Layout
from gpugraph.errors import OutOfRangeError
from tests.backends.checks import FLOATS, channels_last, check, sample, scattered, shifted, upload


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (1100, 1000)])
def test_round_trip_copies_by_value(backend, rng, shape):
    x = sample(rng, shape)
    expected = x.copy()
    stored = backend.from_host(x.T)
    x[...] = 0
    result = backend.to_host(stored)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, expected.T)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
def test_copy_transposes(backend, rng, dtype):
    check(backend, "copy", sample(rng, (3, 45, 70), dtype).transpose(0, 2, 1), exact=True)


@pytest.mark.parametrize(
    "arrange",
    [channels_last, scattered, shifted, np.transpose, lambda x: channels_last(x)[::-1, 1:, ::-1]],
)
def test_copy_between_any_layouts(backend, rng, arrange):
    x = arrange(sample(rng, (17, 33, 3, 18)))
    check(backend, "copy", x, exact=True)
    for target in (channels_last, scattered):
        out = backend.copy(upload(backend, x), out=upload(backend, target(np.zeros_like(x))))
        np.testing.assert_array_equal(backend.to_host(out), x)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [("bool", 2, True), ("int8", 300, 44), ("float16", 1e6, np.inf), ("int64", -2.7, -2)],
)
def test_fill(backend, dtype, value, expected):
    result = backend.to_host(backend.full((3, 13), value, np.dtype(dtype)))
    np.testing.assert_array_equal(result, np.full((3, 13), expected, dtype))


def test_unslice_and_concat_write_only_their_part(backend, rng):
    index = (range(5, 0, -2), range(1, 5))
    check(backend, "unslice", sample(rng, (3, 4)), (7, 8), index, exact=True)
    parts = [channels_last(sample(rng, (2, n, 3, 3))) for n in (4, 0, 3, 8)]
    check(backend, "concat", parts, 1, exact=True)


def test_views_share_memory_and_keep_it_alive(backend, rng):
    x = sample(rng, (4, 6))
    base = backend.from_host(x)
    backend.fill(7, out=backend.slice(backend.reshape(base, (2, 12)), (range(1, 2), range(3))))
    x.reshape(2, 12)[1, :3] = 7
    flat = backend.reshape(backend.transpose(base, (1, 0)), (24,))
    bits = backend.view(base, Layout((2, 3), (24, -4), np.dtype(np.int32), 32))
    del base
    backend.full((4, 6), 0, x.dtype)
    np.testing.assert_array_equal(backend.to_host(flat), x.T.ravel())
    np.testing.assert_array_equal(backend.to_host(bits), x.view(np.int32)[1:3, 2::-1])


@pytest.mark.parametrize("arrange", [np.asarray, scattered])
@pytest.mark.parametrize("shape", [(1, 50, 8), (7, 5, 1), (3, 6, 5), (0, 4, 2), (2, 4, 0)])
@pytest.mark.parametrize("picks", [0, 1, 300])
def test_gather_and_scatter_add(backend, rng, shape, picks, arrange):
    outer, length, inner = shape
    index = arrange(rng.integers(length, size=(outer, picks)))
    check(backend, "gather", arrange(sample(rng, shape)), index, "ids", exact=True)
    updates = arrange(sample(rng, (outer, picks, inner)))
    check(backend, "scatter_add", updates, index, length, "ids")


@pytest.mark.parametrize("dtype", [*FLOATS[1:], "int8"])
def test_gather_and_scatter_add_in_other_dtypes(backend, rng, dtype):
    index = np.broadcast_to(rng.integers(3, size=40, dtype=np.int32), (2, 40))
    check(backend, "gather", sample(rng, (2, 3, 4), dtype), index, "ids", exact=True)
    check(backend, "scatter_add", sample(rng, (2, 40, 4), dtype), index, 3, "ids")


@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_an_index_out_of_range_is_reported_once(backend, bad):
    x = backend.from_host(np.ones((1, 4, 3), np.float32))
    index = backend.from_host(np.array([[0, bad, 3, 1]]))
    message = rf"label must lie in \[0, 4\), but holds {bad}"
    with pytest.raises(OutOfRangeError, match=message):
        backend.to_host(backend.gather(x, index, "label"))

    def scatter():
        backend.scatter_add(x, index, 4, "other label")
        backend.synchronize()

    with pytest.raises(OutOfRangeError, match=f"other {message}"):
        scatter()
    assert backend.to_host(x).sum() == 12


@pytest.mark.parametrize("shape", [(), (0,), (7,), (8,), (37, 129)])
@pytest.mark.parametrize(("seed", "stream"), [(0, 0), (2**64 - 1, 2**63 + 5)])
def test_uniform_has_the_bits_of_the_reference(backend, shape, seed, stream):
    check(backend, "uniform", shape, seed, stream, exact=True, takes_out=False)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_concat_of_many_parts_in_a_few_layouts(backend, rng, axis, dtype):
    whole = sample(rng, (12, 12, 12), dtype)
    x, back = backend.from_host(whole), range(11, -1, -1)
    turned = backend.slice(backend.transpose(x, (2, 0, 1)), (back, back, back))
    sources = (x, whole), (turned, whole.transpose(2, 0, 1)[::-1, ::-1, ::-1])
    parts, expected = [], []
    for i in [*range(10)] * 2:
        (array, values), taken = sources[len(parts) % 2], range(i, i + i % 3)
        parts.append(
            backend.slice(array, tuple(taken if k == axis else range(12) for k in range(3)))
        )
        expected.append(values.take(taken, axis))
    found = backend.to_host(backend.concat(parts, axis))
    np.testing.assert_array_equal(found, np.concatenate(expected, axis))
