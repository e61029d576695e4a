import numpy as np
import pytest

from tests.backends.checks import FLOATS, assert_close, sample, scattered, upload


def check_table_rows(backend, rng, count=301, width=8, dtype="float32", arrange=np.asarray):
    ids, rows = rng.integers(-2, 42, count), arrange(sample(rng, (count, width), dtype))
    table = sample(rng, (40, width), dtype)
    kept, sums, expected = np.full(count, -1), np.zeros(rows.shape), table.astype(float)
    for row in set(ids.tolist()) & set(range(40)):
        first = ids.tolist().index(row)
        kept[first] = row
        sums[first] = expected[row] = rows[ids == row].sum(0, float)

    given = upload(backend, arrange(ids)), upload(backend, rows)
    merged = backend.merge_rows(*given, 40)
    out = [backend.empty(x.shape, x.dtype) for x in merged]
    backend.merge_rows(*given, 40, out=out)
    for found in merged, out:
        assert_close(backend.to_host(found[0]), kept)
        assert_close(backend.to_host(found[1]), sums)

    own = backend.from_host(table)
    assert_close(backend.to_host(backend.put_rows(own, *merged)), expected)
    np.testing.assert_array_equal(backend.to_host(own), table)
    assert backend.put_rows(own, *merged, out=own) is own
    assert_close(backend.to_host(own), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rows_are_merged_and_put(backend, rng, dtype):
    check_table_rows(backend, rng, dtype=dtype)


@pytest.mark.parametrize(("count", "width"), [(0, 8), (1, 1), (30, 0), (30, 7), (1500, 64)])
def test_at_any_size(backend, rng, count, width):
    check_table_rows(backend, rng, count, width)


def test_in_any_layout(backend, rng):
    check_table_rows(backend, rng, arrange=scattered)


def test_ids_outside_the_table_write_nothing(backend):
    memory = backend.full((9, 4), 0, np.dtype("float32"))
    table = backend.slice(memory, (range(3, 6), range(4)))
    ids, rows = np.array([-1, 3, 2**32 + 1, 2]), np.ones((4, 4), "float32")
    backend.put_rows(table, backend.from_host(ids), backend.from_host(rows), out=table)
    assert backend.to_host(memory).sum(1).tolist() == [0, 0, 0, 0, 0, 4, 0, 0, 0]
