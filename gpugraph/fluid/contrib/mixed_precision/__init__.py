"""`paddle.fluid.contrib.mixed_precision`: training a static graph in float16."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.contrib.mixed_precision import decorator, fp16_lists
from gpugraph.fluid.contrib.mixed_precision.decorator import decorate
from gpugraph.fluid.contrib.mixed_precision.fp16_lists import AutoMixedPrecisionLists

__all__ = ["AutoMixedPrecisionLists", "decorate", "decorator", "fp16_lists"]
__getattr__ = _namespace.explain_missing(__name__)
