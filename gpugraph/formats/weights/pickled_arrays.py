"""Strings and arrays that lie in a pickle, and are read only when they are wanted."""

from __future__ import annotations

import io
import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpugraph.formats.files import Reader
from gpugraph.formats.weights.streams import fill

#: Small enough for the decoder's temporaries to stay in the cache.
_CHUNK = 1 << 17
_LEAST_MAPPED = 1 << 17
_MOST_READERS = 4


def _memory(size: int) -> mmap.mmap | None:
    """Pages that are all there at once, where that is offered: faults are much of a load's time."""
    populate = getattr(mmap, "MAP_POPULATE", 0)
    if not populate or size < _LEAST_MAPPED:
        return None
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | populate)


def _is_shareable(reader: Reader) -> bool:
    """Whether several threads can read the file at once."""
    return hasattr(os, "preadv") and isinstance(reader.file, io.BufferedReader)


def _fill_from(reader: Reader, offset: int, target: NDArray[np.uint8]) -> None:
    if not _is_shareable(reader):
        reader.file.seek(offset)
        fill(reader, target, "an array")
        return
    while len(target):  # one call reads at most 2 GB
        count = os.preadv(reader.file.fileno(), [target.data], offset)
        if not count:
            raise reader.error("the file is truncated in an array")
        target, offset = target[count:], offset + count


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
        if self.kind == "encoded":
            self._decode_to(target)
        else:
            _fill_from(self.reader, self.offset, target)

    def _decode_to(self, target: NDArray[np.uint8]) -> None:
        # A byte from 0x80 up is C2 or C3, then a tail. Python's codec branches on every byte,
        # which is slow for the noise that weights are.
        window = np.zeros(min(_CHUNK, self.size) + 1, np.uint8)  # [0] is the byte before a chunk
        scratch, flags = np.empty_like(window), np.empty((2, len(window)), bool)
        done = 0
        damaged = self.reader.error("the data of an array is damaged, or does not fit its shape")
        for start in range(0, self.size, _CHUNK):
            end = min(_CHUNK, self.size - start) + 1
            chunk, work, (leads, flag) = window[:end], scratch[:end], flags[:, :end]
            _fill_from(self.reader, self.offset + start, chunk[1:])
            np.greater_equal(chunk, 0xC2, out=leads)
            # As signed numbers, tails and the unused C0 and C1 lie below C2.
            np.less(chunk.view(np.int8), -0x3E, out=flag)
            misplaced = np.not_equal(flag[1:], leads[:-1], out=flag[1:]).any()
            if misplaced or chunk.max() > 0xC3 or np.subtract(chunk, 0xC0, out=work).min() < 2:
                raise damaged
            kept = np.logical_not(leads[1:], out=flag[1:]).nonzero()[0]
            if done + len(kept) > len(target):
                raise damaged
            after_c3 = np.equal(chunk[:-1], 0xC3, out=flag[1:]).view(np.uint8)
            values = np.multiply(after_c3, 0x40, out=work[1:])
            values |= chunk[1:]
            values.take(kept, out=target[done : done + len(kept)], mode="wrap")
            done += len(kept)
            window[0] = chunk[-1]
            del kept  # so that the next one takes its memory, not fresh pages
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
    #: How the stored axes are reordered to give `shape`, if they are.
    axes: tuple[int, ...] | None = None

    def transposed(self, axes: tuple[int, ...]) -> StoredArray:
        if sorted(axes) != list(range(len(self.shape))):
            raise ValueError
        return replace(self, shape=tuple(self.shape[axis] for axis in axes), axes=axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored_dtype.newbyteorder("=")

    @property
    def size(self) -> int:
        return sum(count for _, count in self.parts)

    @cached_property
    def array(self) -> NDArray[Any]:
        return self.read()

    def read(self) -> NDArray[Any]:
        if self.axes is not None:
            shape = tuple(self.shape[axis] for axis in np.argsort(self.axes))
            return replace(self, shape=shape, axes=None).read().transpose(self.axes)
        order: Literal["C", "F"] = "F" if self.fortran else "C"
        memory = _memory(self.size)
        array: NDArray[Any] = np.ndarray(self.shape, self.dtype, memory, order=order)
        target, start = array.reshape(-1, order="A").view(np.uint8), 0
        for span, count in self.parts:
            span.copy_to(target[start : start + count])
            start += count
        return array if self.stored_dtype.isnative else array.byteswap(inplace=True)


def read_ahead(arrays: Iterable[StoredArray]) -> None:
    """Read the large arrays in several threads, which share the cost of taking fresh memory."""
    large = [
        x
        for x in dict.fromkeys(arrays)
        if x.size >= _LEAST_MAPPED and _is_shareable(x.parts[0][0].reader)
    ]
    if len(large) > 1:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(min(_MOST_READERS, os.cpu_count() or 1)) as pool:
            for stored, array in zip(large, pool.map(StoredArray.read, large), strict=True):
                stored.array = array
