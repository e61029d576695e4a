"""Oxford's 102 flowers. A sample is a flat 3x224x224 BGR image less its mean, and a class."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numpy.typing import NDArray

from gpugraph.dataset import _archives, common, image
from gpugraph.errors import FormatError, UnsupportedError
from gpugraph.reader import map_readers, xmap_readers
from gpugraph.reader._threads import Reader

__all__ = ["test", "train", "valid"]

DATA_URL = "http://paddlemodels.bj.bcebos.com/flowers/102flowers.tgz"
DATA_MD5 = "52808999861908f626f3c1f4e79d11fa"
LABEL_URL = "http://paddlemodels.bj.bcebos.com/flowers/imagelabels.mat"
LABEL_MD5 = "e0620be6f572b9609742df49c70aed4d"
SETID_URL = "http://paddlemodels.bj.bcebos.com/flowers/setid.mat"
SETID_MD5 = "a5357ecc9cb78c4bef273ce3793fc85c"
# Paddle trains on the published test set, which is the larger.
TRAIN_FLAG, TEST_FLAG, VALID_FLAG = "tstid", "trnid", "valid"

_Mapper = Callable[[tuple[bytes, int]], Any]


def default_mapper(is_train: bool, sample: tuple[bytes, int]) -> tuple[NDArray[Any], int]:
    """Decode, resize and crop; at random, and perhaps mirrored, for training."""
    decoded = image.load_image_bytes(sample[0])
    crop = image.simple_transform(decoded, 256, 224, is_train, mean=[103.94, 116.78, 123.68])
    return crop.ravel(), sample[1]


train_mapper = partial(default_mapper, True)
test_mapper = partial(default_mapper, False)


def _matlab_vector(path: str, name: str) -> NDArray[Any]:
    try:
        loadmat = importlib.import_module("scipy.io").loadmat
    except ImportError as error:
        raise UnsupportedError(f"reading {path} needs SciPy: pip install scipy") from error
    with open(path, "rb") as file:
        try:
            vector: NDArray[Any] = loadmat(file)[name].ravel()
        except Exception as error:  # SciPy has no one kind of error for damage
            raise FormatError(f"{path} is not a whole MATLAB file that holds {name}") from error
    return vector


def reader_creator(
    data_file: str,
    label_file: str,
    setid_file: str,
    dataset_name: str,
    mapper: _Mapper,
    buffered_size: int = 1024,
    use_xmap: bool = True,
    cycle: bool = False,
) -> Reader:
    """A reader of one part of the given files. `mapper` gets (JPEG bytes, class)."""
    labels = _matlab_vector(label_file, "labels")
    numbers = map(int, _matlab_vector(setid_file, dataset_name))
    classes = {f"jpg/image_{number:05d}.jpg": int(labels[number - 1]) - 1 for number in numbers}

    def encoded() -> Iterator[tuple[bytes, int]]:
        while True:
            name = None
            for name, content in _archives.members(data_file, classes.__contains__):
                yield content, classes[name]
            if not cycle or name is None:
                return

    if use_xmap:
        return xmap_readers(mapper, encoded, 4, buffered_size, order=True)
    return map_readers(mapper, encoded)


def _files() -> tuple[str, str, str]:
    return (
        common.download(DATA_URL, "flowers", DATA_MD5),
        common.download(LABEL_URL, "flowers", LABEL_MD5),
        common.download(SETID_URL, "flowers", SETID_MD5),
    )


def train(
    mapper: _Mapper = train_mapper,
    buffered_size: int = 1024,
    use_xmap: bool = True,
    cycle: bool = False,
) -> Reader:
    """The 6,149 training images."""
    return reader_creator(*_files(), TRAIN_FLAG, mapper, buffered_size, use_xmap, cycle)


def test(
    mapper: _Mapper = test_mapper,
    buffered_size: int = 1024,
    use_xmap: bool = True,
    cycle: bool = False,
) -> Reader:
    """The 1,020 test images."""
    return reader_creator(*_files(), TEST_FLAG, mapper, buffered_size, use_xmap, cycle)


def valid(
    mapper: _Mapper = test_mapper, buffered_size: int = 1024, use_xmap: bool = True
) -> Reader:
    """The 1,020 validation images."""
    return reader_creator(*_files(), VALID_FLAG, mapper, buffered_size, use_xmap)


def fetch() -> None:
    """Put the files in the cache."""
    _files()
