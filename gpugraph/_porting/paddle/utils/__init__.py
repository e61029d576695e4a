"""`paddle.utils`."""

from gpugraph._porting.paddle.utils import merge_model, plot
from gpugraph._porting.paddle.utils.plot import Ploter
from gpugraph.fluid import _namespace

__all__ = ["Ploter", "merge_model", "plot"]
__getattr__ = _namespace.explain_missing("utils")
