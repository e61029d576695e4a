"""A profile's events as a table, as a Chrome trace, and as lines of text."""

from __future__ import annotations

import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from gpugraph.debug.profiler import Event
from gpugraph.formats.files import PathLike, writing

#: Paddle's sorting keys, each of a row's times. Rows come in descending order of it.
SORTING: dict[str, Callable[[list[float]], float]] = {
    "default": lambda times: 0,
    "calls": len,
    "total": sum,
    "max": max,
    "min": min,
    "ave": lambda times: sum(times) / len(times),
}
_HEAD = ("Event", "Calls", "Total ms", "Min ms", "Max ms", "Ave ms", "Share", "GFLOP/s")


def _cells(name: str, events: Sequence[Event], whole: float) -> tuple[str, ...]:
    times, flops = [event.seconds for event in events], sum(event.flops for event in events)
    total = sum(times)
    return (
        name,
        str(len(times)),
        *(f"{1e3 * SORTING[key](times):.3f}" for key in ("total", "min", "max", "ave")),
        f"{total / whole:.1%}" if whole else "-",
        f"{flops / total / 1e9:.2f}" if flops and total else "-",
    )


def table(events: Sequence[Event], sorted_key: str) -> str:
    """A row for each name, and one for them all. The default order is that of first use."""
    if not events:
        return "The profile is empty: no operator ran."
    groups, several = defaultdict(list), len({event.place for event in events}) > 1
    for event in events:
        groups[f"{event.name} on {event.place}" if several else event.name].append(event)
    key, whole = SORTING[sorted_key], sum(event.seconds for event in events)
    rows = sorted(groups.items(), key=lambda row: -key([event.seconds for event in row[1]]))
    lines = [_HEAD, *(_cells(*row, whole) for row in (*rows, ("all", events)))]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, numbers, widths)]) for name, *numbers in lines
    )


def write_trace(events: Sequence[Event], path: PathLike) -> None:
    """The JSON that Perfetto and chrome://tracing open."""
    origin = min((event.start for event in events), default=0)
    listed = [
        {
            "name": event.name,
            "cat": event.kind,
            "ph": "X",
            "pid": os.getpid(),
            "tid": event.thread,
            "ts": round(1e6 * (event.start - origin), 3),
            "dur": round(1e6 * event.seconds, 3),
            "args": {"place": event.place, "flops": event.flops},
        }
        for event in events
    ]
    with writing(path) as (file,):
        file.write(json.dumps({"traceEvents": listed}).encode())


def is_trace(path: Path) -> bool:
    """Whether a file is empty, or starts as those of `write_trace` do."""
    start = b'{"traceEvents"'
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start)) in (start, b"")


def write_lines(events: Sequence[Event], path: PathLike, mode: str) -> None:
    """A line for each event, as "csv" or as key-value pairs ("kvp")."""
    keys, text = ("method", "place", "microseconds", "flops"), io.StringIO()
    rows = [(e.name, e.place, f"{1e6 * e.seconds:.3f}", e.flops) for e in events]
    if mode == "csv":
        csv.writer(text, lineterminator="\n").writerows([keys, *rows])
    else:
        text.writelines(" ".join(map("{}=[ {} ]".format, keys, row)) + "\n" for row in rows)
    with writing(path) as (file,):
        file.write(text.getvalue().encode())
