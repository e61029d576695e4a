"""Holders of values with levels of detail (LoD), which say which rows belong to which image."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.dtypes import VarType
from gpugraph.core.lod import Holder, Lod, from_lengths, is_valid, lod_of, with_lod
from gpugraph.core.modes import state
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, revision, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid._arguments import integers
from gpugraph.graph.program import Program, on_place
from gpugraph.ops.sequence.lod import lod_reset

__all__ = ["create_lod_tensor", "create_random_int_lodtensor"]


def _checked_place(what: str, place: Any) -> Place:
    if not isinstance(place, Place):
        raise ArgumentTypeError(f"{what}: place must be a CPUPlace or a CUDAPlace, got {place!r}")
    return place


def _levels(levels: Any) -> Lod:
    if not all(np.ndim(level) == 1 for level in levels):
        raise ArgumentTypeError(f"a LoD is a list of lists of integers, got {levels!r}")
    return tuple(tuple(integers(level)) for level in levels)


class LoDTensor(Holder):
    """A holder of values, as in a scope. `numpy.array(tensor)` reads them."""

    def __init__(self, recursive_sequence_lengths: Sequence[Sequence[int]] = ()) -> None:
        self._tensor: Tensor | None = None
        self._lod: Lod = ()
        self._copies: dict[Place, Any] = {}
        #: Whether nothing else has `_tensor`, so that runs may change it.
        self._is_own = False
        if len(recursive_sequence_lengths):
            self.set_recursive_sequence_lengths(recursive_sequence_lengths)

    @cached_property
    def _followers(self) -> weakref.WeakKeyDictionary[Program, str]:
        """The programs that have this as a weight, with its name there."""
        return weakref.WeakKeyDictionary()

    def set(self, array: Any, place: Place, zero_copy: bool = False) -> None:
        """Take a copy of `array`, whatever `zero_copy` says. The LoD stays."""
        if isinstance(array, list | tuple):
            array = np.array(array)
        given = on_place(_unwrapped(array), _checked_place("set", place))
        self._hold(wrap(given._value_on(place), place))

    def shape(self) -> list[int]:
        """The lengths of the axes; `[0]` before there is a value."""
        return [0] if self._tensor is None else list(self._tensor._shape)

    def lod(self) -> list[list[int]]:
        """For each level, the offsets at which its groups start, and the last one's end."""
        return [list(level) for level in self._lod]

    def recursive_sequence_lengths(self) -> list[list[int]]:
        """`lod` as lengths."""
        return [np.diff(level).tolist() for level in self._lod]

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        """Group the rows by offsets, such as `[[0, 2, 5]]`."""
        if not is_valid(levels := _levels(lod), self.shape()[0] or None):
            raise ArgumentError(
                f"the offsets {list(map(list, levels))} are no LoD for shape {self.shape()}: each "
                "level must ascend from 0 to the size of the next, and the last to the row count"
            )
        self._lod = levels
        if self._is_own:
            with_lod(self._value(), levels)
            revision.advance()

    def set_recursive_sequence_lengths(
        self, recursive_sequence_lengths: Sequence[Sequence[int]]
    ) -> None:
        """Group the rows by counts, such as `[[2, 3]]`."""
        self.set_lod(from_lengths(*_levels(recursive_sequence_lengths)))

    def has_valid_recursive_sequence_lengths(self) -> bool:
        """Whether the LoD accounts for exactly the rows that there are."""
        return is_valid(self._lod, self.shape()[0] or None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._value().numpy(), dtype)

    def __repr__(self) -> str:
        return f"LoDTensor(shape={self.shape()}, lod={self.lod()})"

    def __str__(self) -> str:
        return repr(self) if self._tensor is None else f"{self!r}\n{np.array(self)}"

    # Programs call these of Paddle's private names.

    def _dtype(self) -> VarType:
        return self._value().dtype

    def _place(self) -> Place:
        return self._value().place

    def _get_dims(self) -> list[int]:
        return self.shape()

    def _share_data_with(self, other: LoDTensor) -> LoDTensor:
        """Take the present values of `other`. Later changes to either do not reach the other."""
        self._take(other._as_tensor())
        return self

    def _copy(self, place: Place) -> LoDTensor:
        return LoDTensor._of(on_place(self._as_tensor(), _checked_place("_copy", place)))

    def _numel(self) -> int:
        return math.prod(self.shape())

    def _is_initialized(self) -> bool:
        return self._tensor is not None

    @staticmethod
    def _of(tensor: Tensor) -> LoDTensor:
        """A new holder of a tensor that nobody will change. Plans need not look at it."""
        holder = LoDTensor()
        holder._tensor, holder._lod = tensor, lod_of(tensor)
        return holder

    def _value(self) -> Tensor:
        if self._tensor is None:
            raise ArgumentError("the LoDTensor has no value; give it one with set(array, place)")
        return self._tensor

    def _clear(self) -> None:
        self._tensor, self._lod, self._copies, self._is_own = None, (), {}, False
        revision.advance()

    def _take(self, tensor: Tensor) -> None:
        """`_hold`, with the tensor's LoD."""
        self._hold(tensor)
        self.set_lod(lod_of(tensor))

    def _hold(self, tensor: Tensor) -> None:
        """Take on the values of a tensor that nobody will change."""
        if self._is_own and not self._followers and tensor._place is self._value()._place:
            own = self._value()
            own._data, own._shared = own._place._backend.freeze(tensor._data), False
        else:
            self._tensor, self._is_own = tensor, False
        self._copies = {}
        revision.advance()
        for program, name in self._followers.items():
            program._weights, program._copies = {**program._weights, name: tensor}, {}

    def _on(self, place: Place) -> Any:
        if self._is_own or place not in self._copies:
            self._copies[place] = place._backend.freeze(self._value()._value_on(place))
        return self._copies[place]

    def _own(self, place: Place) -> Tensor:
        """Its tensor, moved to `place`, for the runs of a static graph to read and update."""
        if not self._is_own or self._value()._place is not place:
            self._tensor = with_lod(wrap(self._on(place), place), self._lod)
            self._is_own, self._copies = True, {}
            revision.advance()
        return self._value()

    def _as_tensor(self) -> Tensor:
        """The present values and LoD as a dygraph Tensor."""
        held = self._value()
        return with_lod(wrap(held._value_on(held._place), held._place), self._lod)


