"""Pascal VOC 2012 segmentation. A sample is an RGB image and a map of classes, both uint8."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from gpugraph.dataset import _codecs, common
from gpugraph.reader._threads import Reader

__all__ = ["test", "train", "val"]

VOC_URL = "http://host.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar"
VOC_MD5 = "6cd6e144f989b92b3379bac3b3de84fd"


def _reader(part: str) -> Reader:
    path = common.download(VOC_URL, "voc2012", VOC_MD5)

    def reader() -> Iterator[tuple[NDArray[Any], ...]]:
        with tarfile.open(path) as archive:
            entries = {entry.name: entry for entry in archive}

            def read(name: str) -> bytes:
                file: Any = archive.extractfile(entries[f"VOCdevkit/VOC2012/{name}"])
                return bytes(file.read())

            for stem in read(f"ImageSets/Segmentation/{part}.txt").decode().split():
                photo, classes = f"JPEGImages/{stem}.jpg", f"SegmentationClass/{stem}.png"
                # Not turned upright, since the map of classes is not.
                pixels = _codecs.decode(read(photo), photo, "UNCHANGED")
                rgb = pixels[..., ::-1].copy() if pixels.ndim == 3 else pixels
                yield rgb, _codecs.decode_classes(read(classes), classes)

    return reader


def train() -> Reader:
    """VOC's `trainval` list."""
    return _reader("trainval")


def test() -> Reader:
    """VOC's `train` list, as in Paddle: `train` holds these images too."""
    return _reader("train")


def val() -> Reader:
    """VOC's `val` list."""
    return _reader("val")
