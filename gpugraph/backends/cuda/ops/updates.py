"""Work on many arrays at once: tables for update.cu and squares.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.geometry import Walk, ceil_div, placed, steps, wide
from gpugraph.backends.cuda.launch.kernel import Kernel, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import c_type
from gpugraph.backends.cuda.ops.elementwise import generate
from gpugraph.backends.formula import Scalar
from gpugraph.backends.layout import CHANNELS_LAST, DType, Layout, Order
from gpugraph.backends.updates import Update
from gpugraph.errors import DTypeError

_CHUNK = 4096
_SQUARES_CHUNK = 16384
_AXES = 4


class _Program(NamedTuple):
    kernel: Kernel
    scalars: tuple[tuple[int, DType], ...]  # each field's operand and dtype
    results: tuple[DType, ...]


class _Job(NamedTuple):
    """What the layouts of a job's arrays decide."""

    outs: tuple[tuple[Layout, int], ...]  # with their sizes in bytes
    blocks: int
    words: tuple[int, ...]  # of update.cu's Job, from `count` to `strides`


def _program(update: Update, dtypes: tuple[DType | None, ...]) -> _Program:
    formula = update.formula
    code, types = generate(formula, dtypes), formula.dtypes(dtypes)
    inputs = [dtype for dtype in dtypes if dtype is not None]
    made = [value - formula.arity for value in update.results]
    results = tuple(types[step][1] for step in made)
    names = ["result" if step == len(types) - 1 else f"v{step}" for step in made]
    fields = [f"const {c_type(dtype)}* x{i};" for i, dtype in enumerate(inputs)]
    fields += [f"{c_type(dtype)}* y{i};" for i, dtype in enumerate(results)]
    fields += [f"alignas(8) {c_type(dtype)} s{i};" for i, (_, dtype) in enumerate(code.scalars)]
    built = kernel(
        "update",
        INPUTS=len(inputs),
        FIELDS=" ".join(fields),
        LOADS=" ".join(f"LOAD({i})" for i in range(len(inputs))),
        FORMULA=code.statements + "".join(f" r{i}[lane] = {x};" for i, x in enumerate(names)),
        PACKS=" ".join(f"PACK({i})" for i in range(len(results))),
        STORES=" ".join(f"STORE({i})" for i in range(len(results))),
        WIDTH=16 // max(dtype.itemsize for dtype in (*inputs, *results)),
        CHUNK=_CHUNK,
    )
    return _Program(built, code.scalars, results)


def _order(inputs: Sequence[Layout]) -> Order | None:
    """Convolutions give their weights' gradients channels-last, and read their weights so."""
    images = [x for x in inputs if len(x.shape) == len(CHANNELS_LAST)]
    return CHANNELS_LAST if any(layout.is_dense(x, CHANNELS_LAST) for x in images) else None


def _plan_job(
    gpu: Launcher,
    inputs: tuple[Layout, ...],
    dtypes: tuple[DType, ...],
    results: tuple[DType, ...],
    order: Order | None,
) -> _Job | None:
    """None if the arrays need more axes than the kernel has."""
    if (given := tuple(x.dtype for x in inputs)) != dtypes:
        expected, found = (", ".join(map(str, each)) for each in (dtypes, given))
        raise DTypeError(f"the arrays of one update must be {expected}, got {found}")
    shape, order = inputs[0].shape, order or _order(inputs)
    outs = tuple((layout.dense(shape, d, order), layout.byte_size(shape, d)) for d in results)
    arrays = [outs[0][0], *(layout.broadcast(x, shape) for x in inputs)]
    walk = Walk.of(shape, [steps(x) for x in arrays])
    if len(walk.sizes) > _AXES:
        return None
    packed = walk.rank == 1 and all(
        step == 0 or (step == 1 and x.offset == 0)
        for x, (step,) in zip(inputs, walk.steps[1:], strict=True)
    )
    packed = packed and memory_bound_cases.passes(memory_bound_cases.update, gpu, results[0])
    (sizes, strides), count = walk.padded(_AXES), math.prod(shape)
    return _Job(outs, ceil_div(count, _CHUNK), (count, packed, *sizes, *strides[_AXES:]))


