"""`paddle.fluid.contrib`."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.contrib import layers, reader
from gpugraph.fluid.contrib.layers import BasicGRUUnit, BasicLSTMUnit
from gpugraph.fluid.contrib.reader import distributed_batch_reader

__all__ = [
    "BasicGRUUnit",
    "BasicLSTMUnit",
    "distributed_batch_reader",
    "layers",
    "reader",
]
__getattr__ = _namespace.explain_missing(__name__)
