"""`paddle.incubate.hapi.vision`."""

from gpugraph.fluid import _namespace
from gpugraph.porting.paddle.incubate.hapi.vision import transforms
from gpugraph.porting.paddle.incubate.hapi.vision.transforms import *  # noqa: F403

__all__ = transforms.__all__
__getattr__ = _namespace.explain_missing(__name__)
