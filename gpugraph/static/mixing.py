"""Mixed precision in a run. Variables stay declared as float32, and their values may be float16."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpugraph.core.amp import Amp
from gpugraph.core.dtypes import FLOAT16, FLOAT32
from gpugraph.core.modes import switched
from gpugraph.core.tensor import Tensor
from gpugraph.graph.program import run_op
from gpugraph.ops.mixing import converted
from gpugraph.static.schedule import BACKWARD, Step

if TYPE_CHECKING:
    from gpugraph.static.block import Block
    from gpugraph.static.frame import Frame


def mix(block: Block, amp: Amp, full_variables: Iterable[str] = ()) -> None:
    """Have the declared operators so far run under `amp`, unless they use `full_variables`."""
    full = set(full_variables)
    for op in block.ops:
        if op.action is None and full.isdisjoint(op.input_arg_names + op.output_arg_names):
            op.amp = amp
    block.program._changed()


def _widen(frame: Frame, names: Iterable[str]) -> None:
    """Give these values their variables' float32 back."""
    variables = frame.schedule.block.vars
    for name in names:
        x, var = frame.get(name), variables.get(name)
        if type(x) is Tensor and x._dtype == FLOAT16 and var is not None and var._dtype == FLOAT32:
            with switched(recording=True):
                frame[name] = converted(x, FLOAT32)


def run(frame: Frame, step: Step) -> None:
    """A step that is not mixed gets the declared dtypes, and so do the fetches and the scope."""
    op, schedule = step.ops[0], frame.schedule
    if op.amp is not None:
        for name in schedule.stored.intersection(op.input_arg_names):
            frame[name].persistable = True  # by which a bias is known, and cast down
    elif op.type != BACKWARD:
        _widen(frame, (name for each in step.ops for name in each.reads()))
    with switched(amp=op.amp):
        run_op(op, frame) if op.action is None else op.action.run(step.ops, frame)
    made = (name for each in step.ops for name in each.output_arg_names)
    _widen(frame, (name for name in made if name in schedule.stored or name in schedule.fetches))
