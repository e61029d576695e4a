"""Pictures as input for the ImageNet classifiers."""

from __future__ import annotations

from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import ArgumentError

SAMPLE_CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0)"
_SIDE, _RESIZED = 224, 256
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def _sample() -> NDArray[np.uint8]:
    """A PPM file ends in its raw pixels, so the base install can read it."""
    data = (resources.files(__package__) / "cat.ppm").read_bytes()
    return np.frombuffer(data[-_SIDE * _SIDE * 3 :], np.uint8).reshape(_SIDE, _SIDE, 3)


def _centre_of(path: str) -> NDArray[np.uint8]:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ArgumentError(f"reading {path} needs Pillow: pip install pillow") from None
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = ImageOps.fit(image.convert("RGB"), (_RESIZED, _RESIZED))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot read {path} as a picture: {cause}") from None
    margin = (_RESIZED - _SIDE) // 2
    return np.asarray(image)[margin:-margin, margin:-margin]


def load_batch(path: str | None) -> NDArray[Any]:
    """The middle of a picture, or of the sample, as a normalised [1, 3, 224, 224] array."""
    pixels = _sample() if path is None else _centre_of(path)
    normalised = (pixels.astype(np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None])
