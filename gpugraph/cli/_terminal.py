"""What the commands show: tables, sizes and progress."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpugraph.core.display import counted, printable, table_lines


def say(text: str = "") -> None:
    """Print a line that may hold names from a file."""
    print(printable(text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns after an empty line, counts to the right; without rows, nothing."""
    if lines := table_lines(header, rows):
        print("", *lines, sep="\n")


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
