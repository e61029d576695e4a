"""Pictures as input for the ImageNet classifiers."""

from __future__ import annotations

from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.dataset import _codecs
from gpugraph.dataset.image import center_crop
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
        pixels = _codecs.decode(Path(path).read_bytes(), path, "COLOR")
    except OSError as error:
        raise ArgumentError(f"cannot read {path} as a picture: {error.strerror}") from None
    square = center_crop(pixels, min(pixels.shape[:2]))
    # Bicubic shrinking would skip most pixels of a large photograph.
    method = "AREA" if len(square) > _RESIZED else "CUBIC"
    return center_crop(_codecs.resize(square, _RESIZED, _RESIZED, method), _SIDE)[..., ::-1]


def load_batch(path: str | None) -> NDArray[Any]:
    """The middle of a picture, or of the sample, as a normalised [1, 3, 224, 224] array."""
    pixels = _sample() if path is None else _centre_of(path)
    normalised = (pixels.astype(np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None])
