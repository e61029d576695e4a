"""MultiSlot text. A line is a sample: for each slot a count, and then that many numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import FormatError, ShapeError, WorkerError
from gpugraph.fluid.dataloader._feeds import LodBatch
from gpugraph.static.variable import Variable

#: How much text is parsed at once.
_CHUNK_BYTES = 1 << 18


def _offsets(counts: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([[0], np.cumsum(counts)])


def _runs(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """The positions of `counts[i]` items from each `starts[i]`."""
    offsets = _offsets(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])  # type: ignore[no-any-return]


class Slot(NamedTuple):
    """The values of some samples, and where each sample's values start."""

    values: NDArray[Any]
    offsets: NDArray[Any]

    def part(self, start: int, end: int) -> Slot:
        offsets = self.offsets[start : end + 1]
        return Slot(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def reordered(self, order: NDArray[Any]) -> Slot:
        counts = np.diff(self.offsets)[order]
        return Slot(self.values[_runs(self.offsets[order], counts)], _offsets(counts))

    def without_zeros(self) -> Slot:
        """A sample that has nothing else keeps one."""
        kept = np.abs(self.values) >= 1e-6
        values, starts = np.where(kept, self.values, 0), self.offsets[:-1]
        kept[starts[~np.logical_or.reduceat(kept, starts)]] = True
        return Slot(values[kept], _offsets(kept)[self.offsets])


Samples = list[Slot]


def count_of(samples: Samples) -> int:
    return len(samples[0].offsets) - 1 if samples else 0


def joined(groups: Sequence[Samples]) -> Samples:
    return [
        Slot(
            np.concatenate([x.values for x in slots]),
            _offsets(np.concatenate([np.diff(x.offsets) for x in slots])),
        )
        for slots in zip(*groups, strict=True)
    ]


def _numbers(words: NDArray[Any], is_float: bool) -> NDArray[Any]:
    if is_float:
        return np.fromiter(map(float, words), np.float32, len(words))
    try:
        return np.fromiter(map(int, words), np.int64, len(words))
    except OverflowError:  # ids are unsigned in the file, and keep their bits
        return np.array([int(x) % 2**64 for x in words], np.uint64).view(np.int64)


def _parsed(lines: Sequence[bytes], variables: Sequence[Variable]) -> Samples:
    """All the lines at once, a slot at a time. Words after the last slot are left unread."""
    split = list(filter(None, map(bytes.split, lines)))
    if not split:
        return []
    bounds = _offsets(np.fromiter(map(len, split), np.int64, len(split)))
    words = np.fromiter(chain.from_iterable(split), object, bounds[-1])
    at, ends, samples = bounds[:-1], bounds[1:], []
    for var in variables:
        if (at >= ends).any():
            raise ValueError(f"it ends before the slot {var.name!r}")
        counts = _numbers(words[at], False)
        if (counts < 1).any() or (counts >= ends - at).any():
            raise ValueError(f"the slot {var.name!r} needs a count above 0, and that many values")
        values = _numbers(words[_runs(at + 1, counts)], var._dtype.kind == "f")
        samples.append(Slot(values, _offsets(counts)))
        at = at + 1 + counts
    return samples


def _chunks(text: IO[bytes], variables: Sequence[Variable], what: str) -> Iterator[Samples]:
    before = 0
    while lines := text.readlines(_CHUNK_BYTES):
        try:
            samples = _parsed(lines, variables)
        except ValueError:
            for number, line in enumerate(lines, before + 1):
                try:
                    _parsed([line], variables)
                except ValueError as error:
                    raise FormatError(f"line {number} of {what} is no sample: {error}") from None
            raise
        before += len(lines)
        if samples:
            yield samples


def read(path: str, command: str, variables: Sequence[Variable]) -> Iterator[Samples]:
    """The samples of a file, which goes through the shell command first."""
    import subprocess  # which most programs never need

    commands = ["gzip -dc"] * path.endswith(".gz") + [command] * (
        command.strip() not in ("", "cat")
    )
    with ExitStack() as stack:
        text: Any = stack.enter_context(open(path, "rb"))
        started = []
        for each in commands:
            process = subprocess.Popen(each, shell=True, stdin=text, stdout=subprocess.PIPE)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
            text.close()
            text = process.stdout
        yield from _chunks(text, variables, f"{path} after `{commands[-1]}`" if commands else path)
        for process in reversed(started):
            # One whose output the next has stopped reading ends by SIGPIPE.
            if (status := process.wait()) not in (0, -13, 141):
                raise WorkerError(f"`{process.args!s}` ended with status {status} on {path}")


def as_batch(samples: Samples, variables: Sequence[Variable]) -> LodBatch:
    """A slot with LoD is a column of values, and any other has its variable's shape."""
    arrays, lods = [], []
    for (values, offsets), var in zip(samples, variables, strict=True):
        lods.append((tuple(offsets.tolist()),) if var.lod_level else ())
        shape, count = var._shape, len(offsets) - 1
        if var.lod_level:
            shape = (-1, 1)
        elif shape.count(-1) > 1:
            shape = (count, *shape[1:])
        try:
            if not var.lod_level and (offsets != np.arange(count + 1) * offsets[1]).any():
                raise ValueError("their counts differ")
            arrays.append(values.reshape(shape).copy())
        except ValueError as error:
            raise ShapeError(
                f"the {count} samples of the slot {var.name!r} do not make shape {list(shape)}: "
                f"{error}; pad them, or give the variable lod_level=1"
            ) from None
    return LodBatch(arrays, lods)
