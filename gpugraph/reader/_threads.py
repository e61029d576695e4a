"""Runs iterators ahead of their consumer, in threads that end when the consumer does."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from gpugraph.core.modes import state, switched
from gpugraph.errors import WorkerError

Reader = Callable[[], Iterable[Any]]

#: Seconds to wait for threads that were told to stop. One that is stuck in a reader ends later.
_PATIENCE = 2.0


class _Channel:
    """A bounded queue that also carries its end, or an error."""

    def __init__(self, capacity: int, writers: int) -> None:
        self._items: deque[Any] = deque()
        self._capacity = capacity if capacity > 0 else sys.maxsize
        self._writers = writers
        self._written = 0
        self._open = True
        self._error: BaseException | None = None
        self._lock = threading.RLock()
        self._room, self._filled = threading.Condition(self._lock), threading.Condition(self._lock)

    def _wake_all(self) -> None:
        self._room.notify_all()
        self._filled.notify_all()

    def put(self, item: Any, turn: int | None = None) -> bool:
        """Wait for room, and until `turn` items have been put. False if nobody will read it."""
        with self._lock:
            while self._open:
                if len(self._items) < self._capacity and turn in (None, self._written):
                    self._items.append(item)
                    self._written += 1
                    self._filled.notify()
                    if turn is not None:
                        self._room.notify_all()
                    break
                self._room.wait()
            return self._open

    def get(self) -> Any:
        with self._lock:
            while not self._items and self._open and self._writers:
                self._filled.wait()
            if self._items:
                # Waking a writer for each small item would take longer than making it.
                if len(self._items) <= self._capacity - self._capacity // 4:
                    self._room.notify_all()
                return self._items.popleft()
            try:
                raise self._error or StopIteration
            finally:
                self._error = None

    def leave(self, error: BaseException | None = None) -> None:
        with self._lock:
            self._writers -= 1
            if error is not None and self._open:
                self._error, self._open = error, False
            self._wake_all()

    def close(self) -> None:
        with self._lock:
            self._open = False
            self._items.clear()
            self._wake_all()


def _pump(source: Reader, channel: _Channel, numbered: bool, modes: dict[str, Any]) -> None:
    try:
        with switched(**modes):
            items = source()
            for item in items:
                if not (channel.put(item[1], item[0]) if numbered else channel.put(item)):
                    break
            if isinstance(items, Generator):
                items.close()
    except BaseException as error:
        channel.leave(error)
    else:
        channel.leave()


def _stop(
    owner: int, channel: _Channel, threads: list[threading.Thread], release: Callable[[], Any]
) -> None:
    if os.getpid() != owner:  # a forked process has the objects, but not the threads
        return
    channel.close()
    release()
    deadline = time.monotonic() + _PATIENCE
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


class Prefetcher:
    """An iterator over what `sources` yield, each in a thread that has the caller's place.

    With `numbered` they yield (position, item). `release` frees whatever they may be waiting for.
    An error, the end, `close` and dropping the iterator all stop the threads.
    """

    def __init__(
        self,
        sources: Sequence[Reader],
        capacity: int,
        numbered: bool = False,
        release: Callable[[], Any] = lambda: None,
    ) -> None:
        self._owner, self._channel = os.getpid(), _Channel(capacity, len(sources))
        shared = self._channel, numbered, {"place": state.place, "recording": state.recording}
        self._threads = [
            threading.Thread(None, _pump, "gpugraph reader", (source, *shared), daemon=True)
            for source in sources
        ]
        self.close = weakref.finalize(
            self, _stop, self._owner, self._channel, self._threads, release
        )
        for thread in self._threads:
            thread.start()

    def __iter__(self) -> Prefetcher:
        return self

    def __next__(self) -> Any:
        if os.getpid() != self._owner:
            raise WorkerError(
                "this loop began before the process was forked, and the threads that read for it "
                "stayed in the parent; start the loop in the child"
            )
        try:
            return self._channel.get()
        except BaseException:
            self.close()
            raise

    def waiting(self) -> int:
        """How many items are ready."""
        return len(self._channel._items)

    def join(self) -> None:
        """Stop, and wait for as long as the sources take to notice."""
        self.close()
        for thread in self._threads:
            thread.join()
