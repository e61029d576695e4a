"""The classes whose `with` blocks become branches and loops of a static graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from gpugraph.core.modes import state, switched
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, ModeError, ShapeError
from gpugraph.fluid.layers.utils import assert_same_structure, flatten, pack_sequence_as
from gpugraph.static import control
from gpugraph.static.program import current_block
from gpugraph.static.variable import Variable

__all__ = ["Switch", "While"]


def needs_static_mode(what: str, instead: str) -> None:
    if state.place is not None:
        raise ModeError(f"{what} builds a static graph; inside `with guard():`, use {instead}")


def variable(name: str, x: Any) -> Variable:
    if not isinstance(x, Variable):
        raise ArgumentTypeError(f"{name} must be a Variable, got {type(x).__name__}")
    return x


def condition_of(name: str, x: Any) -> Variable:
    condition = variable(name, x)
    if condition._dtype.kind != "b":
        raise DTypeError(f"{name} is {condition._dtype}, expected bool")
    if any(n not in (1, -1) for n in condition.shape):
        raise ShapeError(f"{name} has shape {list(condition.shape)}, expected one element")
    return condition


class Switch:
    """Runs the first `case` whose condition holds, or else the `default`."""

    def __init__(self, name: str | None = None) -> None:
        needs_static_mode("Switch", "Python's `if`, or `case`")
        self._cases: control.Cases | None = None
        self._count, self._has_default = 0, False

    def __enter__(self) -> Switch:
        self._cases = self._cases or control.Cases()
        return self

    def __exit__(self, *error: object) -> None:
        self._cases = None

    def case(self, condition: Variable) -> AbstractContextManager[None]:
        return self._branch(condition_of("Switch.case: the condition", condition))

    def default(self) -> AbstractContextManager[None]:
        if not self._count:
            raise ArgumentError("Switch.default needs a case before it")
        return self._branch(None)

    @contextmanager
    def _branch(self, condition: Variable | None) -> Iterator[None]:
        if self._cases is None:
            raise ArgumentError("a case belongs inside `with Switch() as switch:`")
        if self._has_default:
            raise ArgumentError("Switch.default must be the last branch")
        self._count, self._has_default = self._count + 1, condition is None
        with control.sub_block() as block:
            yield
        self._cases.add(condition, block)


class While:
    """Repeats the operators of `block()` until they have made `cond` false."""

    def __init__(self, cond: Variable, is_test: bool = False, name: str | None = None) -> None:
        needs_static_mode("While", "Python's `while`, or `while_loop`")
        self.cond_var, self.is_test = condition_of("While: cond", cond), is_test

    @contextmanager
    def block(self) -> Iterator[None]:
        with control.sub_block() as body:
            yield
        if not any(self.cond_var.name in op.writes() for op in body.ops):
            raise ArgumentError(
                "While: the block never writes the condition, so the loop could not end; give "
                "it as `cond=` to less_than, or as the output of assign"
            )
        control.append_loop(self.cond_var, body, self.is_test)


def _joined(what: str, choices: Sequence[Any]) -> Any:
    """A variable of the current block for any of the branches' results, or the one they share."""
    if not any(isinstance(x, Variable) for x in choices) and all(x == choices[0] for x in choices):
        return choices[0]
    *others, last = (variable(f"{what}: a result of a branch", x) for x in choices)
    joined = control.variable_like(current_block(), last)
    for x in others:
        control.widen(joined, x)
    return joined


def build_branches(
    what: str, conditions: Sequence[Any], functions: Sequence[Callable[[], Any]]
) -> Any:
    """What the function of the first true condition returns, or else the last function."""
    tested = [condition_of(f"{what}: the condition", x) for x in conditions]
    if not tested:
        return functions[0]()
    blocks, results = [], []
    for function in functions:
        with control.sub_block() as block:
            results.append(function())
        blocks.append(block)
    for result in results[1:]:
        if (result is None) != (results[0] is None):
            raise ArgumentError(f"{what}: one branch returns a value, and another None")
        try:
            assert_same_structure(results[0], result, check_types=False)
        except ArgumentError as error:
            raise error.about(f"{what}: the results of the branches") from None
    outputs = []
    for choices in zip(*map(flatten, results), strict=True):
        outputs.append(joined := _joined(what, choices))
        for block, x in zip(blocks, choices, strict=True):
            if isinstance(x, Variable):
                with switched(block=block):
                    control.copy_to(joined, x)
    control.append_branches(tested, blocks)
    return pack_sequence_as(results[0], outputs)


def build_loop(cond: Callable[..., Any], turn: Callable[[], Any], loop_vars: Any) -> None:
    """`turn` gives the next values of `loop_vars`, which the loop overwrites."""
    targets = [variable("while_loop: each of loop_vars", x) for x in flatten(loop_vars)]
    first = condition_of("while_loop: the result of cond", cond(*loop_vars))
    control.copy_to(going := control.variable_like(current_block(), first), first)
    with While(going).block():
        values = turn()
        try:
            assert_same_structure(list(loop_vars), list(values), check_types=False)
        except ArgumentError as error:
            raise error.about("while_loop: loop_vars and the results of body") from None
        control.copy_to(going, condition_of("while_loop: the result of cond", cond(*values)))
        results = [variable("while_loop: each result of body", x) for x in flatten(values)]
        control.copy_all_to(targets, results)
