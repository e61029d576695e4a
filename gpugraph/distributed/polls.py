"""Lets ranks find out whether all are about to do the same, where some may never ask.

A rank offers, waits a short while for the others' offers, and votes. Whoever has offered is sure to
vote, so waiting for votes is safe, and all that take part learn the same result.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from typing import Any

#: How long a rank waits for offers. It would have to wait for a slower rank later anyway.
PATIENCE_SECONDS = 0.25


class Polls:
    def __init__(self, ranks: Any) -> None:
        self._ranks, self._sending = ranks, list[Any]()
        #: How many messages each other rank was sent since the last exchange, and what each sent.
        self.sent = 0
        self._heard: dict[int, list[Any]] = {r: [] for r in range(ranks.size) if r != ranks.rank}

    def _tell(self, message: object) -> None:
        self.sent += 1
        self._sending += [self._ranks.isend(message, rank) for rank in self._heard]
        self._sending = [request for request in self._sending if not request.Test()]

    def _all_said(self, message: object, patience: float) -> bool:
        """Whether each answers the last message with this one."""
        deadline = time.monotonic() + patience
        for rank, heard in self._heard.items():
            while len(heard) < self.sent:
                if self._ranks.Iprobe(rank):
                    heard.append(self._ranks.recv(source=rank))
                elif time.monotonic() > deadline:
                    return False
                else:
                    os.sched_yield()
            if heard[self.sent - 1] != message:
                return False
        return True

    def agree(self, offer: object) -> bool:
        """True on every rank or on none. It must not be interrupted."""
        self._tell(offer)
        self._tell(vote := self._all_said(offer, PATIENCE_SECONDS))
        return vote and self._all_said(True, math.inf)

    def next_round(self, sent: Sequence[int]) -> None:
        """At an exchange, where the ranks have learnt how many messages each has `sent`."""
        for rank, heard in self._heard.items():
            for _ in range(sent[rank] - len(heard)):
                self._ranks.recv(source=rank)
            heard.clear()
        while self._sending:
            self._sending.pop().Wait()
        self.sent = 0
