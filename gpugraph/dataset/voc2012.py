"""Pascal VOC 2012 segmentation. A sample is an RGB image and a map of classes, both uint8."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.dataset import common
from gpugraph.dataset._codecs import pillow
from gpugraph.reader._threads import Reader

__all__ = ["test", "train", "val"]

VOC_URL = "http://host.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar"
VOC_MD5 = "6cd6e144f989b92b3379bac3b3de84fd"


def _reader(part: str) -> Reader:
    path = common.download(VOC_URL, "voc2012", VOC_MD5)

    def reader() -> Iterator[tuple[NDArray[Any], ...]]:
        with tarfile.open(path) as archive:
            entries = {entry.name: entry for entry in archive}

            def member(name: str) -> Any:
                return archive.extractfile(entries[f"VOCdevkit/VOC2012/{name}"])

            for stem in member(f"ImageSets/Segmentation/{part}.txt").read().decode().split():
                names = f"JPEGImages/{stem}.jpg", f"SegmentationClass/{stem}.png"
                yield tuple(np.array(pillow().open(member(name))) for name in names)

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
