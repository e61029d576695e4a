"""The modes of dygraph execution, under Paddle's module name."""

from gpugraph.core.debug import _print_debug_msg
from gpugraph.core.modes import (
    disable_dygraph,
    enable_dygraph,
    guard,
    no_grad,
    program_desc_tracing_guard,
    switch_to_static_graph,
)
from gpugraph.core.modes import in_dygraph_mode as enabled
from gpugraph.core.tensor import to_variable
from gpugraph.ops.autograd import grad

__all__ = [
    "_print_debug_msg",
    "disable_dygraph",
    "enable_dygraph",
    "enabled",
    "grad",
    "guard",
    "no_grad",
    "program_desc_tracing_guard",
    "switch_to_static_graph",
    "to_variable",
]
