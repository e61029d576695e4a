"""What the commands show: tables, sizes and progress."""

from __future__ import annotations

import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpugraph.formats.files import printable


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def say(text: str = "") -> None:
    """Print a line that may hold names from a file."""
    print(printable(text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns after an empty line, counts to the right; without rows, nothing."""
    body = list(rows)
    if not body:
        return
    counts = [isinstance(cell, int) for cell in body[0]]
    lines = [
        [f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row]
        for row in (header, *body)
    ]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        cells = zip(line, gaps, counts, strict=True)
        print("  ".join(gap + c if right else c + gap for c, gap, right in cells).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return counted(count, "byte")


@contextmanager
def progress(steps: int) -> Iterator[Callable[[str], None]]:
    """A function to call with the name of each step as it starts. Only a terminal sees the bar."""
    if not sys.stderr.isatty():
        yield lambda name: None
        return
    from tqdm import tqdm

    layout = "{desc:<24}{bar} {n_fmt}/{total_fmt} [{elapsed}]"
    # Some terminals report no size, and there tqdm would draw nothing.
    width = min(shutil.get_terminal_size().columns or 80, 80) - 1
    with tqdm(total=steps, leave=False, bar_format=layout, ncols=width, nrows=2) as bar:

        def start(name: str) -> None:
            bar.n += bool(bar.desc)
            bar.set_description_str(name)

        yield start
