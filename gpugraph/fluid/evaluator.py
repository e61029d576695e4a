"""`paddle.fluid.evaluator` needs static graphs. Its names say so, and point to `fluid.metrics`."""

from gpugraph.fluid import _namespace

__all__: list[str] = []
__getattr__ = _namespace.explain_missing(__name__)
