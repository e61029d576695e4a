"""`paddle.utils`."""

from gpugraph._porting.paddle.utils import merge_model
from gpugraph.fluid import _namespace

__all__ = ["merge_model"]
__getattr__ = _namespace.explain_missing("utils")
