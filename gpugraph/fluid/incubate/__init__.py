"""`paddle.fluid.incubate`: the fleet for collective training, and generators of dataset files."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.incubate import data_generator, fleet

__all__ = ["data_generator", "fleet"]
__getattr__ = _namespace.explain_missing(__name__)
