"""Variables, programs and modes, under Paddle's module name."""

from gpugraph.core.dtypes import var_type as convert_np_dtype_to_dtype_
from gpugraph.core.modes import in_dygraph_mode
from gpugraph.core.tensor import Parameter as _Parameter
from gpugraph.core.tensor import Variable
from gpugraph.graph.program import Program, Var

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


class _Weights(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Parameter) or (isinstance(value, Var) and value.persistable)


class Parameter(Variable, metaclass=_Weights):
    """For `isinstance`: a Layer's parameters, and the stored variables of a Program."""


def default_main_program() -> Program:
    """An empty program. Dygraph scripts set its `random_seed`."""
    return _main


def default_startup_program() -> Program:
    """An empty program. Dygraph scripts set its `random_seed`."""
    return _startup
