"""A feed cut into a share for each place, and the places' fetches put together again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.lod import joined_lod, lod_of, with_lod
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.fluid.lod_tensor import _unwrapped
from gpugraph.graph.control import TensorArray, _array


def _part(x: Any, start: int, end: int) -> Any:
    """Those rows of `x` or, if it has LoD, those sequences."""
    if not isinstance(x, Tensor):
        return x[start:end]
    levels = []
    for level in lod_of(x):
        levels.append(tuple(offset - level[start] for offset in level[start : end + 1]))
        start, end = level[start], level[end]
    rows = P.slice(wrap(x._data, x._place), P.along(x._shape, 0, range(start, end)))
    return with_lod(wrap(rows._data, x._place), tuple(levels))


def _parts(value: Any, count: int) -> list[Any]:
    """As in Paddle, all but the last are of one size, so there may be fewer than `count`."""
    x = _unwrapped(value)
    if not isinstance(x, list | tuple) and not len(getattr(x, "shape", ())):
        return [x]
    length = len(lod[0]) - 1 if (lod := lod_of(x)) else len(x)
    size = max(-(-length // count), 1)
    return [_part(x, at, min(at + size, length)) for at in range(0, max(length, 1), size)]


def shares(feed: Any, count: int, variables: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A feed for each of at most `count` places. Each gets the whole of a persistable variable."""
    if isinstance(feed, list | tuple) and all(isinstance(x, Mapping) for x in feed):
        if len(feed) > count:
            raise ArgumentError(f"run: got {len(feed)} feeds for {count} places")
        return list(feed) or [{}] * count
    if not isinstance(feed := {} if feed is None else feed, Mapping):
        raise ArgumentTypeError(
            "run: feed must be a dict by name, or a list with one for each place"
        )
    known = [name for name in feed if name in variables]
    cut = {name: _parts(feed[name], count) for name in known if not variables[name].persistable}
    if len(set(sizes := [len(parts) for parts in cut.values()])) > 1:
        raise ShapeError(
            f"run: the feeds have rows for different numbers of the {count} places: "
            f"{dict(zip(cut, sizes, strict=True))}; pass a list with a feed for each place"
        )
    whole = {name: feed[name] for name in known if name not in cut}
    return [whole | {name: cut[name][i] for name in cut} for i in range(min(sizes, default=count))]


def merged(name: str, xs: Sequence[Any]) -> Any:
    """The rows of all, on the host."""
    if isinstance(xs[0], TensorArray):
        items = [[item for item in x.items if item is not None] for x in xs]
        if len(set(map(len, items))) == 1:
            return _array(xs[0], [merged(name, each) for each in zip(*items, strict=True)])
    elif len({x._shape[1:] for x in xs}) == 1:
        rows = np.concatenate([np.atleast_1d(x._host()) for x in xs])
        return with_lod(wrap(rows, CPUPlace()), joined_lod(xs))
    raise ShapeError(
        f"the fetch {name!r} has shapes on the places that cannot be joined along axis 0; pass "
        "return_merged=False"
    )
