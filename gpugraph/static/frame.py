"""The values of one run, by name, and the loop that runs operators on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from gpugraph.backends.precision import is_float
from gpugraph.core.amp import pays
from gpugraph.core.dtypes import FLOAT16
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import state, switched
from gpugraph.core.places import Place
from gpugraph.core.row_gradient import RowGradient
from gpugraph.core.tape import Node
from gpugraph.core.tensor import LENT, Tensor, wrap
from gpugraph.core.undo import Undo
from gpugraph.errors import ArgumentError, Error, NaNError, WeightsError
from gpugraph.graph.control import TensorArray, _array
from gpugraph.graph.program import run_op
from gpugraph.static import mixing
from gpugraph.static.schedule import Schedule, Step

if TYPE_CHECKING:
    from gpugraph.static.block import Block


def twin(x: Tensor, kind: type[Tensor] = Tensor) -> Tensor:
    """Another tensor over the same memory and LoD, off the tape."""
    if isinstance(x, TensorArray):
        return x
    made = wrap(x._data, x._place, kind)
    made._shared = x._shared
    if lod := lod_of(x):
        made._lod = lod
    return made


def _unshared(x: Tensor) -> Tensor:
    return with_lod(wrap(x._value_on(x._place), x._place), lod_of(x))


def _unchanged(g: Tensor) -> Tensor:
    return g


def _clipped(clips: Mapping[str, Any], name: str, g: Tensor) -> Tensor:
    return clips[name]._clipped(g) if name in clips else g


class Store(Protocol):
    """What a run needs of a scope."""

    def _read(self, name: str, place: Place) -> Tensor | None:
        """The same tensor each time, for as long as `_write` and plans are all that change it."""

    def _write(self, name: str, value: Tensor) -> None:
        """Take on its array, even one that is lent."""

    def _can_lend(self, name: str) -> bool:
        """Whether a plan may update the value in place, without a call of `_write`."""


class Frame(dict[str, Any]):
    """Nothing outside it changes until the run has succeeded, but for what `undo` takes back."""

    def __init__(
        self, schedule: Schedule, place: Place, read: Callable[[str], Tensor | None], scope: Store
    ) -> None:
        """`read` gives the stored value of a persistable variable, on `place`."""
        self.schedule, self.place, self._read, self.scope = schedule, place, read, scope
        #: For each marked variable, the node of each value that it has had.
        self.nodes: dict[str, list[Node]] = {}
        #: The error clips of the backward pass that is under way, by variable.
        self.clips: dict[str, Any] = {}
        self._in_place: set[str] = set()
        #: Whether to wait for the device after each step.
        self.waits = False
        self.undo = Undo([], [])

    def __missing__(self, name: str) -> Any:
        if name not in self.schedule.stored:
            raise ArgumentError(f"the variable {name} has no value: nothing has fed or written it")
        if (held := self._read(name)) is None:
            raise WeightsError(
                f"the scope has no value for {name!r}; run the startup program first, or load "
                "the weights into this scope"
            )
        return self.give(name, twin(held))

    def give(self, name: str, value: Any) -> Any:
        """Set a variable other than as an operator's output."""
        self[name] = value
        if name in self.schedule.marked:
            self._mark(name)
        return self[name]

    def update_in_place(self, name: str, value: Tensor) -> None:
        """Set a variable to a value that, if its memory is lent, is that variable's alone."""
        self[name] = value
        self._in_place.add(name)

    def modes(self, recording: bool = True) -> switched:
        """Those of a run, whatever the caller's are."""
        off = dict.fromkeys(("tracer", "amp", "capture", "block"))
        return switched(place=self.place, recording=recording, **off)

    def commit(self, names: Sequence[str]) -> None:
        """Put what the run has written to these variables into the scope."""
        for name in names:
            if (value := self.get(name)) is not None:
                if isinstance(value, Tensor) and value._shared:
                    keeps = value._shared is LENT and name in self._in_place
                    value = value if keeps else _unshared(value)
                self.scope._write(name, value)

    def _mark(self, name: str) -> None:
        """Cut the value from the tape, or give it a node that no other variable shares."""
        x, schedule = self.get(name), self.schedule
        if isinstance(x, TensorArray) and name in schedule.cut:
            self[name] = _array(x, [None if item is None else twin(item) for item in x.items])
        if x is None or type(x) in (RowGradient, TensorArray) or not is_float(x._dtype):
            return
        if x._node is None and name not in schedule.wanted:
            return
        self[name] = own = twin(x)
        own._persistable = name in schedule.stored  # only such a table has a sparse gradient
        if x._node is not None and name not in schedule.cut:
            node = Node(x._shape, [(x._node, _unchanged, ())])
        elif name in schedule.wanted:
            node = Node(x._shape)
        else:
            return
        self.nodes.setdefault(name, []).append(node)
        if name in schedule.clipped:
            node = Node(x._shape, [(node, partial(_clipped, self.clips, name), ())])
        own._node = node

    def run(self, steps: Sequence[Step]) -> None:
        was_recording, outer_line = state.recording, state.line
        is_mixed = self.schedule.is_mixed and pays(self.place, FLOAT16)
        try:
            for step in steps:
                op = step.ops[0]
                state.recording, state.line = step.taped and was_recording, op.line
                if is_mixed:
                    mixing.run(self, step)
                elif op.action is None:
                    run_op(op, self)
                else:
                    op.action.run(step.ops, self)
                if self.waits:
                    self.place._backend.synchronize()
                for name in step.marks:
                    self._mark(name)
                for name in step.frees:
                    self.pop(name, None)
        except Error as error:
            if not hasattr(error, "operator") and not isinstance(error, NaNError):
                vars(error)["operator"] = op
                reason = str(error).removeprefix(f"{op.type}: ")
                error.args = (f"{op.type}, built at {op.line}: {reason}",)
            raise
        finally:
            state.recording, state.line = was_recording, outer_line

    def run_block(self, block: Block) -> None:
        """Run a sub-block. Its variables share the frame, since names are unique in a program."""
        self.run(self.schedule.steps_of(block))
