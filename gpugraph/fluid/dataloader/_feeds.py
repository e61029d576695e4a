"""Samples as the batches that a static graph's variables take, and batches as its feeds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.lod import Lod, from_lengths, lod_of, with_lod
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.fluid.dataloader import _batches
from gpugraph.fluid.lod_tensor import LoDTensor, _checked_place
from gpugraph.static.program import Program, find_variable
from gpugraph.static.variable import Variable


class LodBatch(NamedTuple):
    """For each field, its array on the host and its LoD."""

    arrays: _batches.Batch
    lods: Sequence[Lod]

    def staged(self, place: Place) -> LodBatch:
        return LodBatch(_batches.staged(self.arrays, place), self.lods)

    def tensors(self, place: Place) -> list[Tensor]:
        found = _batches.upload(self.arrays, place)
        return [with_lod(x, lod) if lod else x for x, lod in zip(found, self.lods, strict=True)]

    def holders(self, place: Place) -> list[LoDTensor]:
        return [LoDTensor._of(x) for x in self.tensors(place)]

    def feed(self, variables: Sequence[Variable], place: Place) -> dict[str, LoDTensor]:
        return {var.name: x for var, x in zip(variables, self.holders(place), strict=True)}


def variables_of(feed_list: Any, program: Program | None = None) -> list[Variable]:
    if not isinstance(feed_list, Iterable) or isinstance(feed_list, str):
        raise ArgumentTypeError(f"feed_list must be a list of Variables, got {feed_list!r}")
    found = [find_variable(x, program) if isinstance(x, str) else x for x in feed_list]
    for x in found:
        if not isinstance(x, Variable):
            raise ArgumentTypeError(f"feed_list takes Variables or names, got {type(x).__name__}")
    return found


def places_of(places: Any) -> list[Place]:
    listed = places if isinstance(places, list | tuple) else [places]
    if places is None or not listed:
        raise ArgumentError("places is needed, such as fluid.cpu_places() or fluid.cuda_places()")
    return [_checked_place("places", place) for place in listed]


def _check_count(what: str, count: int, variables: Sequence[Variable]) -> None:
    if count != len(variables):
        names = [var.name for var in variables]
        raise ShapeError(f"{what} has {count} fields, expected {len(names)}, for {names}")


def _joined(sequences: Sequence[Any], dtype: Any) -> NDArray[Any]:
    """The items of all the sequences, one after another."""
    if sequences and all(type(x) is np.ndarray and x.size for x in sequences):
        return np.concatenate(sequences, dtype=dtype, casting="unsafe")
    return np.array(list(chain.from_iterable(sequences)), dtype)


def _field(var: Variable, values: Sequence[Any]) -> tuple[NDArray[Any], Lod]:
    lengths: list[list[int]] = []
    try:
        for _ in range(var.lod_level):
            values = list(chain.from_iterable(values)) if lengths else values
            lengths.append(list(map(len, values)))
        array = _joined(values, var._dtype) if lengths else np.array(values, var._dtype)
    except (TypeError, ValueError) as error:
        raise ShapeError(
            f"the samples for {var.name!r} do not make one {var._dtype} array with lod_level "
            f"{var.lod_level}; if their lengths differ, pad them or raise lod_level ({error})"
        ) from None
    shape = var._shape
    if shape and array.ndim != len(shape) and shape.count(-1) < 2:
        try:
            array = array.reshape(shape)
        except ValueError:
            raise ShapeError(
                f"the samples for {var.name!r} make shape {list(array.shape)}, which cannot be "
                f"reshaped to {list(shape)}"
            ) from None
    return np.asarray(array, order="C"), from_lengths(*lengths)


def from_samples(variables: Sequence[Variable], samples: Iterable[Any]) -> LodBatch:
    """Each field takes its variable's element type, rank and levels of LoD."""
    columns = _batches.columns(samples) or [()] * len(variables)
    _check_count("a sample", len(columns), variables)
    fields = [_field(var, values) for var, values in zip(variables, columns, strict=True)]
    return LodBatch([array for array, _ in fields], [lod for _, lod in fields])


def from_fields(variables: Sequence[Variable], batch: Any) -> LodBatch:
    """Arrays or LoDTensors, taken as they are."""
    fields = _batches.fields(batch, "a batch")
    _check_count("a batch", len(fields), variables)
    return LodBatch(_batches.as_arrays(fields), [lod_of(x) for x in fields])


def without_lod(variables: Sequence[Variable], arrays: _batches.Batch) -> LodBatch:
    _check_count("a batch", len(arrays), variables)
    return LodBatch(arrays, [()] * len(arrays))


def next_group(batches: Iterator[Any], count: int, drop_last: bool) -> list[Any]:
    """A batch for each of `count` places, or fewer at the end. Raises StopIteration after that."""
    group = list(islice(batches, count))
    if len(group) < (count if drop_last else 1):
        raise StopIteration
    return group


def next_feeds(
    batches: Iterator[LodBatch],
    variables: Sequence[Variable],
    places: Sequence[Place],
    return_list: bool = False,
    drop_last: bool = True,
) -> list[Any]:
    """What a loop over a loader gives: for each place a dict by name, or else a list."""
    pairs = zip(next_group(batches, len(places), drop_last), places, strict=False)
    return [x.holders(place) if return_list else x.feed(variables, place) for x, place in pairs]
