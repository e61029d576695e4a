"""Makes each random draw a call of the plan, so that its numbers take memory only while used."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph.core.dtypes import INT64
from gpugraph.graph.passes.fusion import live
from gpugraph.graph.recorder import HOST, RANDOM, Value

_HALF = 2**63


def draw_inside(values: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order.

    The host fills in one table of keys. An unused draw takes its key too, as it does eagerly.
    """
    next_keys = [x.args[0] for x in values if x.kernel == RANDOM]
    if not next_keys:
        return list(values)

    def keys() -> list[int]:
        return [(word + _HALF) % 2**64 - _HALF for next_key in next_keys for word in next_key()]

    table = Value((2 * len(next_keys),), INT64, HOST, (keys,))
    result, at = [table], 0
    for value in values:
        if value.kernel == RANDOM:
            result.append(Value((2,), INT64, "slice", (table, (range(at, at + 2),))))
            value.kernel, value.args, at = "draw", (result[-1], value.shape), at + 2
        result.append(value)
    return live(result, outputs)
