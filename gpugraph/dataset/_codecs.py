"""Decodes and resizes images with OpenCV, as Paddle does."""

from __future__ import annotations

import importlib
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import FormatError, UnsupportedError

_GREYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()


def _opencv() -> Any:
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise UnsupportedError(
            f"images need OpenCV ({error}): pip install opencv-python-headless"
        ) from error


def decode(data: bytes, name: object, mode: str) -> NDArray[Any]:
    """The pixels that OpenCV's `IMREAD_<mode>` gives. Colours are blue, green and red."""
    cv2 = _opencv()
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), getattr(cv2, f"IMREAD_{mode}"))
    except cv2.error:  # no data, or too many pixels
        pixels = None
    if pixels is None:
        raise FormatError(f"{name} cannot be decoded as an image")
    return np.asarray(pixels)


def decode_classes(png: bytes, name: object) -> NDArray[Any]:
    """The numbers in a PNG file of greys or with a palette."""
    if png[25:26] == b"\3":
        # OpenCV always applies the palette, so it gets one in which a colour is its own index.
        start, length = 8, 13
        while start < len(png) and png[start + 4 : start + 8] != b"PLTE":
            start += 12 + length
            length = int.from_bytes(png[start : start + 4], "big")
        chunk = b"PLTE" + _GREYS[:length]
        check = zlib.crc32(chunk).to_bytes(4, "big")
        png = png[: start + 4] + chunk + check + png[start + 12 + length :]
    return decode(png, name, "COLOR")[..., 0].copy()


def resize(pixels: NDArray[Any], height: int, width: int, method: str) -> NDArray[Any]:
    """Resize by OpenCV's `INTER_<method>`. A single channel loses its axis."""
    cv2 = _opencv()
    interpolation = getattr(cv2, f"INTER_{method}")
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=interpolation))