class LoDTensorArray(list[LoDTensor]):
    """The value of a tensor array, as it is fetched."""

    def _move_to_list(self) -> list[LoDTensor]:
        moved, self[:] = list(self), []
        return moved


def _unwrapped(value: Any) -> Any:
    return value._as_tensor() if isinstance(value, LoDTensor) else value


class _Inside(LoDTensor):
    """What `Tensor.value()` gives. It reads and writes the tensor, which stays on its place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._is_own = tensor, False

    def get_tensor(self) -> LoDTensor:
        return self

    @property
    def _lod(self) -> Lod:
        self._value()._note_read()
        return lod_of(self._value())

    @_lod.setter
    def _lod(self, lod: Lod) -> None:
        own = self._value()
        if state.tracer is not None and state.tracer.has_seen(own) and lod:
            state.tracer.note_write(own, lod_reset(own, target_lod=lod[-1]))
        with_lod(own, lod)

    def _hold(self, tensor: Tensor) -> None:
        own = self._value()
        if (own._shape, own._dtype) != (tensor._shape, tensor._dtype):
            # Its gradient and history were of the old shape.
            stopped = own.stop_gradient
            own._data, own._shared = tensor._value_on(own._place), False
            own._node = own._parked = None
            own.stop_gradient = stopped
        own.set_value(tensor)


def _inside(self: Tensor) -> _Inside:
    """`x.value().get_tensor()` is a LoDTensor through which to read or set values and LoD."""
    return _Inside(self)


Tensor.value = _inside


def create_lod_tensor(
    data: Any, recursive_seq_lens: Sequence[Sequence[int]], place: Place
) -> LoDTensor:
    """A LoDTensor from an array, another LoDTensor, or a list of sequences."""
    if isinstance(data, list):
        if (lengths := [[len(part) for part in data]]) != list(map(list, recursive_seq_lens)):
            raise ArgumentError(f"data has lengths {lengths}, expected {recursive_seq_lens}")
        data = np.array([item for part in data for item in part])[..., None]
    tensor = LoDTensor()
    tensor.set(data, place)
    tensor.set_recursive_sequence_lengths(recursive_seq_lens)
    return tensor


def create_random_int_lodtensor(
    recursive_seq_lens: Sequence[Sequence[int]],
    base_shape: Sequence[int],
    place: Place,
    low: int,
    high: int,
) -> LoDTensor:
    """Rows of `base_shape` with int64 values from `low` to `high`, from NumPy's global stream."""
    shape = [sum(recursive_seq_lens[-1]), *base_shape]
    values = np.random.randint(low, high + 1, math.prod(shape)).astype(np.int64)
    return create_lod_tensor(values.reshape(shape), recursive_seq_lens, place)
