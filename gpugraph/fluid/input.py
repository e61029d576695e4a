"""The form of `one_hot` that Paddle offers directly under `fluid`."""

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import integer
from gpugraph.ops import indexing

__all__ = ["one_hot"]


def one_hot(input: Tensor, depth: int, allow_out_of_range: bool = False) -> Tensor:
    """Float32 rows of length `depth` on a new last axis."""
    return indexing.one_hot_v2(input, depth=integer(depth), allow_out_of_range=allow_out_of_range)
