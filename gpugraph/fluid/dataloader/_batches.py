"""A batch on its way from a reader to tensors: checked, staged by a thread, then uploaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import cuda
from gpugraph.core.dtypes import VAR_TYPES
from gpugraph.core.exchange import uint16_as_float16
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace, CUDAPlace, Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError

Batch = list[NDArray[Any]]


def single_place(places: Any) -> Place | None:
    found = list(places) if isinstance(places, list | tuple) else [places]
    if len(found) != 1:
        raise ArgumentError(f"a DataLoader feeds one place in dygraph mode, not {len(found)}")
    if found[0] is None or isinstance(found[0], Place):
        return found[0]
    raise ArgumentTypeError(f"places takes a place such as CUDAPlace(0), not {found[0]!r}")


def destination(asked: Place | None) -> Place:
    """The guard's place comes first: Paddle would copy the batch there at its first use."""
    return state.place or asked or CPUPlace()


def fields(group: Any, what: str) -> Sequence[Any]:
    if type(group) in (tuple, list):
        return group  # type: ignore[no-any-return]
    if isinstance(group, Mapping | str | bytes) or not isinstance(group, Iterable):
        raise ArgumentTypeError(
            f"{what} must be a list or tuple of arrays or numbers, not {type(group).__name__}"
        )
    return list(group)


def columns(samples: Iterable[Any]) -> list[Any]:
    """For each field, its values in all the samples."""
    rows = [tuple(fields(sample, "a sample")) for sample in samples]
    if len(counts := {len(row) for row in rows}) > 1:
        raise ShapeError(f"the samples of a batch have different numbers of fields: {counts}")
    return list(zip(*rows, strict=True))


def _array(field: Any, position: int) -> NDArray[Any]:
    try:
        array = np.array(field, order="C")
    except ValueError as error:
        raise ShapeError(
            f"field {position} of a batch is not one array, usually since its samples differ in "
            f"shape; pad them ({error})"
        ) from None
    dtype = array.dtype.newbyteorder("=")
    if dtype == np.uint16:
        return uint16_as_float16(array)
    if dtype not in VAR_TYPES:
        raise DTypeError(f"field {position} of a batch has dtype {dtype}, which no tensor can have")
    return array.astype(dtype, copy=False)


def as_arrays(batch: Any) -> Batch:
    """New arrays, since a reader may reuse its own for the next batch."""
    return [_array(field, i) for i, field in enumerate(fields(batch, "a batch"))]


def default_collate_fn(batch: Sequence[Any]) -> Batch:
    """Stack the samples field by field. A sample that is an array is one field."""
    return as_arrays([batch] if isinstance(batch[0], np.ndarray | Tensor) else columns(batch))


class _Pinned(Batch):
    """A batch that a GPU can read where it lies."""


def staged(batch: Batch, place: Place) -> Batch:
    """The batch in the host memory that `place` reads fastest."""
    if not isinstance(place, CUDAPlace):
        return batch
    pinned = [cuda.pinned_empty(array.shape, array.dtype) for array in batch]
    for target, array in zip(pinned, batch, strict=True):
        target[...] = array
    return _Pinned(pinned)


def upload(batch: Batch, place: Place) -> list[Tensor]:
    """Tensors that take the arrays over. It runs in the thread that consumes the batch."""
    if isinstance(place, CPUPlace):
        return [wrap(array, place) for array in batch]
    direct = isinstance(batch, _Pinned) and isinstance(place, CUDAPlace)
    send = place._backend.from_pinned if direct else place._upload
    return [wrap(send(array), place) for array in batch]
