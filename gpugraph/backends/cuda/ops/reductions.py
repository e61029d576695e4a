"""Reductions and argmax, as one or two launches of reduce.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpugraph.backends.base import Array, Reduction
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.geometry import (
    INT64,
    Walk,
    aligned,
    ceil_div,
    index_type,
    placed,
    power_of_two,
    steps,
)
from gpugraph.backends.cuda.launch.kernel import THREADS, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import Setting
from gpugraph.backends.layout import Layout, Shape
from gpugraph.errors import ShapeError

_OPERATIONS = {
    "sum": "Sum",
    "mean": "Sum",
    "prod": "Product",
    "max": "Largest",
    "min": "Smallest",
    "argmax": "FirstLargest",
    "argmin": "FirstSmallest",
}
_BLOCKS_PER_PROCESSOR = 8
#: A thread with more loads than this to do is worth a second launch.
_LONG = 32


class Plan(NamedTuple):
    launches: tuple[Launch, ...]
    partials: int


class Pass(NamedTuple):
    """One launch of reduce.cu."""

    kept: Walk
    reduced: Walk
    rows: bool
    width: int
    team: int
    chunks: int = 1

    @property
    def tiles(self) -> int:
        owned = 1 if self.rows else self.width
        return ceil_div(math.prod(self.kept.sizes), owned * (THREADS // self.team))

    def bind(self, divisor: int, **settings: Setting) -> Launch:
        length = math.prod(self.reduced.sizes)
        kept_sizes, kept_strides = self.kept.padded(self.kept.rank)
        reduced_sizes, reduced_strides = self.reduced.padded(self.reduced.rank)
        variant = kernel(
            "reduce",
            THREADS,
            ROWS=self.rows,
            WIDTH=self.width,
            KEPT=self.kept.rank,
            REDUCED=self.reduced.rank,
            **settings,
        )
        fixed = {
            "outputs": math.prod(self.kept.sizes),
            "length": length,
            "chunk": ceil_div(length, self.chunks * self.width) * self.width,
            "team_bits": self.team.bit_length() - 1,
            "tiles": self.tiles,
            "divisor": divisor,
        }
        walks = {
            "kept_sizes": kept_sizes,
            "kept_strides": kept_strides,
            "reduced_sizes": reduced_sizes,
            "reduced_strides": reduced_strides,
        }
        return Launch(variant, self.tiles * self.chunks, {**fixed, **walks})


def _first_pass(x: Layout, axes: Shape, out: Layout, processors: int) -> Pass:
    reduced_shape = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    kept, reduced = Walk.of(out.shape, [steps(x), steps(out)]), Walk.of(reduced_shape, [steps(x)])
    outputs, length = math.prod(kept.sizes), math.prod(reduced.sizes)
    rows = length > 1 and (outputs == 1 or abs(reduced.steps[0][0]) < abs(kept.steps[0][0]))
    fast, slow = (reduced, kept) if rows else (kept, reduced)
    first, *others = fast.steps[0] + slow.steps[0]
    width = 4 if first == 1 and fast.sizes[0] % 4 == 0 and aligned(x, 4, others) else 1

    loads = length // width if rows else length
    # With work for everyone, fewer threads per output spend less time on joining their totals.
    crowded = outputs * loads >= 16 * processors * _BLOCKS_PER_PROCESSOR * THREADS
    team = min(power_of_two(ceil_div(loads, 16 if crowded else 4)), THREADS)
    if rows:
        team = max(team, min(power_of_two(loads), 8))  # but whole cache lines at a time
    else:
        # Neighbouring threads must keep reading neighbouring outputs.
        plenty = outputs // width >= processors * _BLOCKS_PER_PROCESSOR * THREADS
        team = 1 if plenty else min(team, THREADS // min(power_of_two(outputs // width), 16))
    whole = Pass(kept, reduced, rows, width, team)
    if (each := loads // team) <= _LONG:
        return whole
    room = processors * _BLOCKS_PER_PROCESSOR // whole.tiles
    return whole._replace(chunks=max(min(room, each // 8), 1))


def _plan(gpu: Launcher, x: Layout, how: str, axes: Shape, out: Layout) -> Plan:
    outputs, length = math.prod(out.shape), math.prod(x.shape[axis] for axis in axes)
    if length == 0 and how not in ("sum", "mean", "prod"):
        raise ShapeError(f"{how}: an empty axis has no extreme, and the shape is {x.shape}")
    if outputs == 0:
        return Plan((), 0)
    first = _first_pass(x, axes, out, gpu.device.processors)
    direction, fast = "rows" if first.rows else "columns", first.width > 1 or first.chunks > 1
    if fast and not memory_bound_cases.passes(
        memory_bound_cases.reduction, gpu, x.dtype, direction
    ):
        first = first._replace(width=1, chunks=1)
    divisor = length if how == "mean" else 1
    settings: dict[str, Setting] = {
        "Index": index_type(x, out),
        "Value": x.dtype,
        "Result": out.dtype,
        "HOW": _OPERATIONS[how],
    }
    launch = first.bind(divisor, SECOND_PASS=False, **settings)
    if first.chunks == 1:
        return Plan((launch,), 0)
    team = min(power_of_two(ceil_div(first.chunks, 2)), THREADS // min(power_of_two(outputs), 4))
    kept, reduced = Walk((outputs,), ((1,), (1,))), Walk((first.chunks,), ((outputs,),))
    second = Pass(kept, reduced, False, 1, team).bind(divisor, SECOND_PASS=True, **settings)
    return Plan((launch, second), first.chunks * outputs)


def _run(gpu: Launcher, x: Array, how: str, axes: Shape, out: Array) -> Array:
    plan = gpu.planned(_plan, gpu, placed(x), how, axes, placed(out))
    partials = gpu.empty((plan.partials, 2), INT64) if plan.partials else None  # the widest Total
    for launch in plan.launches:
        gpu.run(launch, [x, partials, out])
    return out


def reduce(gpu: Launcher, x: Array, how: Reduction, axes: Shape, out: Array | None = None) -> Array:
    """`out` may have a dtype of its own."""
    if out is None:
        out = gpu.empty(tuple([1 if i in axes else n for i, n in enumerate(x.shape)]), x.dtype)
    return _run(gpu, x, how, tuple(axes), out)


def argmax(gpu: Launcher, x: Array, smallest: bool, out: Array | None = None) -> Array:
    if out is None:
        out = gpu.empty((*x.shape[:-1], 1), INT64)
    return _run(gpu, x, "argmin" if smallest else "argmax", (len(x.shape) - 1,), out)
