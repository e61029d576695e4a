"""Strings and arrays that lie in a pickle, and are read only when they are wanted."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpugraph.formats.files import Reader
from gpugraph.formats.streams import fill

#: Small enough for the decoder's temporaries to stay in the cache.
_CHUNK = 1 << 16


@dataclass(eq=False)
class Span:
    """A string of the file."""

    reader: Reader
    offset: int
    size: int
    #: "python2" is a `str` of Python 2, which may be text or data. "encoded" is how protocol 2
    #: writes bytes: as the UTF-8 form of the characters with those numbers.
    kind: Literal["text", "bytes", "python2", "encoded"]
    #: The content, where the file does not hold it literally.
    data: bytes | None = None

    def _content(self) -> bytes:
        if self.data is not None:
            return self.data
        start = self.reader.file.tell()
        self.reader.file.seek(self.offset)
        data = self.reader.take(self.size, "a string")
        self.reader.file.seek(start)
        return data

    @cached_property
    def value(self) -> str | bytes:
        data = self._content()
        if self.kind == "bytes":
            return data
        try:
            text = data.decode("utf-8", "surrogatepass")
            return text.encode("latin1") if self.kind == "encoded" else text
        except UnicodeError:
            if self.kind == "python2":
                return data.decode("latin1")
            raise self.reader.error("a string in the pickle is damaged") from None

    @cached_property
    def encoded(self) -> Span:
        """The bytes that this text stands for."""
        return Span(self.reader, self.offset, self.size, "encoded")

    def could_fill(self, count: int) -> bool:
        if self.kind == "encoded":
            return count <= self.size <= 2 * count
        return self.kind != "text" and self.size == count

    def copy_to(self, target: NDArray[np.uint8]) -> None:
        if self.data is not None:
            target[:] = np.frombuffer(self.data, np.uint8)
            return
        self.reader.file.seek(self.offset)
        if self.kind == "encoded":
            self._decode_to(target)
        else:
            fill(self.reader, target, "an array")

    def _decode_to(self, target: NDArray[np.uint8]) -> None:
        # A byte from 0x80 up is C2 or C3, then a tail. Python's codec branches on every byte,
        # which is slow for the noise that weights are.
        window = np.zeros(min(_CHUNK, self.size) + 1, np.uint8)  # [0] is the byte before a chunk
        done = 0
        damaged = self.reader.error("the data of an array is damaged, or does not fit its shape")
        for start in range(0, self.size, _CHUNK):
            chunk = window[: min(_CHUNK, self.size - start) + 1]
            before, now = chunk[:-1], chunk[1:]
            fill(self.reader, now, "an array")
            leads = (chunk & 0xFE) == 0xC2
            kept = np.flatnonzero(~leads[1:])
            tails = (now & 0xC0) == 0x80
            if done + len(kept) > len(target) or (
                (tails != leads[:-1]).any() or ((now >= 0xC0) != leads[1:]).any()
            ):
                raise damaged
            values = now | (before == 0xC3).view(np.uint8) * np.uint8(0x40)
            values.take(kept, out=target[done : done + len(kept)], mode="wrap")
            done += len(kept)
            window[0] = now[-1]
        if done != len(target) or window[0] >= 0xC0:
            raise damaged


@dataclass(eq=False)
class StoredArray:
    """An array whose data fits its shape and its file. It can be read while that file is open."""

    shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]
    fortran: bool
    #: The data, in pieces, with the number of bytes that each stands for.
    parts: list[tuple[Span, int]]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored_dtype.newbyteorder("=")

    @cached_property
    def array(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype, "F" if self.fortran else "C")
        target, start = array.reshape(-1, order="A").view(np.uint8), 0
        for span, count in self.parts:
            span.copy_to(target[start : start + count])
            start += count
        return array if self.stored_dtype.isnative else array.byteswap(inplace=True)
