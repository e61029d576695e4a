"""Functions for the identifiers and statistics of recommendation and matching models."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import integer, integers
from gpugraph.ops.math import unary
from gpugraph.ops.nn import recommendation

__all__ = [
    "continuous_value_model",
    "get_tensor_from_selected_rows",
    "hash",
    "merge_selected_rows",
    "shard_index",
    "similarity_focus",
]


def shard_index(
    input: Tensor, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> Tensor:
    """Each index's position in shard `shard_id` of `nshards`, or `ignore_value` if elsewhere."""
    return recommendation.shard_index(
        input,
        index_num=integer(index_num),
        nshards=integer(nshards),
        shard_id=integer(shard_id),
        ignore_value=integer(ignore_value),
    )


def hash(input: Tensor, hash_size: int, num_hash: int = 1, name: str | None = None) -> Tensor:
    """`num_hash` xxHash values of each row, below `hash_size`: [rows, num_hash, 1]."""
    return recommendation.hash(input, num_hash=integer(num_hash), mod_by=integer(hash_size))


def continuous_value_model(input: Tensor, cvm: Tensor, use_cvm: bool = True) -> Tensor:
    """`input` with its show and click columns turned into logarithms, or else dropped."""
    return recommendation.cvm(input, cvm, use_cvm=use_cvm)


def similarity_focus(
    input: Tensor, axis: int, indexes: Sequence[int], name: str | None = None
) -> Tensor:
    """A mask of the best matches, one per row and column, in the matrices at `indexes`."""
    return recommendation.similarity_focus(input, axis=axis, indexes=integers(indexes))


def merge_selected_rows(x: Tensor, name: str | None = None) -> Tensor:
    """`x`: operators read a gradient as dense, with its repeated rows added up."""
    return unary.assign(x)


def get_tensor_from_selected_rows(x: Tensor, name: str | None = None) -> Tensor:
    """`x`: operators read a gradient as dense, so the rows that were not used are zeros."""
    return unary.assign(x)