def _bind(
    gpu: Launcher,
    arrays: list[Array],
    dtypes: tuple[DType, ...],
    program: _Program,
    order: Order | None,
) -> tuple[list[Array], list[int], _Job]:
    addresses = [gpu.address(x) for x in arrays]
    plan = gpu.planned(_plan_job, gpu, tuple(map(placed, arrays)), dtypes, program.results, order)
    if plan is None:
        return _bind(
            gpu,
            [gpu.packed(x, order if x.shape == arrays[0].shape else None) for x in arrays],
            dtypes,
            program,
            order,
        )
    return arrays, addresses, plan


def update_all(
    gpu: Launcher, jobs: Sequence[Sequence[Array | Scalar]], update: Update, out: Any = None
) -> list[Sequence[Array]]:
    if not jobs:
        return []
    array_types = gpu.device.array_type, np.ndarray  # a host array is refused for its address
    first: tuple[Any, ...] = (*jobs[0], *update.literals)
    kinds = tuple(x.dtype if isinstance(x, array_types) else None for x in first)
    program = gpu.planned(_program, update, kinds)
    positions = [i for i, dtype in enumerate(kinds) if dtype is not None]
    dtypes = tuple(first[i].dtype for i in positions)
    results: list[Sequence[Array]] = []
    rows, numbers, sources, blocks = [], [], [], 0
    for k, job in enumerate(jobs):
        order = layout.order_of(out[k][0]) if out else None
        arrays, addresses, plan = _bind(gpu, [job[i] for i in positions], dtypes, program, order)
        outs = out[k] if out else [gpu.device.allocate(*where) for where in plan.outs]
        results.append(outs)
        if plan.blocks:
            rows.append((blocks, *plan.words, *addresses, *[y.data.ptr for y in outs]))
            operands = (*job, *update.literals)
            numbers.append([operands[i] for i, _ in program.scalars])
            sources.append(arrays)
            blocks += plan.blocks
    if rows:
        table = gpu.from_host(_table(rows, numbers, program))
        launch = Launch(program.kernel, blocks, {})
        arguments = launch.arguments([table.data.ptr], [len(rows)])
        gpu.submit(launch, arguments, (table, sources, results))
    return results


def _table(rows: Sequence[Any], numbers: Sequence[Any], program: _Program) -> Any:
    """The rows of words, each followed by its scalars at the start of a word apiece."""
    width = len(rows[0])
    table = np.zeros((len(rows), width + len(program.scalars)), np.int64)
    table[:, :width] = rows
    columns = np.array(numbers, np.float64).T
    with np.errstate(over="ignore"):
        for i, (_, dtype) in enumerate(program.scalars):
            table.view(dtype)[:, (width + i) * 8 // dtype.itemsize] = columns[i]
    return table


def sums_of_squares(gpu: Launcher, arrays: Sequence[Array], out: Array | None = None) -> Array:
    dtype = arrays[0].dtype
    total = wide(dtype)
    runs, parts, sources, blocks = [], [], [], 0
    for i, given in enumerate(arrays):
        if given.dtype != dtype:
            raise DTypeError(f"sums of squares: expected {dtype} arrays, got {given.dtype}")
        gapless = gpu.planned(_is_gapless, given.shape, given.strides, dtype)
        x = given if gapless else gpu.copy(given)
        count = math.prod(x.shape)
        chunks = max(ceil_div(count, _SQUARES_CHUNK), 1)
        runs.append((blocks, count, gpu.address(x)))
        parts.append((i, chunks, blocks * total.itemsize))
        sources.append(x)
        blocks += chunks
    partial = gpu.empty((blocks,), total)
    sums = gpu.empty((len(arrays),), total) if out is None else out
    both = np.array([runs, parts], np.int64)
    both[1, :, 2] += partial.data.ptr
    tables = gpu.from_host(both)
    stages = (dtype, partial, _SQUARES_CHUNK), (total, sums, 2**30)
    for stage, (value, stored, chunk) in enumerate(stages):
        built = kernel("squares", Value=value, Total=total, SQUARE=stage == 0)
        launch = Launch(built, stored.shape[0], {"chunk": chunk})
        addresses = [tables.data.ptr + stage * both.strides[0], stored.data.ptr]
        used = tables, sources, partial, sums
        gpu.submit(launch, launch.arguments(addresses, [len(arrays)]), used)
    return sums


def _is_gapless(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> bool:
    x = Layout(shape, strides, dtype)
    return layout.is_dense(x, layout.order_of(x))
