import io
import struct

import numpy as np
import pytest

from gpugraph import errors
from gpugraph.formats import files
from gpugraph.formats.weights import streams
from gpugraph.weights import read_weights
from tests.files.stored import CASES, GOLDEN, as_values, assert_same, recorded


@pytest.mark.parametrize("case", ["tensors/v18", "tensors/v26"])
def test_streams_are_read_and_written_as_paddle_does(case):
    expected = as_values(recorded(case))
    assert_same({name: streams.read_file(GOLDEN / case / name) for name in expected}, expected)
    for name, array in expected.items():
        with files.reading(GOLDEN / case / name) as reader:
            info = streams.skip_tensor(reader)
        assert (info.shape, info.dtype) == (array.shape, array.dtype)
        assert list(map(list, info.lod)) == CASES[case]["lod"].get(name, [])
        if name != "bfloat16":
            written = io.BytesIO()
            streams.write_tensor(written, array, info.lod)
            assert written.getvalue() == (GOLDEN / case / name).read_bytes()


def test_a_combined_file_is_in_name_order():
    path, expected = GOLDEN / "tensors/v18_combined/all", recorded("tensors/v18_combined")
    assert_same(streams.read_combined(path, reversed(list(expected))), expected)
    numbered = {f"all.{i}": expected[name] for i, name in enumerate(sorted(expected))}
    assert_same(read_weights(path), numbered)
    with pytest.raises(errors.FormatError, match="trailing bytes"):
        streams.read_combined(path, "abc")
    with pytest.raises(errors.FormatError, match=r"truncated.*'z'"):
        streams.read_combined(path, [*expected, "z"])


def test_selected_rows(tmp_path):
    path, expected = GOLDEN / "tensors/v18_rows/table", recorded("tensors/v18_rows")
    with files.reading(path) as reader:
        table = streams.read_rows(reader)
    assert (table.rows.tolist(), table.height) == ([7, 0, 4], 10)
    assert_same(read_weights(path), expected | {"table.rows": np.array([7, 0, 4])})
    (tmp_path / "whole").write_bytes(
        struct.pack("<IQ4q", 0, 3, 2, 0, 1, 3) + path.read_bytes()[44:]
    )
    np.testing.assert_array_equal(streams.read_file(tmp_path / "whole")[[2, 0, 1]], table.values)


def stream(description, data=b"", version=0, levels=0):
    return struct.pack("<IQIi", version, levels, 0, len(description)) + description + data


def test_dims_may_be_packed(tmp_path):
    (tmp_path / "x").write_bytes(stream(b"\x08\x14\x12\x03\x02\x80\x01", bytes(range(256))))
    np.testing.assert_array_equal(streams.read_file(tmp_path / "x"), np.arange(256).reshape(2, 128))


@pytest.mark.parametrize("read", [streams.read_file, read_weights])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (stream(b"\x08\x05\x10\x02", bytes(7)), "truncated"),
        (stream(b"\x08\x05\x10\x02", bytes(9)), "1 trailing bytes"),
        (stream(b"\x08\x05", bytes(4), version=1), "version 1"),
        (stream(b"\x08\x05\x10\x80\x80\x80\x80\x80\x20"), "needs 4398046511104 bytes"),
        (stream(b"\x08\x05\x10" + b"\xff" * 9 + b"\x01"), r"shape \[-1\]"),
        (stream(b"\x08\x05" + b"\x10\x01" * 33, bytes(4)), "at most 32 axes"),
        (stream(b"\x08\x20", bytes(1)), "element type 32"),
        (stream(b"\x08\x05", bytes(4), levels=1 << 60), "levels of detail"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_stream_is_named_with_its_cause(read, data, cause, tmp_path):
    (tmp_path / "fc.w_0").write_bytes(data)
    with pytest.raises(errors.FormatError, match=f"fc.w_0: .*{cause}"):
        read(tmp_path / "fc.w_0")
