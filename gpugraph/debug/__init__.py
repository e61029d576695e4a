"""Listeners, which operators and the walk over the tape report to: the profiler and NaN check."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

Step = Callable[..., Any]


class Listener(Protocol):
    """A thread's tracer has the same `run`, and listens before all of these."""

    def run(self, declared: Any, formula: Step, inputs: Sequence[Any], attrs: Any) -> Any:
        """Return `formula(*inputs, **attrs)`, which is the work of the operator `declared.type`."""

    def gradients(self, carry: Step, add: Step) -> tuple[Step, Step]:
        """What one walk over the tape is to use in place of its two steps."""


#: Those of all threads. The first is the innermost.
listeners: list[Listener] = []


def _report(listener: Listener, declared: Any, formula: Step, /, *inputs: Any, **attrs: Any) -> Any:
    return listener.run(declared, formula, inputs, attrs)


def reporting(declared: Any, formula: Step) -> Step:
    """`formula`, run through every listener."""
    for listener in listeners:
        formula = partial(_report, listener, declared, formula)
    return formula
