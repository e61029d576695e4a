"""Readers that are variables of a static graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.core.modes import state
from gpugraph.errors import ArgumentError, ArgumentTypeError, ModeError
from gpugraph.fluid.dataloader._static import StaticGeneratorLoader
from gpugraph.reader._threads import Reader
from gpugraph.static.program import Program, current_block
from gpugraph.static.variable import Variable

__all__ = ["create_py_reader_by_data", "double_buffer", "py_reader", "read_file"]


class _Reader(Variable):
    """Stands for a loader in a program."""

    _loader: StaticGeneratorLoader

    @property
    def queue(self) -> Any:
        return self._loader.queue

    def decorate_paddle_reader(self, paddle_reader: Reader) -> None:
        """Read from a reader of lists of samples."""
        self._loader.set_sample_list_generator(paddle_reader)

    def decorate_tensor_provider(self, func: Reader) -> None:
        """Read from a reader of batches."""
        self._loader.set_batch_generator(func)

    decorate_sample_list_generator = decorate_paddle_reader
    decorate_batch_generator = decorate_tensor_provider

    def start(self) -> None:
        self._loader.start()

    def reset(self) -> None:
        self._loader.reset()


def create_py_reader_by_data(
    capacity: int,
    feed_list: Sequence[Variable],
    name: str | None = None,
    use_double_buffer: bool = True,
) -> _Reader:
    """A reader whose fields are like these variables. `read_file` gives the fields."""
    if state.place is not None:
        raise ModeError("py_reader feeds a static graph; in a guard, use DataLoader.from_generator")
    loader = StaticGeneratorLoader(feed_list, capacity, use_double_buffer, iterable=False)
    name = f"{name}_reader" if name else state.names("create_py_reader")
    reader = _Reader(current_block(), VarType.READER, name, stop_gradient=True)
    reader._loader = loader
    return reader


def py_reader(
    capacity: int,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[Any],
    lod_levels: Sequence[int] | None = None,
    name: str | None = None,
    use_double_buffer: bool = True,
) -> _Reader:
    """A reader that keeps `capacity` batches ready. Each shape includes the batch's axis."""
    levels = [0] * len(shapes) if lod_levels is None else lod_levels
    if min(len(dtypes), len(levels)) < len(shapes):
        raise ArgumentError(
            f"py_reader: each of the {len(shapes)} shapes needs a dtype and a lod_level; got "
            f"{len(dtypes)} and {len(levels)}"
        )
    aside = Program().global_block()
    fields = [
        Variable(aside, name=f"field {index}", shape=shape, dtype=dtype, lod_level=level)
        for index, (shape, dtype, level) in enumerate(zip(shapes, dtypes, levels, strict=False))
    ]
    return create_py_reader_by_data(capacity, fields, name, use_double_buffer)


def _checked(what: str, reader: Any) -> _Reader:
    if not isinstance(reader, _Reader):
        raise ArgumentTypeError(f"{what} takes what py_reader returns, got {type(reader).__name__}")
    return reader


def read_file(reader: Variable) -> Variable | list[Variable]:
    """The variables that take the reader's next batch in each run; for one field, no list."""
    loader, prefix = _checked("read_file", reader)._loader, state.names("read_file")
    outputs = []
    for field in loader._variables:
        var = Variable(current_block(), name=state.names(f"{prefix}.tmp"), stop_gradient=True)
        var._describe_like(field)
        var.need_check_feed = field.need_check_feed
        outputs.append(var)
    loader._append_read(outputs)
    return outputs[0] if len(outputs) == 1 else outputs


def double_buffer(reader: Variable, place: Any = None, name: str | None = None) -> Variable:
    """The same reader, which now stages its batches in the memory that a GPU reads fastest."""
    _checked("double_buffer", reader)._loader._pin = True
    return reader
