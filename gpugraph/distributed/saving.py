"""Settles which rank writes a file that several of them save together: the lowest.

A rank leaves its file to another only if it asked before that one began to write. Any later save
is a new one.
"""

from __future__ import annotations

import platform
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpugraph.formats import drafts

#: How long, between two exchanges, a rank waits in all for lower ranks that have not asked for its
#: file. They may be waiting for that very file.
PATIENCE_SECONDS = 5.0
#: How long a rank that is about to write waits for higher ranks to join its save.
TOGETHER_SECONDS = 0.5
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
    #: 0 if there is no such file.
    time: int
    #: The higher ranks that it was written for too.
    joined: tuple[int, ...]


def _written(path: Path, joined: tuple[int, ...] = ()) -> _Written:
    with suppress(OSError):
        return _Written(platform.node(), path.stat().st_mtime_ns, joined)
    return _Written(platform.node(), 0, joined)


class Saves:
    """Ranks tell each other of their saves. Nothing is sent while nobody saves."""

    def __init__(self, ranks: Any) -> None:
        self._ranks, self._round = ranks, 0
        self._sending: list[Any] = []
        #: By save and rank: "asked", and then from a lower rank "failed" or a _Written.
        self._news: dict[_Save, dict[int, Any]] = {}
        #: The last round in which each rank is known to save no more.
        self._passed = [-1] * ranks.size
        #: The latest save of each rank that wants to know that of this one.
        self._curious: dict[int, _Save] = {}
        self._counts: Counter[str] = Counter()
        self._patience, self._together = PATIENCE_SECONDS, TOGETHER_SECONDS

    def _tell(self, others: range | list[int], save: _Save, state: Any) -> None:
        self._sending += [self._ranks.isend((self._ranks.rank, save, state), r) for r in others]
        deadline = time.monotonic() + _SENDING_SECONDS
        while self._sending and time.monotonic() < deadline:
            self._sending = [request for request in self._sending if not request.Test()]

    def _listen(self) -> None:
        while self._ranks.Iprobe():
            rank, save, state = self._ranks.recv()
            if state == "passed":
                self._passed[rank] = save.round
            else:
                self._news.setdefault(save, {})[rank] = state
                self._curious[rank] = save

    def answer(self) -> None:
        """Called while this rank waits at an exchange, before which it will save no more."""
        self._listen()
        if waiting := [rank for rank, save in self._curious.items() if save.round == self._round]:
            self._curious = {r: save for r, save in self._curious.items() if r not in waiting}
            self._tell(waiting, _Save(self._round, "", 0), "passed")

    def next_round(self) -> None:
        self._round += 1
        self._patience, self._together = PATIENCE_SECONDS, TOGETHER_SECONDS
        self._counts.clear()
        if self._news:
            self._news = {save: v for save, v in self._news.items() if save.round >= self._round}

    def _may_ask(self, rank: int, save: _Save) -> bool:
        return rank not in self._news.get(save, ()) and self._passed[rank] < self._round

    def _lower(self, save: _Save) -> list[Any]:
        return [state for r, state in self._news.get(save, {}).items() if r < self._ranks.rank]

    def _is_written(self, save: _Save, path: Path) -> bool:
        """Wait until a lower rank has written the file for this one, or none will."""
        while True:
            self._listen()
            states = self._lower(save)
            for state in states:
                if isinstance(state, _Written) and self._ranks.rank in state.joined:
                    here = _written(path)  # another machine's disk may not be ours
                    if here.time and (state.machine == here.machine or 0 < state.time <= here.time):
                        return True
            writing = "asked" in states
            silent = any(self._may_ask(rank, save) for rank in range(self._ranks.rank))
            if not writing and not (silent and self._patience > 0):
                return False
            start = time.monotonic()
            time.sleep(0.001)
            if not writing:
                self._patience -= time.monotonic() - start

    def _is_elsewhere(self, rank: int) -> bool:
        """Whether it has asked for a file that this rank has not, and so waits for this rank."""
        save = self._curious.get(rank)
        return (
            save is not None and save.round == self._round and save.repeat > self._counts[save.path]
        )

    def _gather(self, save: _Save) -> tuple[int, ...]:
        """The higher ranks that ask for the file in time."""
        higher = range(self._ranks.rank + 1, self._ranks.size)
        deadline = time.monotonic() + self._together
        while any(self._may_ask(rank, save) and not self._is_elsewhere(rank) for rank in higher):
            if time.monotonic() >= deadline:
                self._together = 0.0  # the ranks have gone separate ways until the next exchange
                break
            time.sleep(0.001)
            self._listen()
        return tuple(rank for rank in higher if rank in self._news.get(save, ()))

    @contextmanager
    def turn(self, path: Path) -> Iterator[bool]:
        """Whether to write `path`. If not, it is there already, and may be loaded."""
        name = str(path.parent.resolve() / path.name)
        self._counts[name] += 1
        save, rank = _Save(self._round, name, self._counts[name]), self._ranks.rank
        state: Any = "failed"
        try:
            self._tell([r for r in range(self._ranks.size) if r != rank], save, "asked")
            writes = not self._is_written(save, path)
            joined = self._gather(save) if writes else ()
            drafts.follows_another.set(any(isinstance(s, _Written) for s in self._lower(save)))
            yield writes
            state = _written(path, joined)
        finally:
            drafts.follows_another.set(False)
            self._tell(range(rank + 1, self._ranks.size), save, state)
