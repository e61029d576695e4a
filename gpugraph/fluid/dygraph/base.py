"""The modes of dygraph execution, under Paddle's module name."""

from contextlib import AbstractContextManager

from gpugraph.core.debug import _print_debug_msg
from gpugraph.core.modes import (
    disable_dygraph,
    enable_dygraph,
    guard,
    no_grad,
    program_desc_tracing_guard,
    switch_to_static_graph,
    switched,
)
from gpugraph.core.modes import in_dygraph_mode as enabled
from gpugraph.core.tensor import to_variable
from gpugraph.ops.autograd import grad

__all__ = [
    "_print_debug_msg",
    "_switch_tracer_mode_guard_",
    "disable_dygraph",
    "disable_imperative",
    "enable_dygraph",
    "enable_imperative",
    "enabled",
    "grad",
    "guard",
    "no_grad",
    "program_desc_tracing_guard",
    "switch_to_static_graph",
    "to_variable",
]

enable_imperative, disable_imperative = enable_dygraph, disable_dygraph


def _switch_tracer_mode_guard_(is_train: bool = True) -> AbstractContextManager[None]:
    """`no_grad()`, or with `is_train` its opposite."""
    return switched(recording=is_train)
