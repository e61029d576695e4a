"""Starts each part of an exchange between ranks as soon as its operands are known."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from gpugraph.backends.peers import NO_RESULT, Staged
from gpugraph.graph.recorder import GIVEN, RESULT, VIEWS, Value


def _stage(call: Value, arrays: list[Value | None], index: int) -> list[Value]:
    """A call and its result."""
    args = arrays, (NO_RESULT,), call.args[2].stage(index)
    stage = Value(*NO_RESULT, "collective", args, call.operator, has_effect=True)
    stage.results = [Value(*NO_RESULT, RESULT, (stage,))]
    return [stage, *stage.results]


def _staged(before: list[Value], call: Value) -> list[Value]:
    """The values before a collective, with its stages among them. The call keeps what is left."""
    arrays, results, step = call.args
    after = {value: at + 1 for at, value in enumerate(before)}
    # Other ranks may not have a plan, and must see the collectives in the same order.
    at = max((after[x] for x in before if x.kernel == "collective"), default=0)
    idle = {RESULT, *VIEWS, *GIVEN}
    last_work = max((after[x] for x in before if x.kernel not in idle), default=0)
    given, stages = iter(arrays), list[tuple[int, list[Value]]]()
    for index, count in enumerate(step.counts):
        stage = _stage(call, [*islice(given, count)], index)
        at = max([at, *(after.get(x, 0) for x in stage[0].operands)])
        while at < len(before) and before[at].kernel == RESULT:
            at += 1
        if at >= last_work:
            break
        stages.append((at, stage))
    if stages:
        call.args = arrays[sum(step.counts[: len(stages)]) :], results, step.rest(len(stages))
    for at, stage in reversed(stages):
        before[at:at] = stage
    return before


def hasten_collectives(values: Sequence[Value]) -> list[Value]:
    """It must be the last pass to order the values."""
    found: list[Value] = []
    for value in values:
        if value.kernel == "collective" and isinstance(value.args[2], Staged):
            found = _staged(found, value)
        found.append(value)
    return found
