"""`paddle.incubate.hapi`, as far as Paddle 1.8.5 has it. `Model` and the rest came later."""

from gpugraph.fluid import _namespace
from gpugraph.porting.paddle.incubate.hapi import distributed, vision

__all__ = ["distributed", "vision"]
__getattr__ = _namespace.explain_missing(__name__)
