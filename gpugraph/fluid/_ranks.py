"""Keeps a process that is one of several from training as if it were alone."""

from __future__ import annotations

import os

from gpugraph.errors import UnsupportedError


def rank_count() -> int:
    return int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))


def require_one_rank(what: str, nranks: int) -> None:
    if nranks > 1:
        raise UnsupportedError(
            f"{what} was asked to work with {nranks} ranks, but gpugraph trains in one process: "
            "start the script once, without a launcher and without PADDLE_TRAINERS_NUM"
        )
