"""The gradient of a sparse table, held as ids and rows: Paddle's `SelectedRows`.

It is a Tensor of the table's shape, whose array is made when something first reads `_data`. So only
the code that gains from rows has to know of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeGuard

from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import INT64
from gpugraph.core.tensor import ZEROS, Cleared, Tensor, wrap

#: Int64 ids, and a row for each. An id of -1 stands for no row.
Part = tuple[Tensor, Tensor]


class RowGradient(Tensor):
    __slots__ = ("_dense", "_table_shape", "is_merged", "parts")

    def __init__(self, shape: Shape, parts: Sequence[Part], is_merged: bool = False) -> None:
        self._table_shape, self._place = shape, parts[0][1]._place
        #: They add up to the gradient. There are none once it has been given other values.
        self.parts = parts
        #: Whether it has one part, as the kernel `merge_rows` leaves it.
        self.is_merged = is_merged
        self._dense: Tensor | None = None
        self._node, self._shared = None, False

    @property
    def _shape(self) -> Shape:
        return self._table_shape if self._dense is None else self._dense._shape

    @property
    def _dtype(self) -> DType:
        return (self.parts[0][1] if self._dense is None else self._dense)._dtype

    @property
    def _data(self) -> Array:
        if self._dense is None:
            backend, (ids, rows) = self._place._backend, self.merged()
            zeros = backend.broadcast_to(backend.full((), 0, self._dtype), self._shape)
            self._dense = wrap(backend.put_rows(zeros, ids._data, rows._data), self._place)
        return self._dense._data

    @_data.setter
    def _data(self, array: Array) -> None:
        self._dense, self.parts = wrap(array, self._place), ()

    @property
    def _cleared(self) -> Cleared:
        return _NO_ROWS if self.parts else ZEROS

    @property
    def count(self) -> int:
        """Of its rows, with repeats."""
        return sum([ids._shape[0] for ids, _ in self.parts])

    def merged(self) -> Part:
        """Each id once, with the sum of its rows."""
        if not self.is_merged:
            place, backend = self._place, self._place._backend
            ids, rows = (
                backend.concat([x._data for x in column], 0) if column[1:] else column[0]._data
                for column in zip(*self.parts, strict=True)
            )
            ids, rows = backend.merge_rows(ids, rows, self._table_shape[0])
            self.parts, self.is_merged = [(wrap(ids, place), wrap(rows, place))], True
        return self.parts[0]

    def sizes(self) -> tuple[Any, ...]:
        """All that a plan which reads it depends on."""
        return self._dtype, self.is_merged, *(rows._shape for _, rows in self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap(self._value_on(self._place), self._place).__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return wrap(self._value_on(self._place), self._place)


class _NoRows(Cleared):
    def zeros_for(self, x: Tensor) -> Tensor:
        place, full = x._place, x._place._backend.full
        ids, rows = full((0,), 0, INT64), full((0, x._shape[1]), 0, x._dtype)
        return RowGradient(x._shape, [(wrap(ids, place), wrap(rows, place))], True)


_NO_ROWS = _NoRows()


def has_rows(grad: Any) -> TypeGuard[RowGradient]:
    return type(grad) is RowGradient and bool(grad.parts)


def rows_of(table: Tensor) -> RowGradient | None:
    """Its gradient, if only sparse lookups gave it that."""
    grad = getattr(table._node or table._any_node(), "grad", None)
    return grad if type(grad) is RowGradient and grad.count else None


def stored(grads: Sequence[Tensor]) -> list[Tensor]:
    """Each gradient, or else its merged rows, which have the same norm."""
    return [g.merged()[1] if type(g) is RowGradient and g.parts else g for g in grads]


def restored(grad: Tensor, values: Tensor, keeps_zeros: bool = True) -> Tensor:
    """A gradient like `grad`, from an elementwise function of what `stored` gave for it."""
    if type(grad) is not RowGradient or not grad.parts:
        return values
    return RowGradient(grad._shape, [(grad.merged()[0], values)], keeps_zeros)
