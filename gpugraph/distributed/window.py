"""Reductions among the ranks of one machine, through an MPI shared-memory window."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: How much of an array goes through the window at a time; little enough to stay in the cache.
PIECE_BYTES = 1 << 20
_LINE_BYTES = 64


class Window:
    """Each rank combines one share of every piece, in the order of the ranks, for all to copy."""

    def __init__(self, mpi: Any, ranks: Any, wait: Callable[[Any], None]) -> None:
        self._ranks, self._wait = ranks, wait
        size = ranks.size
        share_bytes = max(PIECE_BYTES // size // _LINE_BYTES, 1) * _LINE_BYTES
        self._window = mpi.Win.Allocate_shared(size * share_bytes, comm=ranks)
        self._window.Lock_all(mpi.MODE_NOCHECK)
        #: Only rank r writes `_cells[r]`: its terms of the others' shares, and its own result.
        self._cells = [
            np.frombuffer(self._window.Shared_query(r)[0], np.uint8, size * share_bytes).reshape(
                size, share_bytes
            )
            for r in range(size)
        ]

    def reduce_in_place(self, flat: NDArray[Any], combine: np.ufunc) -> None:
        cells = [each.view(flat.dtype) for each in self._cells]
        size, length = cells[0].shape
        for start in range(0, flat.size, size * length):
            piece = flat[start : start + size * length]
            shares = [piece[r * length : (r + 1) * length] for r in range(size)]
            self._reduce_piece(shares, cells, combine)

    def _reduce_piece(
        self, shares: list[NDArray[Any]], cells: list[NDArray[Any]], combine: np.ufunc
    ) -> None:
        me = self._ranks.rank
        own = shares[me]
        for r, share in enumerate(shares):
            if r != me:
                cells[me][r, : share.size] = share
        self._fence()
        total, *terms = (own if r == me else each[me, : own.size] for r, each in enumerate(cells))
        for term in terms:
            total = combine(total, term, out=cells[me][me, : own.size])
        self._fence()
        for r, share in enumerate(shares):
            share[:] = cells[r][r, : share.size]

    def _fence(self) -> None:
        self._window.Sync()
        self._wait(self._ranks.Ibarrier())
        self._window.Sync()

    def free(self) -> None:
        self._cells.clear()
        self._window.Unlock_all()
        self._window.Free()
