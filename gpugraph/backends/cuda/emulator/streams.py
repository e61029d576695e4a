"""Streams that run late, as a GPU's do, so that a missing wait shows in the results.

Queued work runs only when the host waits for it, or when its queue is full. Meanwhile the other
streams either stand still or run as far ahead as their events allow, by a seeded choice.
"""

from __future__ import annotations

import random
import threading
from collections import deque
from collections.abc import Callable

from gpugraph.errors import DeviceError

_QUEUE_LENGTH = 64

#: The scheduler's fibers and each kernel's shared memory exist once per process.
running = threading.RLock()


class Event:
    def __init__(self, stream: Stream) -> None:
        self.stream, self.done = stream, False

    def __call__(self) -> None:
        self.done = True

    def synchronize(self) -> None:
        self.stream.timeline.wait(self)


class Wait:
    """Holds up its stream until an event of another."""

    def __init__(self, event: Event) -> None:
        self.event = event

    def __call__(self) -> None:
        while not self.event.done:
            self.event.stream.step()


class Stream:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.queue: deque[Callable[[], None]] = deque()
        #: During a capture, launches are collected here instead of being queued.
        self.captured: list[Callable[[], None]] | None = None
        timeline.streams.append(self)

    def __enter__(self) -> Stream:
        self.timeline.entered.streams.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.timeline.entered.streams.pop()

    def forbid_in_capture(self, what: str) -> None:
        if self.captured is not None:
            raise DeviceError(f"{what} is not allowed while a CUDA Graph is being captured.")

    def put(self, work: Callable[[], None]) -> None:
        self.queue.append(work)
        self.make_room()

    def make_room(self) -> None:
        if len(self.queue) > _QUEUE_LENGTH:
            self.timeline.advance(self, lambda: len(self.queue) <= _QUEUE_LENGTH // 2)

    def record(self) -> Event:
        self.forbid_in_capture("Waiting")
        self.put(event := Event(self))
        return event

    def wait_event(self, event: Event) -> None:
        self.forbid_in_capture("Waiting")
        self.put(Wait(event))

    def synchronize(self) -> None:
        self.record().synchronize()

    def step(self) -> None:
        try:
            self.queue.popleft()()
        except DeviceError as fault:
            self.timeline.fault = self.timeline.fault or str(fault)

    def can_step(self) -> bool:
        return bool(self.queue) and (not isinstance(work := self.queue[0], Wait) or work.event.done)


class Entered(threading.local):
    def __init__(self, default: Stream) -> None:
        self.streams = [default]


class Timeline:
    """The streams of one device. `on_wait` is told of each wait of the host."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self.streams: list[Stream] = []
        self.default = Stream(self)
        self.entered = Entered(self.default)
        #: The first failure of a kernel, which the next wait reports.
        self.fault = ""
        self._on_wait = on_wait
        self._random = random.Random(0)

    def current(self) -> Stream:
        return self.entered.streams[-1]

    def advance(self, stream: Stream, until: Callable[[], bool]) -> None:
        with running:
            others = [other for other in self.streams if other is not stream and other.queue]
            if others and self._random.random() < 0.5:
                others = []
            while not until():
                for other in others:
                    while other.can_step():
                        other.step()
                stream.step()

    def wait(self, event: Event) -> None:
        self._on_wait()
        self.advance(event.stream, lambda: event.done)
        self._report()

    def finish(self) -> None:
        """Run all that has been queued."""
        with running:
            for stream in self.streams:
                stream.forbid_in_capture("Waiting for the device")
                if stream.queue:
                    self.advance(stream, lambda queue=stream.queue: not queue)  # type: ignore[misc]
        self._report()

    def _report(self) -> None:
        if fault := self.fault:
            self.fault = ""
            raise DeviceError(fault)
