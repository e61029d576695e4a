"""Settles which rank writes a file that several of them save: the lowest that asks for it."""

from __future__ import annotations

import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

#: How long, between two exchanges, a rank waits in all for lower ranks that have not asked for its
#: file. They may be waiting for that very file.
PATIENCE_SECONDS = 5.0
#: How long a rank stays to see its notices off.
_SENDING_SECONDS = 0.1


class _Save(NamedTuple):
    #: How many exchanges came before.
    round: int
    path: str
    #: How often the rank has saved this path since the last of them.
    repeat: int


class _Written(NamedTuple):
    machine: str
    time: int


def _written(path: Path) -> _Written:
    with suppress(OSError):
        return _Written(socket.gethostname(), path.stat().st_mtime_ns)
    return _Written(socket.gethostname(), 0)


class Saves:
    """Ranks tell each other of their saves. Nothing is sent while nobody saves."""

    def __init__(self, ranks: Any) -> None:
        self._ranks, self._round = ranks, 0
        self._sending: list[Any] = []
        #: By save and lower rank: "asked", and then "failed" or a _Written.
        self._news: dict[_Save, dict[int, Any]] = {}
        #: The last round in which each lower rank is known to save no more.
        self._passed = [-1] * ranks.rank
        #: The round of each higher rank that wants to know that of this one.
        self._curious: dict[int, int] = {}
        self._counts: Counter[str] = Counter()
        self._patience = PATIENCE_SECONDS

    def _tell(self, others: range | list[int], save: _Save, state: Any) -> None:
        self._sending += [self._ranks.isend((self._ranks.rank, save, state), r) for r in others]
        deadline = time.monotonic() + _SENDING_SECONDS
        while self._sending and time.monotonic() < deadline:
            self._sending = [request for request in self._sending if not request.Test()]

    def _listen(self) -> None:
        while self._ranks.Iprobe():
            rank, save, state = self._ranks.recv()
            if rank > self._ranks.rank:
                self._curious[rank] = save.round
            elif state == "passed":
                self._passed[rank] = save.round
            else:
                self._news.setdefault(save, {})[rank] = state

    def answer(self) -> None:
        """Called while this rank waits at an exchange, before which it will save no more."""
        self._listen()
        if waiting := [rank for rank, asked in self._curious.items() if asked == self._round]:
            self._curious = {r: asked for r, asked in self._curious.items() if r not in waiting}
            self._tell(waiting, _Save(self._round, "", 0), "passed")

    def next_round(self) -> None:
        self._round += 1
        self._patience = PATIENCE_SECONDS
        self._counts.clear()
        if self._news:
            self._news = {save: v for save, v in self._news.items() if save.round >= self._round}

    def _is_written(self, save: _Save, path: Path) -> bool:
        """Wait until a lower rank has written the file, or none will."""
        while True:
            self._listen()
            states = self._news.get(save, {})
            if written := [state for state in states.values() if isinstance(state, _Written)]:
                here = _written(path)  # another machine's disk may not be ours
                if any(w.machine == here.machine or 0 < w.time <= here.time for w in written):
                    return True
            writing = "asked" in states.values()
            silent = any(r not in states and p < self._round for r, p in enumerate(self._passed))
            if not writing and not (silent and self._patience > 0):
                return False
            start = time.monotonic()
            time.sleep(0.001)
            if not writing:
                self._patience -= time.monotonic() - start

    @contextmanager
    def turn(self, path: Path) -> Iterator[bool]:
        """Whether to write `path`. If not, it is there already, and may be loaded."""
        name = str(path.parent.resolve() / path.name)
        self._counts[name] += 1
        save, rank = _Save(self._round, name, self._counts[name]), self._ranks.rank
        state: Any = "failed"
        try:
            self._tell([r for r in range(self._ranks.size) if r != rank], save, "asked")
            yield not self._is_written(save, path)
            state = _written(path)
        finally:
            self._tell(range(rank + 1, self._ranks.size), save, state)
