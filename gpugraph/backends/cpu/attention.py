"""Runs attention by blocks of heads and rows, whose scores stay in one thread's cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue
from gpugraph.backends.cpu._native import cache_floats
from gpugraph.backends.cpu.chains import lane_count
from gpugraph.backends.cpu.lowering import Lowering, Room
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import Shape
from gpugraph.backends.norms import LONGEST_ROW

#: The share of the second-level cache for a block's scores.
_CACHE_SHARE = 0.125
#: Rows come in these units, which are whole register tiles, and repay the reading of the keys.
_ROW_UNIT = 24
#: With fewer scores than this for a sample, blocks would cost more calls than they save.
_FEWEST_SCORES = 1 << 14
_MULTIPLY = Formula.single("multiply", 2)


def pays(scores: Shape) -> bool:
    _, heads, rows, keys = scores
    return rows >= _ROW_UNIT and keys <= LONGEST_ROW and heads * rows * keys >= _FEWEST_SCORES


def _blocks(scores: Shape, lanes: int) -> tuple[int, int]:
    """The heads and the rows of a block."""
    batch, heads, rows, keys = scores
    fitting = int(
        min(cache_floats() * _CACHE_SHARE / keys, math.ceil(batch * heads * rows / lanes))
    )
    if fitting < rows:
        return 1, min(max(fitting // _ROW_UNIT, 1) * _ROW_UNIT, rows)
    return math.ceil(heads / math.ceil(heads / (fitting // rows))), rows


class _Lane:
    """One thread's calls, and the buffers that they share."""

    def __init__(self, lowering: Lowering, room: Room, block: Shape, k: Array, v: Array) -> None:
        self.lowering, self.queue = lowering, lowering.queue
        self.queries = room((*block, k.shape[3]))
        self.scores, self.mask = (room((math.prod(block) * k.shape[2],)) for _ in range(2))
        self.panels = [
            room((block[0], (outputs + -outputs % self.queue.lanes) * inputs))
            for outputs, inputs in (k.shape[2:], v.shape[:1:-1])
        ]

    def pack(self, k: Array, v: Array) -> None:
        """The keys and the values of some heads, for the blocks that follow."""
        self.matrices = k.swapaxes(1, 2), v
        for matrix, panels in zip(self.matrices, self.panels, strict=True):
            self.queue.pack(matrix.swapaxes(1, 2)[:, :, None, None], panels[: len(k)])

    def attend(self, q: Array, mask: Array | None, scale: float, floor: float, out: Array) -> None:
        (heads, rows, depth), (k, v) = q.shape, self.matrices
        shape, epilogue = (heads, rows, v.shape[1]), NO_EPILOGUE
        scores = self.scores[: math.prod(shape)].reshape(shape)
        queries = self.queries.reshape(-1)[: q.size].reshape(heads, rows, depth)
        self.queue.copy(q, queries)
        if scale != 1:
            self.lowering.fused([queries, scale], _MULTIPLY, out=queries)
        if mask is not None:
            epilogue = Epilogue(residual=self.mask[: scores.size].reshape(shape))
            self.queue.copy(mask, epilogue.residual)
        self.queue.matmul(queries, k, self.panels[0][:heads], epilogue, scores)
        self.queue.softmax(scores, None, shape[2], floor, False, scores)
        self.queue.matmul(scores, v, self.panels[1][:heads], NO_EPILOGUE, out)


def record(
    operands: tuple[Array, Array, Array, Array | None],
    scale: float,
    floor: float,
    out: Array,
    room: Room,
    new_lowering: Callable[[], Lowering],
) -> tuple[Any, ...]:
    """Queues to run side by side."""
    q, k, v, mask = operands
    batch, all_heads, all_rows, _ = q.shape
    heads, rows = _blocks((*q.shape[:3], k.shape[2]), lane_count())
    blocks = list(
        itertools.product(range(batch), range(0, all_heads, heads), range(0, all_rows, rows))
    )
    lanes = [_Lane(new_lowering(), room, (heads, rows), k, v) for _ in blocks[: lane_count()]]
    packed = None
    for i, (n, head, row) in enumerate(blocks):
        lane, own = lanes[i * len(lanes) // len(blocks)], (n, slice(head, head + heads))
        if packed != (packed := (lane, n, head)):
            lane.pack(k[own], v[own])
        block = (*own, slice(row, row + rows))
        lane.attend(q[block], None if mask is None else mask[block], scale, floor, out[block])
    return tuple(lane.queue for lane in lanes)
