"""Writes the MultiSlot text that a `Dataset` reads, usually as its `pipe_command`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from gpugraph.batch import batch
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.reader._threads import Reader

__all__ = ["DataGenerator", "MultiSlotDataGenerator", "MultiSlotStringDataGenerator"]


class DataGenerator:
    """A subclass defines `generate_sample`. A sample is a list of (slot name, list of values)."""

    # Subclasses often leave out the call of `__init__`.
    batch_size_ = 32

    def set_batch(self, batch_size: int) -> None:
        """How many samples `generate_batch` gets at once."""
        self.batch_size_ = batch_size

    def generate_sample(self, line: str | None) -> Reader:
        """A reader of the samples that a line of input gives."""
        raise NotImplementedError("define generate_sample(self, line) in your DataGenerator")

    def generate_batch(self, samples: list[Any]) -> Reader:
        """A reader of the samples to write for these."""
        return lambda: samples

    def run_from_stdin(self) -> None:
        """Write the samples of each line of the standard input to the standard output."""
        self._write(sys.stdin)

    def run_from_memory(self) -> None:
        """Write the samples of `generate_sample(None)`."""
        self._write([None])

    def _write(self, lines: Iterable[str | None]) -> None:
        samples = (x for line in lines for x in self.generate_sample(line)() if x is not None)
        for group in batch(lambda: samples, self.batch_size_)():
            sys.stdout.write("".join(map(self._gen_str, self.generate_batch(group)())))

    def _gen_str(self, line: Any) -> str:
        raise NotImplementedError("subclass MultiSlotDataGenerator, not DataGenerator itself")


def _slots(sample: Any) -> Sequence[tuple[str, Sequence[Any]]]:
    if not isinstance(sample, list | tuple | zip):
        raise ArgumentTypeError(f"a sample is a list of (name, list of values), got {sample!r}")
    return list(sample)


def _line(slots: Iterable[tuple[str, Sequence[Any]]]) -> str:
    return " ".join([f"{len(x)} {' '.join(map(str, x))}" for _, x in slots]) + "\n"


class MultiSlotStringDataGenerator(DataGenerator):
    """Its values are text already, and are not checked."""

    def _gen_str(self, line: Any) -> str:
        return _line(_slots(line))


class MultiSlotDataGenerator(DataGenerator):
    """Its values are numbers, and every sample has the slots of the first."""

    _names: list[str] | None = None

    def _gen_str(self, line: Any) -> str:
        slots = _slots(line)
        names = [name for name, _ in slots]
        self._names = self._names or names
        if names != self._names:
            raise ArgumentError(f"a sample has the slots {names}, but the first had {self._names}")
        for name, values in slots:
            if not len(values) or not all(issubclass(t, Real) for t in set(map(type, values))):
                raise ArgumentError(f"the slot {name!r} needs one or more numbers, got {values!r}")
        return _line(slots)
