"""MNIST. A sample is 784 float32 pixels in [-1, 1], and a digit."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.dataset import common
from gpugraph.errors import FormatError
from gpugraph.reader._threads import Reader

__all__ = ["test", "train"]

URL_PREFIX = "https://dataset.bj.bcebos.com/mnist/"
TRAIN_IMAGE_URL = f"{URL_PREFIX}train-images-idx3-ubyte.gz"
TRAIN_IMAGE_MD5 = "f68b3c2dcbeaaa9fbdd348bbdeb94873"
TRAIN_LABEL_URL = f"{URL_PREFIX}train-labels-idx1-ubyte.gz"
TRAIN_LABEL_MD5 = "d53e105ee54ea40749a09fcbcd1e9432"
TEST_IMAGE_URL = f"{URL_PREFIX}t10k-images-idx3-ubyte.gz"
TEST_IMAGE_MD5 = "9fb629c4189551a2d022fa330f9573f3"
TEST_LABEL_URL = f"{URL_PREFIX}t10k-labels-idx1-ubyte.gz"
TEST_LABEL_MD5 = "ec29112dd5afa0611ce80d1b7f02629c"


def _idx(path: str, rank: int) -> NDArray[np.uint8]:
    """One row for each item of an IDX file of bytes."""
    try:
        with gzip.open(path) as file:
            _, count, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * rank + 4))
            return np.frombuffer(file.read(), np.uint8).reshape(count, math.prod(shape))
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error, ValueError) as error:
        raise FormatError(f"{path} is not a gzipped IDX file of rank {rank}: {error}") from None


def reader_creator(image_filename: str, label_filename: str, buffer_size: int) -> Reader:
    """A reader of any pair of files in MNIST's format."""

    def reader() -> Iterator[tuple[NDArray[Any], int]]:
        images, labels = _idx(image_filename, 3), _idx(label_filename, 1)[:, 0].tolist()
        if len(images) != len(labels):
            raise FormatError(f"{image_filename} has {len(images)} images for {len(labels)} labels")
        for start in range(0, len(labels), buffer_size):
            part = slice(start, start + buffer_size)
            yield from zip(images[part].astype(np.float32) / 255 * 2 - 1, labels[part], strict=True)

    return reader


def train() -> Reader:
    """The 60,000 training digits."""
    images = common.download(TRAIN_IMAGE_URL, "mnist", TRAIN_IMAGE_MD5)
    return reader_creator(images, common.download(TRAIN_LABEL_URL, "mnist", TRAIN_LABEL_MD5), 100)


def test() -> Reader:
    """The 10,000 test digits."""
    images = common.download(TEST_IMAGE_URL, "mnist", TEST_IMAGE_MD5)
    return reader_creator(images, common.download(TEST_LABEL_URL, "mnist", TEST_LABEL_MD5), 100)


def fetch() -> None:
    """Put the files in the cache."""
    train()
    test()
