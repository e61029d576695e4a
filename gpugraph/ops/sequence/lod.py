"""Reads which rows belong to which image, and gives a tensor a LoD."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.lod import from_lengths, is_valid, lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import numbers_in, operator
from gpugraph.ops.fast_kernels import offered
from gpugraph.ops.host import adopted
from gpugraph.ops.specs import like_input

_WIDE_ROW = 16


def offsets(
    name: str,
    x: Tensor,
    images: int | None = None,
    counts: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[int, ...]:
    """Where each image's rows of `x` start, and the last one's end.

    A tensor of `counts` or `starts` goes before the LoD. With none of them, there is one image.
    """
    checks.rank(name, x, 1, None, "rows")
    rows = x._shape[0]
    if (given := starts if counts is None else counts) is not None:
        checks.indices(f"what groups the rows of {name}", given)
        found = tuple(numbers_in(name, [given]))
        found = found if counts is None else from_lengths(found)[0]
    elif lod := lod_of(x):
        found = lod[-1]
    elif images in (None, 1):
        found = (0, rows)
    else:
        raise ArgumentError(
            f"{name} does not say which of its rows belong to each of the {images} images; give "
            "the counts with .value().get_tensor().set_recursive_sequence_lengths([counts])"
        )
    if not is_valid((found,), rows) or images not in (None, len(found) - 1):
        raise ShapeError(
            f"the rows of {name} are grouped at {list(found)}, expected offsets that ascend from "
            f"0 to {rows}" + ("" if images is None else f", for {images} images")
        )
    return found


def owners(starts: Sequence[int]) -> NDArray[Any]:
    """The image of each row."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def by_image(name: str, x: Tensor, images: int | None = None) -> list[NDArray[Any]]:
    """Each image's rows, on the host."""
    return np.split(x._host(), offsets(name, x, images)[1:-1])


def joined(like: Tensor, parts: Sequence[NDArray[Any]], dtype: Any = None) -> Tensor:
    """Each image's rows as one tensor with their LoD, on the place and in the type of `like`."""
    values = np.concatenate(parts, dtype=dtype or like._dtype, casting="unsafe")
    return with_lod(adopted(like, np.ascontiguousarray(values)), from_lengths(map(len, parts)))


def counts_of(x: Tensor) -> Tensor:
    """The number of rows of each image, which Paddle 2 passes around in place of a LoD."""
    lengths = [end - start for start, end in pairwise(lod_of(x)[-1])]
    return P.constant(x._place, np.array(lengths, np.int32))


def rows_at(x: Tensor, index: Tensor | NDArray[Any], what: str = "a row") -> Tensor:
    """`x[index]`."""
    if not isinstance(index, Tensor):
        index = P.constant(x._place, index.astype(np.int64))
    width, count = math.prod(x._shape[1:]), math.prod(index._shape)
    found = P.gather(P.reshape(x, (1, x._shape[0], width)), P.reshape(index, (1, count)), what)
    return P.reshape(found, (*index._shape, *x._shape[1:]))


def rows_among(xs: Sequence[Tensor], index: Tensor | NDArray[Any], what: str = "a row") -> Tensor:
    """`concat(xs)[index]`."""
    first = xs[0]
    if not isinstance(index, Tensor):
        index = P.constant(first._place, index.astype(np.int64))
    width, count = math.prod(first._shape[1:]), math.prod(index._shape)
    # Finding each row's tensor costs more than joining narrow rows.
    if not (offered("gather_joined", first, 0) and count and width >= _WIDE_ROW):
        return rows_at(P.concat(xs, 0), index, what)
    tables = [P.reshape(x, (x._shape[0], width)) for x in xs]
    found = P.gather_joined(tables, P.reshape(index, (1, count)), what)
    return P.reshape(found, (*index._shape, *first._shape[1:]))


def in_range(index: Tensor, length: int, what: str) -> Tensor:
    """`index`, once a lookup in a table of zeros, which takes no memory, has checked its range."""
    zeros = P.broadcast_to(P.full(index._place, (1, 1, 1), 0, index._dtype), (1, length, 1))
    found = P.gather(zeros, P.reshape(index, (1, math.prod(index._shape))), what)
    return P.add(index, P.reshape(found, index._shape))


def _reset_levels(levels: Mapping[str, list[int]], attrs: Mapping[str, Any]) -> dict[str, int]:
    return {"Out": levels["X"][0] + 1 if attrs["append"] else max([1, *levels.get("Y", ())])}


@operator("lod_reset", "X Y?", gradient_slots="X", result=like_input, lod_level=_reset_levels)
def lod_reset(
    x: Tensor, y: Tensor | None = None, *, target_lod: Sequence[int] = (), append: bool = False
) -> Tensor:
    """`x` with the LoD of `y`, or else with the offsets in `y` or `target_lod`."""
    checks.rank("X", x, 1, None, "rows")
    if y is None or not (lod := lod_of(y)):
        if y is not None:
            checks.indices("Y, which has no LoD,", y)
        level = tuple(target_lod if y is None else numbers_in("Y", [y]))
        lod = (*lod_of(x), level) if append else (level,)
    if not is_valid(lod[-1:], x._shape[0]):
        raise ShapeError(f"the offsets are {list(lod[-1])}, expected 0 up to {x._shape[0]} rows")
    return with_lod(P.identity(x), lod)
