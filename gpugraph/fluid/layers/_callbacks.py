"""Functions that hand values to Python on the way forward and back."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpugraph.backends.precision import name_of
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor, to_variable, wrap
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import stored
from gpugraph.fluid.layers._blocks import condition_of
from gpugraph.fluid.lod_tensor import LoDTensor
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError
from gpugraph.ops import callbacks, checks
from gpugraph.ops.math import unary
from gpugraph.static import builder
from gpugraph.static.frame import Frame
from gpugraph.static.freezing import Freezer
from gpugraph.static.operator import Action, Operator
from gpugraph.static.program import current_block

__all__ = ["Assert", "Print", "py_func"]

Tensors = Tensor | Sequence[Tensor] | None

#: In dygraph mode, how often each line of a program has printed, by phase.
_printed: dict[tuple[str, int], Counter[str]] = {}


def _append(type: str, action: Action, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> None:
    block = current_block()
    given, made = ([block.own(x).name for x in xs] for xs in (inputs, outputs))
    block.add(Operator(block, type, {"X": given}, {"Out": made}, {}, action))


def _first_values(x: Tensor, count: int) -> str:
    return ", ".join(map(str, x._host().ravel()[: None if count < 0 else count]))


@dataclass(eq=False)
class _Printer(Action):
    name: str
    first_n: int
    message: str | None
    summarize: int
    #: Whether to show the name, the shape, the type and the LoD.
    rows: tuple[bool, ...]
    phase: str
    counts: Counter[str] = field(default_factory=Counter)
    has_effect = True

    def show(self, x: Tensor, phase: str = "forward") -> None:
        self.counts[phase] += 1
        if self.phase not in (phase, "both") or 0 < self.first_n < self.counts[phase]:
            return
        for each in getattr(x, "items", [x]):
            texts = (
                f"Tensor[{self.name}{'@GRAD' * (phase == 'backward')}]",
                f"\tshape: {list(each._shape)}",
                f"\tdtype: {name_of(each._dtype)}",
                lod_of(each) and f"\tLoD: {list(map(list, lod_of(each)))}",
            )
            chosen = [text for wanted, text in zip(self.rows, texts, strict=True) if wanted]
            data = f"\tdata: {_first_values(each, self.summarize)}"
            print(*filter(None, [self.message, *chosen, data]), sep="\n")

    def watched(self, x: Tensor) -> Tensor:
        out = unary.assign(x)
        if out._node is not None and self.phase != "forward":
            if isinstance(x._place, RecordingPlace):
                raise UnknownValueError("its gradient is printed")
            callbacks.watch_gradient(out, lambda gradient: self.show(gradient, "backward"))
        return out

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        self.show(frame[ops[0].inputs["X"][0]])

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        """A saved model prints nothing."""


@dataclass(eq=False)
class _GradientPrinter(Action):
    """An operator apart, so that what follows it can be planned if it has no gradient."""

    printer: _Printer

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        frame[op.outputs["Out"][0]] = self.printer.watched(frame[op.inputs["X"][0]])

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        freezer.add("assign", op.inputs, op.outputs, {})


def Print(
    input: Any,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "both",
) -> Tensor:
    """`input`, whose first `summarize` values are printed, as are those of its gradient.

    It prints its `first_n` times only; in dygraph mode, each line of the program does.
    """
    checks.one_of("Print: print_phase", print_phase.lower(), "forward", "backward", "both")
    checks.tensor("Print: input", input)
    rows = print_tensor_name, print_tensor_shape, print_tensor_type, print_tensor_lod
    printer = _Printer(input.name, first_n, message, summarize, rows, print_phase.lower())
    if state.place is None:
        out = builder.temporary(current_block(), None, input.dtype)
        out._describe_like(input)
        _append("print", printer, [input])
        _append("print_grad", _GradientPrinter(printer), [input], [out])
        return out
    caller = sys._getframe(1)
    printer.counts = _printed.setdefault((caller.f_code.co_filename, caller.f_lineno), Counter())
    printer.show(input)
    return printer.watched(input)


@dataclass(eq=False)
class _Assertion(Action):
    names: list[str]
    summarize: int
    has_effect = True

    def check(self, condition: Tensor, *data: Tensor) -> None:
        if not condition._host().all():
            values = (_first_values(x, self.summarize) for x in data)
            shown = (f"; {name} is {text}" for name, text in zip(self.names, values, strict=True))
            raise ArgumentError(f"the assertion is false{''.join(shown)}")

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        self.check(*(frame[name] for name in ops[0].inputs["X"]))

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        """Paddle 1.8 has no such operator."""


def Assert(
    cond: Tensor, data: Tensors = None, summarize: int = 20, name: str | None = None
) -> None:
    """Raise unless `cond` holds, with the first `summarize` values of each of `data`."""
    shown = _listed(data)
    for x in [cond, *shown]:
        checks.tensor("Assert: each of cond and data", x)
    assertion = _Assertion([x.name for x in shown], summarize)
    if state.place is None:
        _append("assert", assertion, [condition_of("Assert: cond", cond), *shown])
    else:
        assertion.check(cond, *shown)


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def _holder(x: Tensor) -> LoDTensor:
    return LoDTensor._of(with_lod(wrap(x._value_on(CPUPlace()), CPUPlace()), lod_of(x)))


@dataclass(eq=False)
class _Function(Action):
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None
    #: For each input and then each output, whether `backward` takes it.
    saved: list[bool]
    #: What the functions get for a tensor.
    give: Callable[[Tensor], Any]
    has_effect = True

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        returned = _listed(self.forward(*map(self.give, inputs)))
        if len(returned) != (count := len(self.saved) - len(inputs)):
            raise ArgumentError(f"py_func: func gave {len(returned)} values, expected {count}")
        results = [with_lod(to_variable(np.array(value)), lod_of(value)) for value in returned]
        if (function := self.backward) is None or not any(x._node for x in inputs):
            return results
        pairs = zip([*inputs, *results], self.saved, strict=True)
        saved = [self.give(x) for x, is_saved in pairs if is_saved]

        def backward(gradients: callbacks.Arrays) -> list[Any]:
            given = function(*saved, *(self.give(wrap(g, CPUPlace())) for g in gradients))
            found = [None] if given is None else _listed(given)
            if len(found) != len(inputs):
                raise ArgumentError(
                    f"py_func: backward_func gave {len(found)} values, expected {len(inputs)}"
                )
            return [None if value is None else np.asarray(value) for value in found]

        callbacks.attach(inputs, results, backward)
        return results

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        results = self.call([frame[name] for name in ops[0].input("X")])
        frame.update(zip(ops[0].output("Out"), results, strict=True))

    def flow(self, op: Operator) -> Mapping[str, Collection[str]]:
        return {} if self.backward is None else super().flow(op)


def py_func(
    func: Callable[..., Any],
    x: Tensors,
    out: Tensors,
    backward_func: Callable[..., Any] | None = None,
    skip_vars_in_backward_input: Tensors = None,
) -> Tensors:
    """Put what `func` makes of the values of `x` into `out`, and return `out`.

    `backward_func` takes the values of `x` and of `out`, less those to skip, and then the gradients
    of `out`. It returns those of `x`. Both get arrays, or in a static graph LoDTensors.
    """
    inputs, outputs, skipped = map(_listed, (x, out, skip_vars_in_backward_input))
    for tensor in inputs + outputs:
        checks.tensor("py_func: each of x and out", tensor)
    if not set(map(id, skipped)) <= set(map(id, inputs + outputs)):
        raise ArgumentError("py_func: skip_vars_in_backward_input must be among x and out")
    saved = [not any(tensor is s for s in skipped) for tensor in inputs + outputs]
    if state.place is None:
        _append("py_func", _Function(func, backward_func, saved, _holder), inputs, outputs)
        return out
    results = _Function(func, backward_func, saved, lambda tensor: tensor.numpy()).call(inputs)
    for result, target in zip(results, outputs, strict=True):
        stored(result, target)
    return out
