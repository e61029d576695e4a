"""Where Paddle v2 kept `merge_v2_model`."""

from gpugraph.v2 import merge_v2_model

__all__ = ["merge_v2_model"]
