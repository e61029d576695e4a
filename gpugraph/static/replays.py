"""Decides which runs of a program are worth a plan, and keeps the plans."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping

from gpugraph.backends.locks import fork_safe_lock
from gpugraph.core.collector import collector_paused
from gpugraph.core.lod import lod_of
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
from gpugraph.errors import Error
from gpugraph.graph.plan_cache import Shelf, Thrift
from gpugraph.static.frame import Store
from gpugraph.static.recording import Replay
from gpugraph.static.schedule import Schedule

#: How many plans may be made in a row. Those of training steps take long.
_BURST = 3
#: With so few operators, a plan has next to nothing to fuse.
_FEW = 2
#: A plan copies its feeds in and its fetches out. So many bytes take as long as an operator's call.
_BYTES_PER_OPERATOR = 256 << 10


class Replays:
    """The plans of one schedule, by scope and place, and by the signature of the feeds."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._thrift = schedule, Thrift(_BURST)
        self._shelves: weakref.WeakKeyDictionary[Store, dict[Place, Shelf[Replay]]]
        self._shelves = weakref.WeakKeyDictionary()
        self._changing: set[str] = set()
        self._lock = fork_safe_lock()

    def run(
        self, signature: Hashable, place: Place, scope: Store, feeds: Mapping[str, Tensor]
    ) -> list[Tensor] | None:
        """The fetches, or None if this run is not for a plan."""
        if listeners:
            return None
        with self._lock:
            if (shelf := self._shelves.get(scope, {}).get(place)) is None:
                shelf = self._shelves.setdefault(scope, {})[place] = Shelf()
            if (replay := shelf.get(signature)) is not None and replay.takes(scope):
                self._thrift.note_replay()
            elif (replay := self._planned(signature, shelf, place, scope, feeds)) is None:
                return None
            try:
                return replay(scope, feeds)
            except Error as error:
                if hasattr(error, "operator"):
                    raise
                return None  # it has changed nothing, and the operators can say where it failed

    def _planned(
        self,
        signature: Hashable,
        shelf: Shelf[Replay],
        place: Place,
        scope: Store,
        feeds: Mapping[str, Tensor],
    ) -> Replay | None:
        shelf.plans.pop(signature, None)
        ops, fed = self._schedule.ops, sum(x._data.nbytes for x in feeds.values())
        is_short = len(ops) <= _FEW and not any(op.sub_blocks for op in ops)
        if is_short and fed > _BYTES_PER_OPERATOR * len(ops):
            return None
        if not self._thrift.allows(signature, any(map(lod_of, feeds.values()))):
            return None
        try:
            with collector_paused():
                replay = Replay(
                    self._schedule, place, scope, feeds, self._changing, shelf.workspace
                )
        except Error:
            self._thrift.give_up(signature)
            return None
        return shelf.put(signature, replay) if replay.takes(scope) else None
