"""`paddle.distributed`, which in Paddle 1.8 is its launcher."""

from gpugraph.fluid import _namespace

__getattr__ = _namespace.explain_missing("distributed")
