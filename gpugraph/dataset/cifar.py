"""CIFAR-10 and CIFAR-100. A sample is 3072 float32 values in [0, 1], and a class."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.dataset import _archives, common
from gpugraph.errors import FormatError
from gpugraph.formats.weights import pickles
from gpugraph.reader._threads import Reader

__all__ = ["test10", "test100", "train10", "train100"]

URL_PREFIX = "https://dataset.bj.bcebos.com/cifar/"
CIFAR10_URL = f"{URL_PREFIX}cifar-10-python.tar.gz"
CIFAR10_MD5 = "c58f30108f718f92721af3b95e74349a"
CIFAR100_URL = f"{URL_PREFIX}cifar-100-python.tar.gz"
CIFAR100_MD5 = "eb9058c3a382ffc7106e4002c42a8d85"


def _samples(name: str, content: bytes) -> Iterator[tuple[NDArray[Any], int]]:
    stored = pickles.loads(content, name)
    items = stored.items() if isinstance(stored, dict) else ()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in items}
    labels = batch.get("labels", batch.get("fine_labels"))
    if labels is None or len(labels) != len(batch.get("data", ())):
        raise FormatError(f"{name} is not a CIFAR batch: it needs data, and as many labels")
    for pixels, label in zip(batch["data"], labels, strict=True):
        yield np.divide(pixels, 255, dtype=np.float32), int(label)


def reader_creator(filename: str, sub_name: str, cycle: bool = False) -> Reader:
    """A reader of the archive's batches whose names contain `sub_name`; endless with `cycle`."""

    def reader() -> Iterator[tuple[NDArray[Any], int]]:
        while True:
            name = None
            for name, content in _archives.members(filename, lambda name: sub_name in name):
                yield from _samples(name, content)
            if name is None:
                raise FormatError(f"{filename} has no file named like {sub_name}")
            if not cycle:
                return

    return reader


def _ten() -> str:
    return common.download(CIFAR10_URL, "cifar", CIFAR10_MD5)


def _hundred() -> str:
    return common.download(CIFAR100_URL, "cifar", CIFAR100_MD5)


def train10(cycle: bool = False) -> Reader:
    """CIFAR-10's training images."""
    return reader_creator(_ten(), "data_batch", cycle)


def test10(cycle: bool = False) -> Reader:
    """CIFAR-10's test images."""
    return reader_creator(_ten(), "test_batch", cycle)


def train100() -> Reader:
    """CIFAR-100's training images, with their fine labels."""
    return reader_creator(_hundred(), "train")


def test100() -> Reader:
    """CIFAR-100's test images, with their fine labels."""
    return reader_creator(_hundred(), "test")


def fetch() -> None:
    """Put the files in the cache."""
    _ten()
    _hundred()
