"""`paddle.fluid.dygraph.dygraph_to_static`: converts Python's control flow to operators."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.dygraph.dygraph_to_static import program_translator
from gpugraph.fluid.dygraph.dygraph_to_static.program_translator import ProgramTranslator

__all__ = ["ProgramTranslator", "program_translator"]

__getattr__ = _namespace.explain_missing(__name__)
