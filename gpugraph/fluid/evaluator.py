"""`paddle.fluid.evaluator`, which `fluid.metrics` replaced."""

from gpugraph.fluid import _namespace
from gpugraph.fluid._detection_map import DetectionMAP

__all__ = ["DetectionMAP"]
__getattr__ = _namespace.explain_missing(__name__)
