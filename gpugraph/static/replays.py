"""Decides which runs of a program are worth a plan, and keeps the plans."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping

from gpugraph.backends.locks import fork_safe_lock
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
from gpugraph.errors import Error
from gpugraph.graph.passes.memory import Workspace
from gpugraph.static.frame import Store
from gpugraph.static.recording import Replay
from gpugraph.static.schedule import Schedule

#: A plan takes about as long to make as it saves in this many runs, so each run earns one credit.
_COST, _FIRST_CREDIT = 20, 60
_PLANS_KEPT, _SIGNATURES_KEPT = 16, 256


class Replays:
    """The plans of one schedule, by scope and by the signature of the feeds."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._credit = schedule, _FIRST_CREDIT
        self._plans: weakref.WeakKeyDictionary[Store, dict[Hashable, Replay]]
        self._plans = weakref.WeakKeyDictionary()
        #: The signatures that have been run, and whether each may be planned.
        self._seen: dict[Hashable, bool] = {}
        self._changing: set[str] = set()
        self._workspaces: dict[Place, Workspace] = {}
        self._lock = fork_safe_lock()

    def run(
        self, signature: Hashable, place: Place, scope: Store, feeds: Mapping[str, Tensor]
    ) -> list[Tensor] | None:
        """The fetches, or None if this run is not for a plan."""
        if listeners:
            return None
        with self._lock:
            self._credit = min(self._credit + 1, _FIRST_CREDIT)
            plans = self._plans.setdefault(scope, {})
            replay = plans.pop(signature, None)
            if replay is None or not replay.takes(scope):
                replay = self._planned(signature, place, scope, feeds)
                if replay is None or not replay.takes(scope):
                    return None
                if len(plans) >= _PLANS_KEPT:
                    del plans[next(iter(plans))]
            plans[signature] = replay
            try:
                return replay(scope, feeds)
            except Error as error:
                if hasattr(error, "operator"):
                    raise
                return None  # it has changed nothing, and the operators can say where it failed

    def _planned(
        self, signature: Hashable, place: Place, scope: Store, feeds: Mapping[str, Tensor]
    ) -> Replay | None:
        if signature not in self._seen:
            if len(self._seen) >= _SIGNATURES_KEPT:
                del self._seen[next(iter(self._seen))]
            self._seen[signature] = True
            return None
        if not self._seen[signature] or self._credit < _COST:
            return None
        self._credit -= _COST
        workspace = self._workspaces.setdefault(place, Workspace())
        try:
            return Replay(self._schedule, place, scope, feeds, self._changing, workspace)
        except Error:
            self._seen[signature] = False
            return None
