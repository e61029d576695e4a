"""`paddle.utils`."""

from gpugraph.fluid import _namespace
from gpugraph.porting.paddle.utils import merge_model, plot
from gpugraph.porting.paddle.utils.plot import Ploter

__all__ = ["Ploter", "merge_model", "plot"]
__getattr__ = _namespace.explain_missing("utils")
