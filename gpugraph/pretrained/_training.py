"""Small aids for a training loop: when to stop, how long it took, and what it runs on."""

from __future__ import annotations

import logging
import math
import os
from typing import Any

from gpugraph.core.places import gpu_count
from gpugraph.errors import ArgumentError

_log = logging.getLogger("gpugraph.pretrained")


def seconds_to_hms(seconds: float) -> str:
    """Whole hours, minutes and seconds, without padding: 3725.5 gives "1:2:5"."""
    if not math.isfinite(seconds):
        raise ArgumentError(f"seconds must be finite, got {seconds}")
    minutes, rest = divmod(math.floor(seconds), 60)
    return f"{minutes // 60}:{minutes % 60}:{rest}"


def setting_environ_flags() -> None:
    """Give Paddle's memory flags their defaults, and spell "no GPU" as an empty device list."""
    os.environ.setdefault("FLAGS_eager_delete_tensor_gb", "0.0")
    os.environ.setdefault("FLAGS_allocator_strategy", "auto_growth")
    # By whole entries, since the UUID of a GPU may contain "-1".
    if "-1" in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def get_environ_info() -> dict[str, Any]:
    """`place`, "cuda" or "cpu", and `num`, the number of GPUs or else `CPU_NUM`."""
    setting_environ_flags()
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and (count := gpu_count()):
        return {"place": "cuda", "num": count}
    text = os.environ.get("CPU_NUM", "1")
    try:
        return {"place": "cpu", "num": int(text)}
    except ValueError:
        raise ArgumentError(f"CPU_NUM must be a whole number, got {text!r}") from None


class EarlyStop:
    """Called with each score, higher being better, it returns whether to stop training.

    It says so after `patience` scores in a row that are no new best and that gain less than
    `thresh` on the score before. The first score is only a baseline, and the best starts at 0.
    """

    def __init__(self, patience: int, thresh: float) -> None:
        if patience < 1:
            raise ArgumentError(f"patience must be a positive integer, got {patience}")
        self.patience, self.thresh = patience, thresh
        self.counter = 0
        self.score: float | None = None
        self.max: float = 0

    def __call__(self, current_score: float) -> bool:
        previous, self.score = self.score, current_score
        if previous is None:
            return False
        if current_score > self.max:
            self.max, self.counter = current_score, 0
        elif current_score < previous or current_score - previous < self.thresh:
            self.counter += 1
            _log.debug("no progress for %d of %d scores", self.counter, self.patience)
        else:
            self.counter = 0
        return self.counter >= self.patience
