"""Generated names, such as `conv2d_0.w_0`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any
from weakref import WeakSet


class UniqueNameGenerator:
    """Numbers each key from 0, and knows which parameter names are taken."""

    def __init__(self, prefix: str | None = None) -> None:
        self.prefix = prefix or ""
        self.ids: defaultdict[str, int] = defaultdict(int)
        self.parameters: set[str] = set()
        #: For each layer that was given a `name_scope`, the name that Paddle 1.6 would give it.
        self.old_scopes: dict[str, str] = {}
        #: Whether a constructor of Paddle 1.6 was used, which shows the program to be for 1.6.
        self.seen_old = False
        #: The layers of 1.6 that have yet to make their parameters.
        self.unbuilt: WeakSet[Any] = WeakSet()

    def __call__(self, key: str) -> str:
        number = self.ids[key]
        self.ids[key] += 1
        return f"{self.prefix}{key}_{number}"
