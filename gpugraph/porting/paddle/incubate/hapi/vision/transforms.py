"""Random changes of colour for BGR images of [height, width, 3], with values from 0 to 255."""

from __future__ import annotations

import math
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.dataset._codecs import _opencv
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _namespace

__all__ = [
    "BrightnessTransform",
    "ColorJitter",
    "ContrastTransform",
    "HueTransform",
    "SaturationTransform",
]
__getattr__ = _namespace.explain_missing(__name__)
__path__: list[str] = []  # Paddle's is a package, with one module of the same name

Image = NDArray[Any]


def _converted(image: Image, conversion: str) -> Image:
    cv2 = _opencv()
    return np.asarray(cv2.cvtColor(image, getattr(cv2, f"COLOR_{conversion}")))


class _Transform:
    _MOST = math.inf

    def __init__(self, value: float) -> None:
        if not 0 <= value <= self._MOST:
            raise ArgumentError(
                f"{type(self).__name__}: value is {value}, expected 0 to {self._MOST}"
            )
        self.value = value

    def __call__(self, img: Image) -> Image:
        return self._changed(img).astype(img.dtype) if self.value else img

    def _changed(self, image: Image) -> Image:
        """Nearer to its plain form, or further from it, by a random share of up to `value`."""
        pixels = image.astype("float32")
        share = np.random.uniform(max(0, 1 - self.value), 1 + self.value)
        return np.asarray(np.clip(pixels * share + self._plain(pixels) * (1 - share), 0, 255))

    def _plain(self, pixels: Image) -> Any:
        return 0


class BrightnessTransform(_Transform):
    """Scales the image by a random factor within `value` of 1."""


class ContrastTransform(_Transform):
    """Scales the distance from the image's mean grey."""

    def _plain(self, pixels: Image) -> Any:
        return _converted(pixels, "BGR2GRAY").mean()


class SaturationTransform(_Transform):
    """Scales the distance of each pixel from its grey."""

    def _plain(self, pixels: Image) -> Any:
        return _converted(pixels, "BGR2GRAY")[..., None]


class HueTransform(_Transform):
    """Turns the hue by up to `value` of a full turn, either way."""

    _MOST = 0.5

    def _changed(self, image: Image) -> Image:
        pixels = _converted(image.astype("uint8"), "BGR2HSV_FULL")
        pixels[..., 0] += int(np.random.uniform(-self.value, self.value) * 255) % 256
        return _converted(pixels, "HSV2BGR_FULL")


class ColorJitter:
    """All four changes, in an order that is drawn once."""

    def __init__(
        self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        kinds = BrightnessTransform, ContrastTransform, SaturationTransform, HueTransform
        values = brightness, contrast, saturation, hue
        self.transforms = [kind(value) for kind, value in zip(kinds, values, strict=True) if value]
        random.shuffle(self.transforms)

    def __call__(self, img: Image) -> Image:
        for transform in self.transforms:
            img = transform(img)
        return img
