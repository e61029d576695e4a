"""Reads what record.py wrote."""

import json
from functools import cache

import numpy as np

from tests.paddle.record import RECORDED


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
