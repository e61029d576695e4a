import codecs
import io
import pickle
import sys
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gpugraph import errors
from gpugraph.formats.weights import pickles, streams
from tests.support import normal

ARRAYS = arrays.arrays(
    st.sampled_from(sorted(streams.DTYPES, key=str)),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=6),
)
LEAVES = ARRAYS | st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
OBJECTS = st.recursive(
    LEAVES | st.floats(width=32).map(np.float32),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def dumped(value):
    file = io.BytesIO()
    pickles.dump(value, file)
    return file.getvalue()


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_equal(actual, expected)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def array_of(shape, data):
    function, arguments, _ = np.zeros(0).__reduce__()
    return Call(function, arguments, (1, shape, np.dtype("uint8"), False, data))


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(OBJECTS, st.sampled_from([0, 1, 2, 3, 4, 5]))
def test_we_and_python_read_each_other(value, protocol):
    assert_equal(pickles.loads(pickle.dumps(value, protocol), "theirs"), value)
    assert_equal(pickles.loads(dumped(value), "ours"), value)
    assert_equal(pickle.loads(dumped(value)), value)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_large_arrays_in_any_layout(protocol):
    x = normal(300, 170)
    given = OrderedDict(c=x, f=x.T, big=x.astype(">f8"), high=np.full(99_999, 0xC3, "u1"))
    given["axes"], given["fixed"] = x.reshape(30, 10, 170).transpose(1, 2, 0), x.copy()
    given["fixed"].flags.writeable = False
    for data in (pickle.dumps(given, protocol), dumped(given)):
        for name, array in pickles.loads(data, "x").items():
            np.testing.assert_array_equal(array, given[name])
            assert array.flags.writeable
            assert array.dtype.isnative


def nested(depth, width=1):
    value = []
    for _ in range(depth - 1):
        value = [value] * width
    return value


CYCLE = []
CYCLE.append(CYCLE)
SHARED = bytes(100_000)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Call(print, ("ran",)), r"refused the global \w+\.print"),
        (Call(np.load, ("x",)), r"refused the global numpy\.load"),
        (Call(eval, ("print('ran')", {"data": np.zeros(1)})), r"refused a call of \w+\.eval"),
        (Call(eval, ("data", {"data": 1})), r"refused a call of \w+\.eval"),
        (Call(bytes, (1 << 40,)), r"refused a call of \w+\.bytes"),
        (Call(np.ndarray, ((1 << 40,),)), r"refused a call of numpy\.ndarray"),
        (Call(codecs.encode, ("x", "rot13")), r"refused a call of _codecs\.encode"),
        (eval, "as a value"),
        (np.array([None]), "refused an object array"),
        (np.zeros(1, [("a", "O")]), "refused an array of dtype 'V8'"),
        (array_of((1 << 40,), b"x"), "needs 1099511627776 bytes"),
        (array_of((400,), b"\xff" * 300), "shape"),
        (array_of((0, 1 << 62, 1 << 62), b""), "impossible shape"),
        ([array_of((len(SHARED),), SHARED) for _ in range(50)], "larger than the file"),
        (nested(33), "nested more than 32"),
        (CYCLE, "nested more than 32"),
        (nested(30, 10), "far larger than the file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_data_is_taken(value, cause, protocol, capsys):
    with pytest.raises(errors.FormatError, match=f"^model.pdparams: .*{cause}"):
        pickles.loads(pickle.dumps(value, protocol), "model.pdparams")
    assert not capsys.readouterr().out


@pytest.mark.parametrize("data", [b"cthis\nd\n.", b"(ithis\nd\n.", b"\x8c\x04this\x8c\x01d\x93."])
def test_a_refused_module_is_not_imported(data):
    with pytest.raises(errors.FormatError, match=r"refused the global this\.d"):
        pickles.loads(data, "x")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "pair", [b"\xc4\x80", b"\xc3a", b"a\x80", b"\xc1\x80", b"\xc2\xc0", b"\xc3\xc3"]
)
def test_encoded_data_is_checked(pair):
    data = dumped(np.full(500, 0xFF, "u1"))
    middle = data.index(b"\xc3\xbf") + 400
    with pytest.raises(errors.FormatError, match="damaged"):
        pickles.loads(data[:middle] + pair + data[middle + 2 :], "x")


def test_only_what_can_be_read_is_written():
    assert pickles.loads(dumped(nested(32)), "x") == nested(32)
    for value in (nested(33), {"a": object()}, np.array([None]), {1, 2}):
        with pytest.raises(errors.Error, match="cannot store"):
            dumped(value)
