"""The forms of `one_hot` and `embedding` that Paddle offers directly under `fluid`."""

from collections.abc import Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid import _parameters
from gpugraph.fluid._arguments import integers, late_integer
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.tensor import indexing

__all__ = ["embedding", "one_hot"]


def one_hot(input: Tensor, depth: int | Tensor, allow_out_of_range: bool = False) -> Tensor:
    """Float32 rows of length `depth` on a new last axis."""
    return indexing.one_hot_v2(
        input, depth=late_integer(depth), allow_out_of_range=allow_out_of_range
    )


def embedding(
    input: Tensor,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Attr = None,
    dtype: Any = "float32",
) -> Tensor:
    """Rows of a new table, on a new last axis."""
    _parameters.require("embedding", param_attr=param_attr)
    row = _parameters.padding_row("embedding", size, is_distributed, padding_idx)
    table = _parameters.creator("embedding")(integers(size), param_attr, dtype)
    return indexing.lookup_table_v2(table, input, padding_idx=row, is_sparse=bool(is_sparse))
