"""Learning rates that the user advances, usually once in an epoch."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import whole_or_none
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.dygraph._schedule import LearningRateDecay, Rate
from gpugraph.ops import checks


class _Held(LearningRateDecay):
    """A rate that stays in `learning_rate` until the user moves it."""

    learning_rate: Rate

    def __call__(self) -> Tensor:
        self.learning_rate = rate = self._as_tensor(self.learning_rate)
        return rate

    def _coming_rate(self) -> Rate:
        return self.learning_rate


class ReduceLROnPlateau(_Held):
    """Multiplies the rate by `decay_rate` once more than `patience` losses bring no new best."""

    def __init__(
        self,
        learning_rate: Rate,
        mode: str = "min",
        decay_rate: float = 0.1,
        patience: int = 10,
        verbose: bool = False,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        eps: float = 1e-8,
        dtype: str = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        self.mode, self.threshold_mode = mode.lower(), threshold_mode.lower()
        checks.one_of("ReduceLROnPlateau: mode", self.mode, "min", "max")
        checks.one_of("ReduceLROnPlateau: threshold_mode", self.threshold_mode, "rel", "abs")
        if not isinstance(learning_rate, numbers.Real | Tensor):
            raise ArgumentTypeError(
                f"ReduceLROnPlateau: learning_rate must be a number, got {learning_rate!r}"
            )
        self.learning_rate, self.decay_rate = learning_rate, self._below_one(decay_rate)
        self.patience, self.cooldown, self.verbose = patience, cooldown, verbose
        self.threshold, self.min_lr, self.eps = threshold, min_lr, eps
        self.best_loss: float | None = None
        self.cooldown_counter = self.num_bad_epochs = self.epoch_num = 0

    def _state_keys(self) -> None:
        counts = ["cooldown_counter", "num_bad_epochs", "epoch_num"]
        self.keys = [*counts, "best_loss", "learning_rate"]

    def _is_better(self, current: float, best: float) -> bool:
        margin = self.threshold * (best if self.threshold_mode == "rel" else 1)
        return current < best - margin if self.mode == "min" else current > best + margin

    @whole_or_none
    def step(self, loss: Tensor | float) -> None:  # type: ignore[override]
        """Take note of an epoch's loss."""
        current = float(loss)
        self.epoch_num += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
        elif self.best_loss is None or self._is_better(current, float(self.best_loss)):
            self.best_loss, self.num_bad_epochs = current, 0
        elif self.num_bad_epochs < self.patience:
            self.num_bad_epochs += 1
        else:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            old = float(self.learning_rate)
            new = max(old * self.decay_rate, self.min_lr)
            if old - new > self.eps:
                self.learning_rate = self.create_lr_var(new)
                if self.verbose:
                    print(f"Epoch {self.epoch_num}: the learning rate falls to {new:g}.")


class _LearningRateEpochDecay(_Held):
    """A subclass gives `get_lr`, the rate at `epoch_num`. There is no count of steps."""

    base_lr: float
    epoch_num: int

    def __init__(self, learning_rate: float, dtype: str | None = None) -> None:
        kind = type(self).__name__
        if not isinstance(learning_rate, numbers.Real):
            raise ArgumentTypeError(f"{kind}: learning_rate must be a number: {learning_rate!r}")
        if learning_rate < 0:
            raise ArgumentError(f"{kind}: learning_rate is {learning_rate}, expected at least 0")
        self.base_lr, self.dtype, self.epoch_num = float(learning_rate), dtype or "float32", -1
        self.epoch()

    def _state_keys(self) -> None:
        self.keys = ["epoch_num", "learning_rate"]

    @whole_or_none
    def epoch(self, epoch: int | None = None) -> None:
        """Move to the given epoch, or else to the next."""
        self.epoch_num = self.epoch_num + 1 if epoch is None else epoch
        self.learning_rate = self.get_lr()

    def get_lr(self) -> Rate:
        """The rate at `epoch_num`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def _rate_here(self) -> Rate:
        return self.get_lr()


class StepDecay(_LearningRateEpochDecay):
    """Multiplies the rate by `decay_rate` every `step_size` epochs."""

    def __init__(self, learning_rate: float, step_size: int, decay_rate: float = 0.1) -> None:
        self._positive("step_size", step_size)
        self.step_size, self.decay_rate = step_size, self._below_one(decay_rate)
        super().__init__(learning_rate)

    def get_lr(self) -> Rate:
        return self._as_tensor(self.base_lr * self.decay_rate ** (self.epoch_num // self.step_size))


class MultiStepDecay(_LearningRateEpochDecay):
    """Multiplies the rate by `decay_rate` at each of the epochs in `milestones`."""

    def __init__(
        self, learning_rate: float, milestones: Sequence[int], decay_rate: float = 0.1
    ) -> None:
        if any(a >= b for a, b in itertools.pairwise(milestones)):
            raise ArgumentError(f"MultiStepDecay: milestones must increase, got {milestones}")
        self.milestones, self.decay_rate = milestones, self._below_one(decay_rate)
        super().__init__(learning_rate)

    def get_lr(self) -> Rate:
        passed = sum(self.epoch_num >= milestone for milestone in self.milestones)
        return self._as_tensor(self.base_lr * self.decay_rate**passed)


class LambdaDecay(_LearningRateEpochDecay):
    """`learning_rate * lr_lambda(epoch)`."""

    def __init__(self, learning_rate: float, lr_lambda: Callable[[int], float]) -> None:
        if not callable(lr_lambda):
            raise ArgumentTypeError(f"LambdaDecay: lr_lambda must be a function: {lr_lambda!r}")
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate)

    def get_lr(self) -> Rate:
        return self.base_lr * self.lr_lambda(self.epoch_num)
