"""Boston house prices. A sample is 13 centred and scaled float64 features, and a price."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.dataset import common
from gpugraph.reader._threads import Reader

__all__ = ["test", "train"]

URL = "http://paddlemodels.bj.bcebos.com/uci_housing/housing.data"
MD5 = "d4accdce7a25600298819f8e28e8d593"
feature_names = "CRIM ZN INDUS CHAS NOX RM AGE DIS RAD TAX PTRATIO B LSTAT".split()  # noqa: SIM905


def _parts() -> list[NDArray[Any]]:
    text = Path(common.download(URL, "uci_housing", MD5)).read_text()
    rows = np.array(text.split(), np.float64).reshape(-1, len(feature_names) + 1)
    rows[:, :-1] = ((rows - rows.mean(0)) / np.ptp(rows, 0))[:, :-1]
    return np.split(rows, [int(len(rows) * 0.8)])


def _reader(rows: NDArray[Any]) -> Reader:
    return lambda: ((row[:-1], row[-1:]) for row in rows)


def train() -> Reader:
    """The first four fifths of the houses."""
    return _reader(_parts()[0])


def test() -> Reader:
    """The last fifth."""
    return _reader(_parts()[1])


def predict_reader() -> tuple[NDArray[Any]]:
    """The features of the first test house."""
    return (_parts()[1][0, :-1],)


def fetch() -> None:
    """Put the file in the cache."""
    _parts()
