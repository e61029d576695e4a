"""`paddle.fluid.contrib.layers`."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.contrib.layers import metric_op, nn, rnn_impl
from gpugraph.fluid.contrib.layers.metric_op import *  # noqa: F403
from gpugraph.fluid.contrib.layers.nn import *  # noqa: F403
from gpugraph.fluid.contrib.layers.rnn_impl import *  # noqa: F403

__all__ = ["metric_op", "nn", "rnn_impl"]
__all__ += metric_op.__all__
__all__ += nn.__all__
__all__ += rnn_impl.__all__
__getattr__ = _namespace.explain_missing(__name__)
