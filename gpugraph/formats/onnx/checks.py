"""Makes a model fail on sizes that it was not written for."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import INT64
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.rules import rule
from gpugraph.graph.sizes import Apply, Assumption, evaluate
from gpugraph.graph.symbolic import Claim, is_fixed

#: Each comparison as a claim on `left - right`: its sign, whether it is an equality, its answer.
_CLAIMS = {
    "eq": (1, True, True),
    "ne": (1, True, False),
    "ge": (1, False, True),
    "lt": (1, False, False),
    "le": (-1, False, True),
    "gt": (-1, False, False),
}


def assume(g: Graph, assumption: Assumption, shapes: Mapping[str, Any]) -> bool:
    """Take over an assumption of a trace. False if it cannot hold for these shapes."""
    expression, value = assumption.expression, assumption.value
    g.lengths.asker = f"the trace at {assumption.line}"
    if not (isinstance(expression, Apply) and expression.function in _CLAIMS):
        expression, value = Apply("eq", expression, value), True
    sign, equality, answer = _CLAIMS[expression.function]
    difference = sign * (evaluate(expression.left, shapes) - evaluate(expression.right, shapes))
    wanted = bool(value) == answer
    return g.lengths.holds(difference, equality, wanted) == wanted


def pins_a_free_length(assumption: Assumption, shapes: Mapping[str, Any]) -> bool:
    """Whether it holds for one value of a free length, and not for a range, as comparisons do."""
    return not isinstance(assumption.value, bool) and not is_fixed(
        evaluate(assumption.expression, shapes)
    )


def unless(
    g: Graph, results: Sequence[OnnxValue], faults: Sequence[tuple[OnnxValue, str]]
) -> list[OnnxValue]:
    """The results, by way of nodes that fail if any of the faults, each with its cause, is true.

    ONNX has no assertion, but an index out of range is an error.
    """
    if not faults:
        return list(results)
    one = g.constant(np.ones(1, INT64))
    for fault, cause in faults:
        one = g("Gather", one, g.reshape(g.cast(fault, INT64), [1]))
        g.nodes[-1].name = f"{cause} ({one.name})"  # runtimes name the node that failed
    return [
        g("Reshape", x, g("Mul", g("Shape", x), one), allowzero=1, shape=x.shape) for x in results
    ]


def checked(
    g: Graph, results: Sequence[OnnxValue], known: Container[Claim] = ()
) -> list[OnnxValue]:
    """The results, by way of nodes that fail unless what was assumed beyond `known` holds."""
    faults = []
    for claim, (answer, asker) in list(g.lengths.assumed.items()):
        if claim not in known:
            size = g.ints([g.lengths.total(claim.terms)])
            found = g("Equal" if claim.equality else "GreaterOrEqual", size, 0)
            fault = g("Not", found) if answer else found
            faults.append((fault, f"{asker} was exported for other sizes"))
    return unless(g, results, faults)


@rule("check")
def _check(
    g: Graph, x: OnnxValue, conditions: Sequence[OnnxValue], *, lines: Sequence[str]
) -> OnnxValue:
    causes = (f"the trace at {line} holds for other values" for line in lines)
    return unless(g, [x], [*zip((g("Not", c) for c in conditions), causes, strict=True)])[0]
