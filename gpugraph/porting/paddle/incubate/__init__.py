"""`paddle.incubate`."""

from gpugraph.fluid import _namespace
from gpugraph.porting.paddle.incubate import hapi

__all__ = ["hapi"]
__getattr__ = _namespace.explain_missing(__name__)
