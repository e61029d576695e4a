"""Tells which Paddle wrote an optimizer's state, since some update rules changed after 1.8."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from gpugraph.errors import WeightsError

Version = tuple[int, ...]
#: The key of the writer's release, a string, in an optimizer's state. Paddle ignores it.
VERSION = "paddle_version"
#: Paddle 2 or 3, with nothing to say which release.
SOME_LATER: Version = (2,)


def _has_later_schedule(state: Mapping[Any, Any]) -> bool:
    return isinstance(schedule := state.get("LR_Scheduler"), Mapping) and "last_epoch" in schedule


def version_of(state: Mapping[Any, Any]) -> Version:
    if VERSION not in state:
        return SOME_LATER if _has_later_schedule(state) else (1, 8)
    stated = state[VERSION]
    if not (isinstance(stated, str) and re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){0,2}", stated)):
        raise WeightsError(f"{VERSION} must be a string such as '2.6', got {stated!r:.40}")
    return tuple(map(int, stated.split(".")))


def note_writer(state: dict[Any, Any], start: bytes) -> None:
    """Put what a pickle's first bytes show of its writer into each state that needs it.

    Paddle 1 writes protocol 2 or lower. No release before 2.6 runs on NumPy 2.
    """
    if b"numpy._core" in start:
        version = "2.6"
    elif start[:1] == b"\x80" and start[1] > 2:
        version = "2"
    else:
        return
    slots = "_avg_squared_grad" if _has_later_schedule(state) else "_avg_squared_grad|moment2"
    if any(re.search(rf"_({slots})_\d+$", key) for key in state if isinstance(key, str)):
        state.setdefault(VERSION, version)
    for value in state.values():
        if isinstance(value, dict):
            note_writer(value, start)
