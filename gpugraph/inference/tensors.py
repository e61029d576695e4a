"""The inputs and outputs of a predictor."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.precision import name_of
from gpugraph.core.lod import Lod, is_valid, lod_of
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, DTypeError, ShapeError
from gpugraph.graph.program import on_place

Offsets = Sequence[Sequence[int]]


class DataType(enum.IntEnum):
    FLOAT32 = 0
    INT64 = 1
    INT32 = 2
    UINT8 = 3
    INT8 = 4
    FLOAT16 = 5
    BOOL = 6
    FLOAT64 = 7


class PlaceType(enum.IntEnum):
    UNK = -1
    CPU = 0
    GPU = 1


def get_num_bytes_of_data_type(dtype: DataType) -> int:
    """Of one element."""
    return np.dtype(DataType(dtype).name.lower()).itemsize


def _type_of(dtype: np.dtype[Any]) -> DataType:
    if (name := name_of(dtype).upper()) not in DataType.__members__:
        raise DTypeError(f"a predictor takes no values of {dtype}")
    return DataType[name]


def checked_lod(name: str, lod: Offsets, x: Tensor) -> Lod:
    levels = tuple(tuple(map(int, level)) for level in lod)
    if levels and not (x._shape and is_valid(levels, x._shape[0])):
        raise ShapeError(
            f"the LoD of input {name!r} is {list(map(list, levels))}, which does not fit its shape "
            f"{list(x._shape)}: a level has offsets from 0, such as [[0, 2, 5]] for five rows"
        )
    return levels


class PaddleBuf:
    """A flat copy of some numbers."""

    def __init__(self, values: Any = ()) -> None:
        self.reset(values)

    def reset(self, values: Any) -> None:
        self._values: NDArray[Any] = np.array(values).ravel()

    def tolist(self, dtype: str) -> Any:
        return self._values.astype(dtype).tolist()

    def float_data(self) -> Any:
        return self.tolist("float32")

    def int32_data(self) -> Any:
        return self.tolist("int32")

    def int64_data(self) -> Any:
        return self.tolist("int64")

    def length(self) -> int:
        """In bytes."""
        return self._values.nbytes

    def empty(self) -> bool:
        return not self._values.size


class PaddleTensor:
    """An input or an output of `run`. Its `lod` has offsets."""

    def __init__(
        self, data: Any = None, name: str = "", lod: Offsets = (), copy: bool = True
    ) -> None:
        self.name, self.lod = name, [list(level) for level in lod]
        self.data = PaddleBuf(() if data is None else data)
        self.shape = [] if data is None else list(np.shape(data))
        given = self.data._values.dtype
        self.dtype = DataType.FLOAT32 if given == np.float64 else _type_of(given)

    def as_ndarray(self) -> NDArray[Any]:
        values = self.data._values
        if values.size != math.prod(self.shape):
            raise ShapeError(
                f"PaddleTensor {self.name!r} has {values.size} numbers for the shape {self.shape}"
            )
        return values.astype(DataType(self.dtype).name.lower()).reshape(self.shape)


class Handle:
    """A named input or output, which keeps its values and LoD from run to run."""

    def __init__(self, name: str, place: Place, declared: Sequence[int], dtype: Any) -> None:
        self._name, self._place = name, place
        #: What it has until it has values.
        self._shape, self._dtype = list(declared), dtype
        self._tensor: Tensor | None = None
        self._lod: Offsets = ()

    def _held(self) -> Tensor:
        if self._tensor is None:
            raise ArgumentError(
                f"{self._name!r} has no values; copy_from_cpu gives them to an input, and a run "
                "to an output"
            )
        return self._tensor

    def _take(self, result: Tensor) -> None:
        self._tensor, self._lod = result, lod_of(result)

    def copy_from_cpu(self, data: Any) -> None:
        """Take a copy of an array, and its shape."""
        given = on_place(np.asarray(data) if isinstance(data, list) else data, self._place)
        self._tensor = wrap(given._value_on(self._place), self._place)

    def share_external_data(self, data: Any) -> None:
        """Read a tensor, or an array on the predictor's place, where it lies at each run."""
        self._tensor = on_place(data, self._place)
        self._lod = lod_of(self._tensor) or self._lod

    def copy_to_cpu(self) -> NDArray[Any]:
        return self._held().numpy()

    def reshape(self, shape: Sequence[int]) -> None:
        """As in Paddle, it is `copy_from_cpu` that decides the shape."""
        self._shape = list(shape)

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._shape if self._tensor is None else self._tensor._shape)

    def type(self) -> DataType:
        return _type_of(self._dtype if self._tensor is None else self._tensor._dtype)

    def lod(self) -> list[list[int]]:
        return [list(level) for level in self._lod]

    def set_lod(self, lod: Offsets) -> None:
        """Each level has offsets, such as `[[0, 2, 5]]`."""
        self._lod = [list(level) for level in lod]
