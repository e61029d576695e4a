"""Concatenation of many small arrays, as of a recurrence's steps, with a launch for each layout."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.geometry import Walk, index_type, placed, steps
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.layout import Layout, order_like

#: The table costs an upload, and a part that takes longer than a launch gains from wide copies.
_FEWEST_PARTS, _LARGEST_PART = 8, 1 << 18


def _plan(part: Layout, out: Layout, parts: int) -> Launch:
    walk, size = Walk.of(part.shape, [steps(out), steps(part)]), math.prod(part.shape)
    sizes, strides = walk.padded(walk.rank)
    chosen = kernel("concat", Index=index_type(part, out), Value=out.dtype, RANK=walk.rank)
    return chosen.over(parts * size, count=parts * size, size=size, sizes=sizes, strides=strides)


class CudaJoining(Launcher):
    def concat(self, parts: Sequence[Array], axis: int, *, out: Array | None = None) -> Array:
        if len(parts) < _FEWEST_PARTS:
            return super().concat(parts, axis, out=out)
        #: By layout: each part's address, and where on the axis it starts.
        groups: dict[Layout, list[tuple[int, int]]] = defaultdict(list)
        first, length = parts[0], 0
        for x in parts:
            groups[Layout(x.shape, x.strides, x.dtype)].append((self.address(x), length))
            length += x.shape[axis]
        pays = 2 * len(groups) < len(parts) and all(
            math.prod(x.shape) <= _LARGEST_PART and x.dtype == (first if out is None else out).dtype
            for x in groups
        )
        if not (pays and memory_bound_cases.passes(memory_bound_cases.concat, self, first.dtype)):
            return super().concat(parts, axis, out=out)
        if out is None:
            shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
            out = self.empty(shape, first.dtype, order_like(first.shape, [first]))
        rows = np.array([*chain(*groups.values())], np.int64)
        rows[:, 1] *= out.strides[axis] // out.dtype.itemsize
        table, done = self.from_host(rows), 0
        for where, members in groups.items():
            launch = self.planned(_plan, where, placed(out), len(members))
            addresses = [table.data.ptr + done * rows.strides[0], self.address(out)]
            self.submit(launch, launch.arguments(addresses, ()), (table, parts, out))
            done += len(members)
        return out
