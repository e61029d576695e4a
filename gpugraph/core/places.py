"""Where tensors live. Equal places are one object, so that `is` compares them."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

from numpy.typing import NDArray

from gpugraph.backends import cpu, cuda
from gpugraph.backends.base import Array, Backend
from gpugraph.backends.layout import Shape
from gpugraph.core import random
from gpugraph.errors import ArgumentError, ArgumentTypeError, DeviceError

#: The environment variable that `gpugraph run --place` sets.
FORCING_VARIABLE = "GPUGRAPH_PLACE"
_ON_THE_CPU = "To run a program for a GPU on the CPU, use `gpugraph run --place cpu SCRIPT`"
PLACE_NAMES = r"cpu|cuda(:\d+)?"


class Place:
    """Base class of the places."""

    _backend: Backend
    #: Whether formulas run here only to infer shapes.
    _infers_shapes = False
    #: Whether an array can be another view of the same memory.
    _has_views = True

    @cached_property
    def _kernels(self) -> dict[object, Callable[..., Array]]:
        """Each primitive's kernel, bound at its first use here."""
        return {}

    def _upload(self, x: NDArray[Any]) -> Array:
        return self._backend.from_host(x)

    def _draw(self, shape: Shape, seed: int | None) -> Array:
        return self._backend.uniform(shape, *random.next_key(seed))

    def _equals(self, other: Place) -> bool:
        return self is other

    # Programs ask these of a tensor's `_place()`, directly or through a blank `Place()`.

    @property
    def _meant(self) -> Place:
        meant: Place = vars(self).get("_set_to", self)
        return meant

    def set_place(self, place: Place) -> None:
        if type(self) is not Place:
            raise ArgumentTypeError(f"{self!r} cannot change; call set_place on a core.Place()")
        vars(self)["_set_to"] = place._meant

    def is_cpu_place(self) -> bool:
        return isinstance(self._meant, CPUPlace)

    def is_gpu_place(self) -> bool:
        return isinstance(self._meant, CUDAPlace)

    def is_cuda_pinned_place(self) -> bool:
        return isinstance(self._meant, CUDAPinnedPlace)

    def gpu_device_id(self) -> int:
        if not isinstance(place := self._meant, CUDAPlace):
            raise ArgumentError(f"{place!r} is not a GPU")
        return place._id

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __repr__(self) -> str:
        return type(self).__name__


P = TypeVar("P", bound=Place)
_PLACES: dict[tuple[type[Place], Backend], Any] = {}


def _interned(kind: type[P], backend: Backend) -> P:
    fresh = object.__new__(kind)
    fresh._backend = backend
    place: P = _PLACES.setdefault((kind, backend), fresh)
    return place


class CPUPlace(Place):
    """Host memory; tensors are NumPy arrays."""

    def __new__(cls) -> CPUPlace:
        return _interned(cls, cpu.open_backend())


class CUDAPlace(Place):
    """One GPU; tensors are CuPy arrays. Raises DeviceError at once if the GPU cannot be used."""

    _id: int

    def __new__(cls, id: int) -> CUDAPlace:
        try:
            number = operator.index(id)
        except TypeError:
            raise ArgumentTypeError(f"CUDAPlace takes a device number, not {id!r}") from None
        if number < 0:
            raise ArgumentError(f"CUDAPlace({number}): device numbers start at 0")
        if (place := forced()) is not None:
            return cast(CUDAPlace, place)
        try:
            return _gpu(number)
        except DeviceError as error:
            if not cuda.device_count():
                error.args = (f"{str(error).rstrip('.')}. {_ON_THE_CPU}",)
            raise

    def get_device_id(self) -> int:
        return self._id

    def __reduce__(self) -> tuple[Any, ...]:
        return CUDAPlace, (self._id,)

    def __repr__(self) -> str:
        return f"CUDAPlace({self._id})"


def _gpu(number: int) -> CUDAPlace:
    place = _interned(CUDAPlace, cuda.open_backend(number))
    place._id = number
    return place


class CUDAPinnedPlace(Place):
    """Page-locked host memory, which a GPU reads faster. Operators here run on the CPU."""

    def __new__(cls) -> CUDAPinnedPlace:
        if isinstance(place := forced(), CPUPlace):
            return cast(CUDAPinnedPlace, place)
        if not cuda.device_count():
            cuda.open_backend(0)  # for the error that says what is missing
        return _interned(cls, cpu.open_backend())

    def _upload(self, x: NDArray[Any]) -> Array:
        pinned = cuda.pinned_empty(x.shape, x.dtype)
        pinned[...] = x
        return pinned


def named(text: str) -> Place:
    """The place written as "cpu", "cuda" or "cuda:N"."""
    if not re.fullmatch(PLACE_NAMES, text):
        raise ArgumentError(f"the place is {text!r}, expected 'cpu' or 'cuda:N'")
    return CPUPlace() if text == "cpu" else _gpu(int(text.partition(":")[2] or 0))


def forced() -> Place | None:
    """The place that stands in for every GPU and for the place of every guard, if one does."""
    text = os.environ.get(FORCING_VARIABLE)
    return named(text) if text else None


def gpu_count() -> int:
    """How many CUDAPlaces there are, emulated ones included."""
    # Scripts that insist on a GPU check for one first, and divide their batch by this number.
    return 1 if os.environ.get(FORCING_VARIABLE) else cuda.device_count()


def is_compiled_with_cuda() -> bool:
    """Whether `CUDAPlace(0)` works, which is what scripts ask this for."""
    return gpu_count() > 0


def default_place() -> Place:
    """The first GPU, or the one that a launcher gave this rank, if one works; else the CPU."""
    return CUDAPlace(cuda.own_gpu()) if gpu_count() else CPUPlace()
