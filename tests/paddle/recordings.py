"""Reads what record.py wrote."""

import json
from functools import cache

import numpy as np

from tests.paddle.record import RECORDED
from tests.support import assert_close


@cache
def _archive(name):
    with np.load(RECORDED / f"{name}.npz") as archive:
        return dict(archive)


def arrays(name, case):
    """The arrays of one sample or scenario, by name."""
    prefix = f"{case}/"
    found = {k.removeprefix(prefix): v for k, v in _archive(name).items() if k.startswith(prefix)}
    assert found, f"{case} is not recorded; see tests/paddle/record.py"
    return found


@cache
def facts(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype, name
        if values.dtype.kind == "f":
            assert_close(actual[name], values)
        else:
            np.testing.assert_array_equal(actual[name], values, name, strict=True)
