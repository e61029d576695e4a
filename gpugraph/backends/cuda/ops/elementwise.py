"""Formulas, copies and fills, as settings of elementwise.cu."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.complaints import UNWATCHED
from gpugraph.backends.cuda.launch.geometry import (
    FLOAT32,
    Walk,
    aligned,
    ceil_div,
    index_type,
    placed,
    steps,
)
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import c_type
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import DType, Layout
from gpugraph.backends.precision import BFLOAT16, is_float

_TILE = 32
_REMEMBERED_SHAPES = 512


class Code(NamedTuple):
    """C++ for a formula. A scalar has a field for each dtype in which some step reads it."""

    statements: str
    scalars: tuple[tuple[int, DType], ...]  # each field's operand and dtype
    result: DType
    complains: bool = False


class Plan(NamedTuple):
    launch: Launch
    out: Layout
    size: int
    scalars: tuple[int, ...]  # the operand for each scalar field
    complains: bool


def _scalar_type(dtype: DType) -> DType:
    return FLOAT32 if dtype == BFLOAT16 else dtype


def generate(formula: Formula, dtypes: Sequence[DType | None], narrowed: bool = False) -> Code:
    """Each step rounds to its own dtype, so that fusing steps never changes a result.

    If `narrowed`, the last step is a cast to float16 that must not overflow.
    """
    arrays = [i for i, dtype in enumerate(dtypes) if dtype is not None]
    names = {operand: f"x{i}[lane]" for i, operand in enumerate(arrays)}
    scalars: dict[tuple[int, DType], str] = {}
    statements, complains = [], narrowed
    types = formula.dtypes(dtypes)
    for i, ((function, args), (working, result)) in enumerate(
        zip(formula.steps, types, strict=True)
    ):
        given = [
            names.get(arg) or scalars.setdefault((arg, _scalar_type(working)), f"a.s{len(scalars)}")
            for arg in args
        ]
        if function.startswith("to_"):
            (value,) = given
        else:
            value = f"fn::{function}({', '.join(f'widen({name})' for name in given)})"
        if function in ("divide", "remainder") and not is_float(working):
            statements.append(f"if ({given[1]} == 0) complain(a.complaint, DIVISION_BY_ZERO);")
            complains = True
        if narrowed and i == len(types) - 1:
            statements.append(f"if (overflows({value})) complain(a.complaint, a.what);")
        name = names[formula.arity + i] = "result" if i == len(types) - 1 else f"v{i}"
        statements.append(f"const auto {name} = convert<{c_type(result)}>({value});")
    return Code(" ".join(statements), tuple(scalars), types[-1][1], complains)


def _bind(gpu: Launcher, code: Code, inputs: Sequence[Layout], out: Layout) -> Launch:
    arrays = [out, *(layout.broadcast(x, out.shape)._replace(offset=x.offset) for x in inputs)]
    walk = Walk.of(out.shape, [steps(x) for x in arrays])
    count = math.prod(out.shape)
    widest = max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)
    width = 16 // widest.itemsize
    packed = (walk.rank == 1 or walk.sizes[0] % width == 0) and all(
        (first == 0 and (x is not out or count == 1)) or (first == 1 and aligned(x, width, others))
        for x, (first, *others) in zip(arrays, walk.steps, strict=True)
    )
    packed = packed and (
        not count or memory_bound_cases.passes(memory_bound_cases.elementwise, gpu, widest)
    )
    width, rank = (width, walk.rank) if packed else (1, max(walk.rank, 4))
    fields = [f"const {c_type(x.dtype)}* x{i};" for i, x in enumerate(inputs)]
    fields += ["Complaint* complaint; int what;"] * code.complains
    fields += [f"{c_type(dtype)} s{i};" for i, (_, dtype) in enumerate(code.scalars)]
    sizes, strides = walk.padded(rank)
    return kernel(
        "elementwise",
        Index=index_type(*arrays),
        Result=out.dtype,
        OPERANDS=" ".join(fields),
        ARRAYS=len(arrays),
        LOADS=" ".join(f"LOAD({i})" for i in range(len(inputs))),
        FORMULA=code.statements,
        WIDTH=width,
        RANK=rank,
    ).over(sum(divmod(count, width)), count=count, sizes=sizes, strides=strides)


def _plan(
    gpu: Launcher,
    formula: Formula,
    operands: Sequence[Layout | None],
    out: Layout | None,
    narrowed: bool,
) -> Plan:
    inputs = [x for x in operands if x is not None]
    code = generate(formula, [None if x is None else x.dtype for x in operands], narrowed)
    if out is None:
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        out = layout.dense(shape, code.result, layout.order_like(shape, inputs))
    size = layout.byte_size(out.shape, out.dtype)
    scalars = tuple(i for i, _ in code.scalars)
    return Plan(_bind(gpu, code, inputs, out), out, size, scalars, code.complains)


def _plan_for(gpu: Launcher, operands: Sequence[Any], formula: Formula, out: Array | None) -> Plan:
    arrays = gpu.device.array_type, np.ndarray  # a host array is refused at the launch
    for x in operands:
        if isinstance(x, arrays):
            gpu.address(x)
    layouts = tuple([placed(x) if isinstance(x, arrays) else None for x in operands])
    if out is None:
        return gpu.planned(_plan, gpu, formula, layouts, None, False)
    narrowed = gpu.complaints.thread.overflow is not UNWATCHED
    return gpu.planned(_plan, gpu, formula, layouts, placed(out), narrowed)


def fused(
    gpu: Launcher, operands: Sequence[Array | Scalar], formula: Formula, out: Array | None = None
) -> Array:
    plan = _plan_for(gpu, operands, formula, out)
    if out is None:
        out = gpu.device.allocate(plan.out, plan.size)
    arrays = [x for x in operands if isinstance(x, gpu.device.array_type)]
    scalars = [operands[i] for i in plan.scalars]
    if plan.complains:
        gpu.complaints.expect()
        arrays.append(gpu.complaints.mailbox)
        scalars.insert(0, gpu.complaints.thread.overflow[1])
    gpu.run(plan.launch, [out, *arrays], scalars)
    return out


def eager(gpu: Launcher, formula: Formula) -> Callable[..., Array]:
    """`fused` for one formula, with as little Python as possible once its shapes are known."""
    plans: dict[tuple[Any, ...], Plan] = {}
    array_type = gpu.device.array_type
    allocate, submit = gpu.device.allocate, gpu.submit

    def call(*operands: Any) -> Array:
        key: tuple[Any, ...] = ()
        addresses = [0]
        for x in operands:
            if isinstance(x, array_type):
                data = x.data
                addresses.append(address := data.ptr)
                key += (x.shape, x.strides, x.dtype, address & 15, data.device_id)
            else:
                key += (type(x),)
        if (plan := plans.get(key)) is None:
            if len(plans) >= _REMEMBERED_SHAPES:
                plans.clear()
            plan = plans[key] = _plan_for(gpu, operands, formula, None)
        launch, where, size, scalars, complains = plan
        if complains:
            return fused(gpu, operands, formula, None)
        out = allocate(where, size)
        addresses[0] = out.data.ptr
        values = [operands[i] for i in scalars] if scalars else ()
        submit(launch, launch.arguments(addresses, values), (out, operands))
        return out

    return call


def _plan_fill(gpu: Launcher, out: Layout) -> Launch:
    statement = "const auto result = convert<Result>(a.s0);"
    return _bind(gpu, Code(statement, ((0, _scalar_type(out.dtype)),), out.dtype), [], out)


def fill(gpu: Launcher, value: Scalar, out: Array) -> Array:
    gpu.run(gpu.planned(_plan_fill, gpu, placed(out)), [out], [value])
    return out


def _plan_transpose(x: Layout, out: Layout) -> Launch | None:
    """A tiled copy, if each array has a long contiguous axis, and they are not the same one."""
    sizes, (to, of) = Walk.of(out.shape, [steps(out), steps(x)])
    if 0 in sizes or to[0] != 1 or 1 not in of[1:] or of[0] == 1:
        return None
    column = of.index(1)
    if min(sizes[0], sizes[column]) < _TILE // 2:
        return None
    rest = [axis for axis in range(1, len(sizes)) if axis != column]
    others = Walk(tuple(sizes[i] for i in rest), tuple(tuple(s[i] for i in rest) for s in (of, to)))
    other_sizes, strides = others.padded(others.rank)
    row_tiles, column_tiles = ceil_div(sizes[0], _TILE), ceil_div(sizes[column], _TILE)
    return Launch(
        kernel("transpose", Index=index_type(x, out), Value=x.dtype, TILE=_TILE, RANK=others.rank),
        row_tiles * column_tiles * math.prod(other_sizes),
        {
            "rows": sizes[0],
            "columns": sizes[column],
            "x_row_stride": of[0],
            "out_column_stride": to[column],
            "row_tiles": row_tiles,
            "column_tiles": column_tiles,
            "sizes": other_sizes,
            "strides": strides,
        },
    )


def _plan_copy(gpu: Launcher, x: Layout, out: Layout) -> Launch:
    if (tiled := _plan_transpose(x, out)) and memory_bound_cases.passes(
        memory_bound_cases.transpose, gpu, x.dtype
    ):
        return tiled
    return _bind(gpu, Code("const auto result = x0[lane];", (), x.dtype), [x], out)


def copy(gpu: Launcher, x: Array, out: Array | None = None) -> Array:
    if out is None:
        out = gpu.empty(x.shape, x.dtype)
    gpu.run(gpu.planned(_plan_copy, gpu, placed(x), placed(out)), [out, x])
    return out
