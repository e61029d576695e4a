"""The `feed` and `fetch` operators, which mark the inputs and outputs of an inference model."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from gpugraph.core.dtypes import VarType
from gpugraph.errors import ArgumentError, Error
from gpugraph.graph.program import Var, check_feed
from gpugraph.static.operator import ACTIONS, Action, Operator
from gpugraph.static.variable import Variable

if TYPE_CHECKING:
    from gpugraph.static.frame import Frame
    from gpugraph.static.program import Program


class _End(Action):
    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        """A run's own list says what is fetched."""

    def flow(self, op: Operator) -> dict[str, list[str]]:
        return {}


class _Feed(_End):
    """It runs only if a fetch needs its variable, so the other inputs may be left out."""

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        var = op.block.vars[op.outputs["Out"][0]]
        try:
            if var.name not in frame:
                taken = op.block.program._marked("feed")
                raise ArgumentError(f"feed lacks {[var.name]}; the program takes {taken}")
            x = frame[var.name]
            check_feed(Var(var.name, var.shape, var.dtype), x._shape, x._dtype)
        except Error as error:
            vars(error)["operator"] = op  # the message needs no word of the operator
            raise


ACTIONS.update(feed=_Feed(), fetch=_End())


def prepend_feed_ops(
    inference_program: Program, feed_target_names: Sequence[str], feed_holder_name: str = "feed"
) -> None:
    """Mark the inputs of an inference model."""
    block = inference_program.global_block()
    holder = {"X": [Variable(block, VarType.FEED_MINIBATCH, feed_holder_name).name]}
    with block.building(0):
        for column, name in enumerate(feed_target_names):
            out = {"Out": [block.var(name).name]}
            block.add(Operator(block, "feed", holder, out, {"col": column}, ACTIONS["feed"]))


def append_fetch_ops(
    inference_program: Program, fetch_target_names: Sequence[str], fetch_holder_name: str = "fetch"
) -> None:
    """Mark the outputs of an inference model."""
    block = inference_program.global_block()
    holder = {"Out": [Variable(block, VarType.FETCH_LIST, fetch_holder_name).name]}
    for column, name in enumerate(fetch_target_names):
        x = {"X": [block.var(name).name]}
        block.add(Operator(block, "fetch", x, holder, {"col": column}, ACTIONS["fetch"]))


def check_names(program: Program, fed: Collection[str]) -> None:
    """A program that marks its inputs takes no others, but for the data that was added to it."""
    if (taken := program._derived.get(check_names)) is None:
        taken = program._derived[check_names] = program._marked("feed")
    if taken:
        variables = program.global_block().vars
        if unknown := [
            name
            for name in fed
            if name not in taken and not (name in variables and variables[name].is_data)
        ]:
            raise ArgumentError(f"the program has no input {unknown}; it takes {taken}")
