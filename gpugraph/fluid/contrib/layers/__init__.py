"""`paddle.fluid.contrib.layers`."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.contrib.layers import rnn_impl
from gpugraph.fluid.contrib.layers.rnn_impl import (
    BasicGRUUnit,
    BasicLSTMUnit,
    basic_gru,
    basic_lstm,
)

__all__ = ["BasicGRUUnit", "BasicLSTMUnit", "basic_gru", "basic_lstm", "rnn_impl"]
__getattr__ = _namespace.explain_missing(__name__)
