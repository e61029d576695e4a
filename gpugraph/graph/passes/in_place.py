"""Stores a step's new state over the old, in calls that come after all that can fail."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpugraph.backends.base import Array, leaves
from gpugraph.graph.passes.fusion import find_readers
from gpugraph.graph.recorder import RESULT, VIEWS, Value, substitute


def _base(x: Value) -> Value:
    while x.kernel in VIEWS:
        x = x.args[0]
    return x


def _copy(x: Value, home: Array | None = None) -> Value:
    return Value(x.shape, x.dtype, "copy", (x,), home=home)


def store_last(
    values: Sequence[Value], outputs: Sequence[Value], writes: Sequence[tuple[Array, Value]]
) -> tuple[list[Value], list[Value], list[Value]]:
    """Each of `writes` is a home and its new value. Gives the values that write to no home, those
    that follow them, and the outputs."""
    written = {id(home) for home, _ in writes}
    readers = find_readers(values)
    targets: Mapping[Value, list[Array]] = defaultdict(list)
    for home, x in writes:
        targets[x].append(home)
    last = [
        value
        for value in values
        if value.kernel == "update_all" and any(x in targets for x in leaves(value.results))
        if not any(readers[x] for x in leaves(value.results))
    ]
    row_writes = [
        value
        for value in values
        if value.kernel == "put_rows" and not readers[value]
        if any(home is value.args[0].home for home in targets.get(value, ()))
    ]
    late = {*last, *row_writes}
    body = [x for x in values if (x.args[0] if x.kernel == RESULT else x) not in late]
    spared: dict[Value, Value] = {}

    def spare(x: Value) -> Value:
        """`x`, or a copy that is made in time if it is old state."""
        if id(_base(x).home) not in written or _base(x) in targets_met:
            return x
        if x not in spared:
            spared[x] = _copy(x)
            body.append(spared[x])
        return spared[x]

    targets_met: set[Value] = set()
    tail: list[Value] = []
    for call in last:
        jobs, update = call.args
        own_jobs = []
        for job, results in zip(jobs, call.results or (), strict=True):
            homes = {id(targets[x][0]) for x in results if targets[x]}
            # An update reads each element before it writes that element, and no other.
            own_jobs.append(
                [x if id(getattr(x, "home", 0)) in homes else substitute(x, spare) for x in job]
            )
            for x in filter(targets.__getitem__, results):
                x.home = targets[x].pop(0)
                targets_met.add(x)
        call.args = own_jobs, update
        tail += call, *leaves(call.results)
    for call in row_writes:
        table, *others = call.args
        call.args, call.home = (table, *map(spare, others)), table.home
        targets[call][:] = [home for home in targets[call] if home is not table.home]
        targets_met.add(call)
        tail.append(call)
    tail += [_copy(spare(x), home) for x, homes in targets.items() for home in homes]
    return body, tail, [spare(x) for x in outputs]
