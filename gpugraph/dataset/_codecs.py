"""Decodes and resizes images as OpenCV does: with it if it is installed, else with Pillow."""

from __future__ import annotations

import importlib
import io
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import FormatError, UnsupportedError


@cache
def _opencv() -> Any:
    try:
        return importlib.import_module("cv2")
    except ImportError:
        return None


def pillow(module: str = "Image") -> Any:
    try:
        return importlib.import_module(f"PIL.{module}")
    except ImportError:
        raise UnsupportedError("reading images needs Pillow: pip install pillow") from None


def decode(data: bytes, color: bool, name: object) -> NDArray[Any]:
    """Upright uint8 pixels, as BGR or grey."""
    pixels: NDArray[Any] | None = None
    if cv2 := _opencv():
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), int(color)) if len(data) else None
    else:
        try:
            picture = pillow().open(io.BytesIO(data))
            if not color:
                picture.draft("L", None)  # a JPEG's own luminance
            picture = pillow("ImageOps").exif_transpose(picture)
            if picture.mode.startswith("I"):  # 16 bits, which Pillow would clip
                picture = pillow().fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            pixels = np.array(picture.convert("RGB" if color else "L"))
            pixels = pixels[..., ::-1].copy() if color else pixels
        except OSError:
            pixels = None
    if pixels is None:
        raise FormatError(f"{name} cannot be decoded as an image")
    return pixels


def _cubic_rows(values: NDArray[Any], size: int) -> NDArray[Any]:
    """Keys' kernel with a = -0.75 and no antialiasing; Pillow's bicubic differs in both."""
    centres = (np.arange(size) + 0.5) * (len(values) / size) - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    rows = values[taps.clip(0, len(values) - 1)]
    mixed: NDArray[Any] = np.einsum("ot,ot...->o...", weights.astype(values.dtype), rows)
    return mixed


def resize(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Bicubic. A single channel loses its axis."""
    if cv2 := _opencv():
        return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC))
    values = pixels.astype(np.result_type(pixels.dtype, np.float32))
    resized = _cubic_rows(_cubic_rows(values, height).swapaxes(0, 1), width).swapaxes(0, 1)
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        resized = resized.round().clip(limits.min, limits.max)
    resized = resized[..., 0] if resized.shape[2:] == (1,) else resized
    return np.ascontiguousarray(resized, pixels.dtype)
