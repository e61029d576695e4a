"""What every kind of fleet has."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.incubate.fleet.base import role_maker

__all__ = ["role_maker"]
__getattr__ = _namespace.explain_missing(__name__)
