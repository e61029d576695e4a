"""Two calls that do nothing, as in Paddle 1.8: every run frees and reuses its memory."""

from __future__ import annotations

from typing import Any

__all__ = ["memory_optimize", "release_memory"]


def memory_optimize(
    input_program: Any,
    skip_opt_set: Any = None,
    print_log: bool = False,
    level: int = 0,
    skip_grads: bool = True,
) -> None:
    """Leave the program as it is."""


def release_memory(input_program: Any, skip_opt_set: Any = None) -> None:
    """Leave the program as it is."""
