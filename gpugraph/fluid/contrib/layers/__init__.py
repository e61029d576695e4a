"""`paddle.fluid.contrib.layers`."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.contrib.layers import rnn_impl
from gpugraph.fluid.contrib.layers.rnn_impl import BasicGRUUnit, BasicLSTMUnit

__all__ = ["BasicGRUUnit", "BasicLSTMUnit", "rnn_impl"]
__getattr__ = _namespace.explain_missing(__name__)
