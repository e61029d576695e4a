"""Steps some rows of a sparse table and of its accumulators, in place."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.core.dtypes import INT64
from gpugraph.core.modes import state
from gpugraph.core.row_gradient import RowGradient
from gpugraph.core.tensor import LENT, Tensor, revision
from gpugraph.core.undo import Undo
from gpugraph.primitives import table_rows


class Rows(Tensor):
    """A copy of some rows of a table. What is assigned to it goes to the table."""

    __slots__ = ("_ids", "_table", "_undo")

    def __init__(self, table: Tensor, ids: Tensor, readable: Tensor, undo: Undo | None) -> None:
        self._table, self._ids, self._undo, self._place = table, ids, undo, table._place
        self._data = table_rows.take(table, readable, "the ids of a sparse gradient")._data

    def _assign(self, array: Array) -> None:
        table, ids = self._table, self._ids._data
        backend = table._place._backend
        # A plan makes the write in place by itself.
        if self._undo is None or state.capture is not None or table._shared is True:
            table._assign(backend.put_rows(table._data, ids, array))
            return
        table._note_change()
        if table._shared is not LENT:  # others may hold the present array
            table._data, table._shared = backend.copy(table._data), LENT
        revision.advance()
        own = table._data
        self._undo.writes.append(partial(backend.put_rows, own, ids, self._data, out=own))
        backend.put_rows(own, ids, array, out=own)


def touched(
    stepped: Sequence[Sequence[Tensor]], grads: Sequence[Tensor], undo: Undo | None
) -> tuple[list[Sequence[Tensor]], list[Tensor]]:
    """Columns of parameters and accumulators, and the gradients, as the rows that those have."""
    parts = [cast(RowGradient, g).merged() for g in grads]
    # The rule also runs where there is no id, on the first row, but that result is never stored.
    first = P.full(grads[0]._place, (1,), 0, INT64)
    indices = [(ids, P.maximum(ids, first)) for ids, _ in parts]
    columns: list[Sequence[Tensor]] = [
        [Rows(x, *index, undo) for x, index in zip(column, indices, strict=True)]
        for column in stepped
    ]
    return columns, [rows for _, rows in parts]
