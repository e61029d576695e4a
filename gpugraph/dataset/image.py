"""Prepares images, held as OpenCV holds them: height, width, then blue, green and red."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.batch import batch
from gpugraph.dataset import _archives, _codecs
from gpugraph.errors import MissingFileError, ShapeError
from gpugraph.formats.files import PathLike, as_path, writing

__all__ = [
    "batch_images_from_tar",
    "center_crop",
    "left_right_flip",
    "load_and_transform",
    "load_image",
    "load_image_bytes",
    "random_crop",
    "resize_short",
    "simple_transform",
    "to_chw",
]

_Image = NDArray[Any]


def load_image_bytes(bytes: bytes, is_color: bool = True) -> _Image:
    """Decode the content of an image file."""
    return _codecs.decode(bytes, "the data", "COLOR" if is_color else "GRAYSCALE")


def load_image(file: PathLike, is_color: bool = True) -> _Image:
    """Decode an image file."""
    # Each system call hands Python to another thread, so a buffer's extra ones slow small images.
    try:
        with open(as_path(file), "rb", buffering=0) as opened:
            data = opened.read()
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"there is no file {file}") from None
    return _codecs.decode(data, file, "COLOR" if is_color else "GRAYSCALE")


def resize_short(im: _Image, size: int) -> _Image:
    """Resize so that the shorter side has `size` pixels."""
    height, width = im.shape[:2]
    short = min(height, width)
    return _codecs.resize(im, size * height // short, size * width // short, "CUBIC")


def to_chw(im: _Image, order: Sequence[int] = (2, 0, 1)) -> _Image:
    """Move the channels first."""
    if im.ndim != len(order):
        raise ShapeError(f"to_chw: order {order} does not fit an image of shape {im.shape}")
    return im.transpose(order)


def _margins(im: _Image, size: int) -> tuple[int, int]:
    if size > min(im.shape[:2]):
        raise ShapeError(f"cannot crop {size} pixels out of an image of shape {im.shape}")
    return im.shape[0] - size, im.shape[1] - size


def center_crop(im: _Image, size: int, is_color: bool = True) -> _Image:
    """The square in the middle."""
    top, left = (margin // 2 for margin in _margins(im, size))
    return im[top : top + size, left : left + size]


def random_crop(im: _Image, size: int, is_color: bool = True) -> _Image:
    """A square placed by `numpy.random`."""
    top, left = (np.random.randint(margin + 1) for margin in _margins(im, size))
    return im[top : top + size, left : left + size]


def left_right_flip(im: _Image, is_color: bool = True) -> _Image:
    """The mirror image."""
    return im[:, ::-1]


def simple_transform(
    im: _Image,
    resize_size: int,
    crop_size: int,
    is_train: bool,
    is_color: bool = True,
    mean: Any = None,
) -> _Image:
    """Resize, crop (for training at random, and mirrored half the time), and centre as float32."""
    im = (random_crop if is_train else center_crop)(resize_short(im, resize_size), crop_size)
    if is_train and not np.random.randint(2):
        im = left_right_flip(im)
    im = (to_chw(im) if im.ndim == 3 else im).astype(np.float32)
    if mean is not None:
        mean = np.asarray(mean, np.float32)
        im -= mean.reshape(-1, 1, 1) if is_color and mean.ndim == 1 else mean
    return im


def load_and_transform(
    filename: PathLike,
    resize_size: int,
    crop_size: int,
    is_train: bool,
    is_color: bool = True,
    mean: Any = None,
) -> _Image:
    """`load_image`, then `simple_transform`."""
    decoded = load_image(filename, is_color)
    return simple_transform(decoded, resize_size, crop_size, is_train, is_color, mean)


def batch_images_from_tar(
    data_file: str, dataset_name: str, img2label: Mapping[str, Any], num_per_batch: int = 1024
) -> str:
    """Pickle an archive's labelled images in groups beside it; the path of the list of groups."""
    folder = f"{data_file}_batch/{dataset_name}"
    listing = f"{folder}.txt"
    if os.path.exists(listing):
        return listing
    groups = batch(lambda: _archives.members(data_file, img2label.__contains__), num_per_batch)
    paths = []
    for number, group in enumerate(groups()):
        paths.append(os.path.abspath(f"{folder}/batch_{number}"))
        labels, contents = [img2label[name] for name, _ in group], [data for _, data in group]
        with writing(paths[-1]) as (file,):
            pickle.dump({"label": labels, "data": contents}, file, 2)
    with writing(listing) as (file,):
        file.write(b"".join(os.fsencode(path) + b"\n" for path in paths))
    return listing
