"""Sums a model's gradients on GPUs while an eager `backward` is still finding the others.

It is a guess, made from the step before, at what `apply_collective_grads` will be asked for. Sums
are started only if a poll shows that every rank is in such a `backward`. They are kept aside, and
one is used only if each rank's gradient is still the very array that was sent.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gpugraph.backends.base import Array
from gpugraph.core import tape
from gpugraph.core.interrupts import uninterrupted
from gpugraph.core.modes import state
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.core.row_gradient import has_rows
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.distributed import buckets
from gpugraph.distributed.job import Job
from gpugraph.ops import autograd
from gpugraph.primitives.declare import Spec

#: After guesses that were wrong, at most this many steps pass before the next.
_LONGEST_PAUSE = 1000


class _Bucket(NamedTuple):
    parameters: list[Parameter]
    place: Place
    specs: list[Spec]


class Early(NamedTuple):
    #: None stands for zeros.
    sent: Array | None
    total: Array


class Overlap:
    """What one model's last sums say about its next."""

    def __init__(self, job: Job, new_gradient: Callable[[Parameter], Array | None]) -> None:
        self.job, self._new_gradient = job, new_gradient
        self.buckets: list[_Bucket] = []
        #: The exchange at which the buckets were made, which names them to the other ranks.
        self.round = 0
        #: By the id of a parameter.
        self.early: dict[int, Early] = {}
        self.has_tried = False
        # Calls of `backward` that reached the model: since the last sums, and before those.
        self._passes = self._expected = 0
        self._pause = self._paused = 0

    def learn(self, dense: Sequence[Parameter], was_wrong: bool | None) -> None:
        """After the sums of these parameters. `was_wrong` is None if no rank made a guess. All
        ranks say the same here, so they pause together."""
        found = [*buckets.in_buckets([p for p in dense if isinstance(p._place, CUDAPlace)])]
        # A lone bucket is complete only when nothing is left to overlap.
        self.buckets = [_Bucket(b, b[0]._place, buckets.specs_of(b)) for b in found if found[1:]]
        self.round, self._expected = self.job.round, self._passes
        if was_wrong is None:
            self._paused = max(self._paused - 1, 0)
        else:
            self._paused = self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE) * was_wrong
        self.reset()
        if self.buckets:
            autograd.Hooks.overlapped = _overlapped

    def reset(self) -> None:
        self.early, self.has_tried, self._passes = {}, False, 0

    def is_due(self, leaves: Collection[tape.Node]) -> bool:
        """Count a `backward` that reaches these. Is it likely to be the last before the sums?"""
        if not any(p._any_node() in leaves for b in self.buckets for p in b.parameters):
            return False
        self._passes, self.early = self._passes + 1, {}
        return self._passes == self._expected and not self._paused

    def _sendable(self, parameter: Parameter, place: Place, spec: Spec) -> Array | None:
        """Zeros go in place of any other gradient, whose sum is then not used."""
        grad = getattr(parameter._any_node(), "grad", None)
        if not isinstance(grad, Tensor) or has_rows(grad) or grad._shared:
            return None
        fits = grad._place is place and (grad._shape, grad._dtype) == spec
        return self._new_gradient(parameter) if fits else None

    def send(self, bucket: _Bucket) -> None:
        parameters, place, specs = bucket
        arrays = [self._sendable(p, place, x) for p, x in zip(parameters, specs, strict=True)]
        step = partial(buckets.start_sums, self.job, specs)
        totals = place._backend.collective(arrays, specs, step)
        self.early.update(zip(map(id, parameters), map(Early, arrays, totals), strict=True))


#: By the wrapper of each model.
overlaps: WeakKeyDictionary[Any, Overlap] = WeakKeyDictionary()


class _Sending:
    """The buckets that one `backward` owes the other ranks, in order."""

    def __init__(self, due: Sequence[Overlap], leaves: Collection[tape.Node]) -> None:
        self._due, self._job, self._leaves = due, due[0].job, leaves
        #: Each with the leaves that it still waits for.
        self._owed: deque[tuple[Overlap, _Bucket, set[Any]]] = deque()
        self.awaited: dict[tape.Node, list[set[Any]]] = {}
        self._is_agreed = self._has_failed = False

    def begin(self) -> None:
        for overlap in self._due:
            overlap.has_tried = True
        self._is_agreed = self._job.begin_if_all([overlap.round for overlap in self._due])
        for overlap in self._due if self._is_agreed else ():
            for bucket in overlap.buckets:
                nodes: set[Any] = {p._any_node() for p in bucket.parameters}
                self._owed.append((overlap, bucket, missing := nodes.intersection(self._leaves)))
                for node in missing:
                    self.awaited.setdefault(node, []).append(missing)

    def _send_next(self) -> None:
        overlap, bucket, _ = self._owed.popleft()
        self._has_failed = True
        overlap.send(bucket)
        self._has_failed = False

    def arrived(self, leaf: tape.Node) -> None:
        for missing in self.awaited[leaf]:
            missing.discard(leaf)
        while self._owed and not self._owed[0][2]:
            uninterrupted(self._send_next)

    def end(self) -> None:
        """Even a `backward` that raises sends all, since the others' GPUs wait for it. If sending
        itself has failed, the exchange stays unfinished, and so ends the job."""
        if self._is_agreed and not self._has_failed:
            while self._owed:
                self._send_next()
            for place in {bucket.place for overlap in self._due for bucket in overlap.buckets}:
                place._backend.collective([], [], partial(buckets.await_sums, self._job))
            self._job.end_agreed()


def _overlapped(root: tape.Node, walk: Callable[..., autograd.Walk]) -> autograd.Walk:
    due: list[Overlap] = []
    if state.capture is None and threading.current_thread() is threading.main_thread():
        leaves = tape.leaves(root)
        due = sorted((x for x in overlaps.values() if x.is_due(leaves)), key=lambda x: x.round)
    return _sending_walk(_Sending(due, leaves), walk) if due else walk()


def _sending_walk(
    sending: _Sending, walk: Callable[..., autograd.Walk]
) -> Generator[tuple[tape.Node, Any], None, None]:
    try:
        uninterrupted(sending.begin)
        for node, g in walk(early=sending.awaited):
            yield node, g
            if node in sending.awaited:  # which now has its gradient
                sending.arrived(node)
    finally:
        uninterrupted(sending.end)
