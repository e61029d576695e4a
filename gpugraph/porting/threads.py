"""Paddle's guard is global, so a program's threads make tensors and call layers without one."""

from __future__ import annotations

import functools
import threading

import numpy as np

from gpugraph.core.modes import state


def share_guards() -> None:
    """A thread that is started inside a guard begins with its place, names and precision."""
    start = threading.Thread.start

    @functools.wraps(start)
    def start_inside(thread: threading.Thread) -> None:
        place, names, run = state.place, state.names, thread.run
        amp = state.amp and state.amp._replace(scaler=None)
        overflows = np.geterrcall() if np.geterr()["over"] == "log" else None  # see legacy.py

        def run_inside() -> None:
            del thread.run  # or the thread would keep itself alive
            state.place, state.names, state.amp = place, names, amp
            if overflows is not None:
                np.seterrcall(overflows)
                np.seterr(over="log")
            run()

        if place is not None and thread.ident is None and "run" not in vars(thread):
            thread.run = run_inside  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_inside  # type: ignore[method-assign,assignment]
