"""Operators on the identifiers and statistics of recommendation and matching models."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, OutOfRangeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.host import adopted, host_view
from gpugraph.ops.nn._xxhash import xxh64
from gpugraph.ops.sequence.lod import in_range
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.slicing import part


@operator("shard_index")
def shard_index(
    x: Tensor, *, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> Tensor:
    checks.indices("X", x)
    checks.sizes("index_num and nshards", [index_num, nshards], 1)
    if not 0 <= shard_id < nshards:
        raise ArgumentError(f"shard_id is {shard_id}, expected 0 to {nshards - 1}")
    size = -(-index_num // nshards)
    return _local(in_range(x, index_num, "shard_index: X"), shard_id * size, size, ignore_value)


@one_pass
def _local(x: Tensor, first: int, size: int, outside: int) -> Tensor:
    local = P.subtract(x, first)
    return P.where(P.logical_and(P.greater_equal(local, 0), P.less(local, size)), local, outside)


@operator(
    "hash",
    on_host=True,
    result=lambda x, *, num_hash, **_: spec(x._dtype, *x._shape[:-1], num_hash, 1),
    saved_for=1,
)
def hash(x: Tensor, *, num_hash: int = 1, mod_by: int = 100000) -> Tensor:
    checks.indices("X", x)
    checks.rank("X", x, 2, None, "[batch, identifiers]")
    checks.sizes("num_hash and hash_size", [num_hash, mod_by], 1)
    *batch, width = x._shape
    rows = np.ascontiguousarray(host_view(x)).reshape(math.prod(batch), width).view(np.uint32)
    hashes = xxh64(rows, np.arange(num_hash, dtype=np.uint64))
    whole = hashes // np.uint64(mod_by)  # sooner than NumPy's remainder
    whole *= np.uint64(mod_by)
    found = np.subtract(hashes, whole, out=whole).astype(x._dtype, order="C")
    return adopted(x, found.reshape(*batch, num_hash, 1))


@operator("cvm", "X CVM", "Y")
def cvm(x: Tensor, counts: Tensor, *, use_cvm: bool = True) -> Tensor:
    """The first two columns count shows and clicks. Their "gradient" is the new counts."""
    checks.floats("X", x)
    if len(x._shape) != 2 or x._shape[1] < 2:
        raise ShapeError(f"X has shape {list(x._shape)}, expected [batch, at least 2]")
    rows, width = x._shape
    checks.same_dtype("CVM", counts, "X", x)
    checks.shape("CVM", counts, (rows, 2), "for the shows and clicks of each row")
    values, counts = P.detach(x), P.detach(counts)
    out = part(values, 1, 2, width)
    if use_cvm:
        shows, clicks = (P.log1p(part(values, 1, i, i + 1)) for i in (0, 1))
        out = P.concat([shows, P.subtract(clicks, shows), out], 1)
    return P.with_gradients(
        out, [(x, lambda g: P.concat([counts, part(g, 1, 2, width) if use_cvm else g], 1))]
    )


@operator("similarity_focus", on_host=True, gradient_slots="", result=like_input, saved_for=1)
def similarity_focus(x: Tensor, *, axis: int, indexes: Sequence[int]) -> Tensor:
    """In each chosen matrix, marks the largest elements that share no row and no column."""
    checks.floats("X", x)
    checks.rank("X", x, 4, 4, "four axes")
    if axis not in (1, 2, 3):
        raise ArgumentError(f"axis is {axis}, expected 1, 2 or 3")
    if not indexes or not all(0 <= i < x._shape[axis] for i in indexes):
        raise OutOfRangeError(f"indexes is {list(indexes)}, expected 0 to {x._shape[axis] - 1}")
    chosen = np.moveaxis(x._host(), axis, 1)[:, list(indexes)]
    batch, count, height, width = chosen.shape
    scores = np.nan_to_num(chosen).reshape(batch * count, height, width)
    marked, each = np.zeros(scores.shape, bool), np.arange(len(scores))
    for _ in range(min(height, width)):
        rows, columns = np.divmod(scores.reshape(-1, height * width).argmax(1), width)
        marked[each, rows, columns] = True
        scores[each, rows] = scores[each, :, columns] = -np.inf
    mask = np.expand_dims(marked.reshape(chosen.shape).any(1), axis).astype(x._dtype)
    return P.broadcast_to(P.constant(x._place, mask), x._shape)
