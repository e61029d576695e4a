"""Makes a model fail on sizes that it was not written for."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import INT64
from gpugraph.formats.onnx.graph import Graph, Value
from gpugraph.formats.onnx.lengths import Claim, is_fixed
from gpugraph.graph.sizes import Apply, Assumption, evaluate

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


def checked(g: Graph, results: Sequence[Value], known: Container[Claim] = ()) -> list[Value]:
    """The results, by way of nodes that fail unless all that was assumed, and not `known`, holds.

    ONNX has no assertion, but an index out of range is an error.
    """
    one = None
    for claim, (answer, asker) in list(g.lengths.assumed.items()):
        if claim not in known:
            size = g.ints([g.lengths.total(claim.terms)])
            found = g("Equal" if claim.equality else "GreaterOrEqual", size, 0)
            index = g.cast(g("Not", found) if answer else found, INT64)
            one = g("Gather", one or g.constant(np.ones(1, INT64)), index)
            # Runtimes name the node that failed.
            g.nodes[-1].name = f"{asker} was exported for other sizes ({one.name})"
    if one is None:
        return list(results)
    return [
        g("Reshape", x, g("Mul", g("Shape", x), one), allowzero=1, shape=x.shape) for x in results
    ]
