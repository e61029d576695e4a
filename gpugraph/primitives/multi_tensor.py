"""Work on many tensors in a few kernels, for optimizers. No gradient is recorded."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.backends.formula import Scalar
from gpugraph.backends.layout import DType, Layout
from gpugraph.backends.updates import Term, Update
from gpugraph.core.dtypes import FLOAT16
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.primitives.declare import SHAPE_RULES, Spec

__all__ = [
    "Rule",
    "Term",
    "apply_by_steps",
    "apply_to_arrays",
    "apply_to_tensors",
    "each",
    "group_positions",
    "sums_of_squares",
    "total_of_squares",
]

K = TypeVar("K", bound=Hashable)
Rule = Callable[..., Sequence[Term]]
Row = Sequence[Tensor | Scalar]
#: Arrays and numbers.
Job = Sequence[Any]


def _update_shapes(jobs: Sequence[Job], update: Update) -> list[list[Spec]]:
    operands, formula = (*jobs[0], *update.literals), update.formula
    steps = formula.dtypes([None if isinstance(x, Scalar) else x.dtype for x in operands])
    dtypes = [steps[result - formula.arity][1] for result in update.results]
    return [[Spec(job[0].shape, dtype) for dtype in dtypes] for job in jobs]


SHAPE_RULES.update(
    update_all=_update_shapes,
    sums_of_squares=lambda xs: Spec((len(xs),), np.promote_types(xs[0].dtype, np.float32)),
    collective=lambda arrays, results, step: list(results),
    view=lambda base, where: Spec(where.shape, where.dtype),
)


@cache
def _trace_rule(rule: Rule, arity: int) -> Update:
    return Update(rule, arity)


@cache
def _upcast_rule(rule: Rule, halves: tuple[bool, ...], narrow: int) -> Update:
    """`rule` with its float16 operands in float32, and its first `narrow` results in float16."""

    def wide(*operands: Term) -> list[Term]:
        pairs = zip(operands, halves, strict=True)
        results = rule(*(Term("to_float32", x) if half else x for x, half in pairs))
        return [Term("to_float16", y) if i < narrow else y for i, y in enumerate(results)]

    return Update(wide, len(halves))


def group_positions(keys: Sequence[K]) -> dict[K, Sequence[int]]:
    """The positions of each distinct key."""
    if keys and keys.count(keys[0]) == len(keys):
        return {keys[0]: range(len(keys))}
    return {key: [i for i, own in enumerate(keys) if own == key] for key in dict.fromkeys(keys)}


def _by_dtype(tensors: Sequence[Tensor]) -> dict[DType, Sequence[int]]:
    return group_positions([x._data.dtype for x in tensors])


def apply_to_arrays(
    rule: Rule, place: Place, jobs: Sequence[Job], narrow: int = 1
) -> list[Sequence[Array]]:
    """`rule` on each job's operands, in one kernel for each dtype of the first operand.

    Other arrays have its shape or no axes, and are float16 only if it is. Float16 is computed in
    float32, and only the first `narrow` results are rounded back.
    """
    groups = group_positions([job[0].dtype for job in jobs])
    if len(groups) != 1:
        results: dict[int, Sequence[Array]] = {}
        for members in groups.values():
            found = apply_to_arrays(rule, place, [jobs[i] for i in members], narrow)
            results.update(zip(members, found, strict=True))
        return [results[i] for i in range(len(jobs))]
    if FLOAT16 in groups:
        halves = tuple(not isinstance(x, Scalar) and x.dtype == FLOAT16 for x in jobs[0])
        return place._backend.update_all(jobs, _upcast_rule(rule, halves, narrow))
    return place._backend.update_all(jobs, _trace_rule(rule, len(jobs[0])))


def apply_to_tensors(rule: Rule, rows: Sequence[Row], narrow: int = 1) -> list[Sequence[Tensor]]:
    """`apply_to_arrays` for rows of tensors, all on one place, and numbers."""
    if not rows:
        return []
    place = cast(Tensor, rows[0][0])._place
    jobs = [[x._data if isinstance(x, Tensor) else x for x in row] for row in rows]
    return [
        [wrap(x, place) for x in arrays] for arrays in apply_to_arrays(rule, place, jobs, narrow)
    ]


def apply_by_steps(rule: Rule, *operands: Tensor | Scalar) -> list[Tensor]:
    """`rule` on one row of operands, which broadcast, with a primitive for each step."""
    update = _trace_rule(rule, len(operands))
    values: list[Any] = [*operands, *update.literals]
    for function, args in update.formula.steps:
        values.append(getattr(P, function)(*(values[i] for i in args)))
    return [values[result] for result in update.results]


def _sums(tensors: Sequence[Tensor]) -> Tensor:
    place = tensors[0]._place
    return wrap(place._backend.sums_of_squares([x._data for x in tensors]), place)


def sums_of_squares(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's sum of squares, as a tensor without axes and at least float32."""
    found: dict[int, Tensor] = {}
    for members in _by_dtype(tensors).values():
        sums = _sums([tensors[i] for i in members])
        place, dtype = sums._place, sums._dtype
        for k, i in enumerate(members):
            where = Layout((), (), dtype, k * dtype.itemsize)
            found[i] = wrap(place._backend.view(sums._data, where), place)
    return [found[i] for i in range(len(tensors))]


def total_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of all their squares, in the widest of their dtypes and float32."""
    groups = _by_dtype(tensors)
    dtype = np.result_type(np.float32, *groups)
    sums = [P.cast(_sums([tensors[i] for i in members]), dtype) for members in groups.values()]
    return P.reduce(P.concat(sums, 0) if len(sums) > 1 else sums[0], "sum", (0,))


def each(number: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`number` without axes, for each of `tensors`, in the dtype that it is computed in."""
    flat = P.reshape(number, ())
    forms = {d: P.cast(flat, np.promote_types(d, np.float32)) for d in _by_dtype(tensors)}
    return [forms[x._dtype] for x in tensors]
