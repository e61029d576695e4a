"""Which input shapes get a plan, and which plans are kept."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

from gpugraph.backends.locks import fork_safe_lock
from gpugraph.graph.passes.memory import Workspace

#: What the plans of one shelf may hold, besides the arena that they share.
MOST_BYTES = 256 << 20
_SIGNATURES_KEPT = 1024
#: How many shelves are kept once a burst of calls is over.
_MOST_IDLE = max(4, 2 * (os.cpu_count() or 1))
#: How many calls in a row must have the same LoD.
_STEADY_LOD = 4
#: In credits, of which any call earns one.
_PLAN_COST, _REPLAY_EARNS = 32, 16


class Thrift:
    """A plan pays only for a signature that comes back, so one is made at its second call.

    Each costs credit, which replays earn far faster than other calls. So signatures that come just
    twice cannot take much time. It counts calls, and reads no clock, so that a run can be repeated.
    """

    def __init__(self, burst: int, at_once: int = 0) -> None:
        """At most `burst` plans are made in a row. The first `at_once` signatures do not wait."""
        self._credit = self._most = burst * _PLAN_COST
        self._at_once = at_once
        #: The signatures that have come, and whether each can be planned.
        self._seen: dict[Hashable, bool] = {}
        self._last: Hashable = None
        self._in_a_row = 0

    def note_replay(self) -> None:
        self._last = None
        self._credit = min(self._credit + _REPLAY_EARNS, self._most)

    def allows(self, signature: Hashable, has_lod: bool = False) -> bool:
        """For a call that has no plan: whether to make one.

        A plan for a LoD unrolls every step of a recurrence, and fits no other LoD. So it is made
        only if that LoD seems to be the only one.
        """
        self._credit = min(self._credit + 1, self._most)
        self._in_a_row = self._in_a_row + 1 if signature == self._last else 1
        self._last = signature
        if has_lod:
            if self._in_a_row < _STEADY_LOD:
                return False
            self._seen.setdefault(signature, True)
        if signature not in self._seen:
            if len(self._seen) >= _SIGNATURES_KEPT:
                del self._seen[next(iter(self._seen))]
            self._seen[signature] = True
            self._at_once -= 1
            return self._at_once >= 0
        if not self._seen[signature] or self._credit < _PLAN_COST:
            return False
        self._credit -= _PLAN_COST
        return True

    def give_up(self, signature: Hashable) -> None:
        self._seen[signature] = False


class Kept(Protocol):
    #: The bytes that it holds alone, and the memory that its arena lies in, with the size of that.
    own_bytes: int
    memory: tuple[int, int]


T = TypeVar("T", bound=Kept)


class Shelf(Generic[T]):
    """Plans that never run at the same time, and so share an arena. Those used least lately go."""

    def __init__(self) -> None:
        self.workspace = Workspace()
        self.plans: dict[Hashable, T] = {}

    def get(self, signature: Hashable) -> T | None:
        if (plan := self.plans.pop(signature, None)) is not None:
            self.plans[signature] = plan
        return plan

    def _held(self) -> int:
        # A plan keeps the memory that was large enough when it was made.
        sizes = dict(plan.memory for plan in self.plans.values()).values()
        return sum(plan.own_bytes for plan in self.plans.values()) + sum(sizes) - max(sizes)

    def put(self, signature: Hashable, plan: T) -> T:
        self.plans.pop(signature, None)
        self.plans[signature] = plan
        while len(self.plans) > 1 and self._held() > MOST_BYTES:
            del self.plans[next(iter(self.plans))]
        return plan


class Shelves(Generic[T]):
    """A shelf for each call that is under way, so that calls from several threads overlap."""

    def __init__(self, thrift: Thrift) -> None:
        self.every: list[Shelf[T]] = []
        self._idle: list[Shelf[T]] = []
        self._thrift, self._lock = thrift, fork_safe_lock()

    def take(self, signature: Hashable) -> tuple[Shelf[T], T | None]:
        """An idle shelf, which has the signature's plan if any has. `give_back` must follow."""
        with self._lock:
            for shelf in reversed(self._idle):
                if (plan := shelf.get(signature)) is not None:
                    self._idle.remove(shelf)
                    self._thrift.note_replay()
                    return shelf, plan
            if self._idle:
                return self._idle.pop(), None
            self.every.append(Shelf())
            return self.every[-1], None

    def give_back(self, shelf: Shelf[T]) -> None:
        with self._lock:
            self._idle.append(shelf)
            if len(self._idle) > _MOST_IDLE:
                self.every.remove(self._idle.pop(0))

    def allows(self, signature: Hashable, has_lod: bool = False) -> bool:
        with self._lock:
            return self._thrift.allows(signature, has_lod)
