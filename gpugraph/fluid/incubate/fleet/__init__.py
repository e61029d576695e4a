"""Training by several processes, which `gpugraph launch` starts."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.incubate.fleet import base, collective

__all__ = ["base", "collective"]
__getattr__ = _namespace.explain_missing(__name__)
