"""`paddle.fluid.contrib`."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.contrib import reader
from gpugraph.fluid.contrib.reader import distributed_batch_reader

__all__ = [
    "distributed_batch_reader",
    "reader",
]
__getattr__ = _namespace.explain_missing(__name__)
