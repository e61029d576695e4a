"""Gradients in static graphs."""

from gpugraph.fluid import _namespace
from gpugraph.static.backward import append_backward, gradients

calc_gradient = gradients

__all__ = ["append_backward", "calc_gradient", "gradients"]
__getattr__ = _namespace.explain_missing(__name__)
