"""The profiler and the NaN check, which watch operators as they run."""

from collections.abc import Callable, Sequence
from typing import Any

#: Each is called as `observer(type, inputs, run)` and returns `run()`.
observers: list[Callable[[str, Sequence[Any], Callable[[], Any]], Any]] = []
