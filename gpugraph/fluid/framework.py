"""Variables, programs and modes, under Paddle's module name."""

from gpugraph.core.dtypes import var_type as convert_np_dtype_to_dtype_
from gpugraph.core.modes import in_dygraph_mode
from gpugraph.core.tensor import Parameter, Variable
from gpugraph.graph.program import Program

__all__ = [
    "Parameter",
    "Program",
    "Variable",
    "convert_np_dtype_to_dtype_",
    "default_main_program",
    "default_startup_program",
    "in_dygraph_mode",
]

_main, _startup = Program(), Program()


def default_main_program() -> Program:
    """An empty program. Dygraph scripts set its `random_seed`."""
    return _main


def default_startup_program() -> Program:
    """An empty program. Dygraph scripts set its `random_seed`."""
    return _startup
