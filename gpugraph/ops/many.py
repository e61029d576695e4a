"""Work on many tensors in a few kernels, for optimizers. No gradient is recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from gpugraph.backends.formula import Scalar
from gpugraph.backends.layout import DType, Layout
from gpugraph.backends.updates import Term, Update
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.ops import primitives as P

__all__ = ["Rule", "Term", "each", "mapped", "sums_of_squares", "total_of_squares"]

Rule = Callable[..., Sequence[Term]]
Row = Sequence[Tensor | Scalar]


@cache
def _widened(rule: Rule, halves: tuple[bool, ...], narrow: int) -> Update:
    """`rule` with its float16 operands in float32, and its first `narrow` results in float16."""

    def wide(*operands: Term) -> list[Term]:
        pairs = zip(operands, halves, strict=True)
        results = rule(*(Term("to_float32", x) if half else x for x, half in pairs))
        return [Term("to_float16", y) if i < narrow else y for i, y in enumerate(results)]

    return Update(wide, len(halves))


def _by_dtype(tensors: Sequence[Tensor]) -> dict[DType, list[int]]:
    groups = defaultdict(list)
    for i, x in enumerate(tensors):
        groups[x._data.dtype].append(i)
    return groups


def mapped(rule: Rule, rows: Sequence[Row], narrow: int = 1) -> list[Sequence[Tensor]]:
    """`rule` on each row of operands, in one kernel for each dtype of the first operand.

    Other tensors have its shape or no axes. Float16 is computed in float32, and only the
    first `narrow` results are rounded back.
    """
    firsts: list[Tensor] = [row[0] for row in rows]  # type: ignore[misc]
    results: list[Sequence[Tensor]] = [()] * len(rows)
    for dtype, members in _by_dtype(firsts).items():
        place = firsts[members[0]]._place
        jobs = [[x._data if isinstance(x, Tensor) else x for x in rows[i]] for i in members]
        halves = tuple(isinstance(x, Tensor) and x._dtype == np.float16 for x in rows[members[0]])
        update = _widened(rule, halves, narrow if dtype == np.float16 else 0)
        for i, arrays in zip(members, place._backend.update_all(jobs, update), strict=True):
            results[i] = [wrap(array, place) for array in arrays]
    return results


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
