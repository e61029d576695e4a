"""Adam and its relatives, which follow a moving average of the gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.row_gradient import has_rows, rows_of
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid.optimizer._base import (
    Clip,
    Decay,
    HostStep,
    Numbers,
    Optimizer,
    Pairs,
    Parameters,
)
from gpugraph.fluid.optimizer._rate import Rate
from gpugraph.fluid.optimizer._resuming import SavedState, unknown_release
from gpugraph.formats.weights.provenance import SOME_LATER, Version
from gpugraph.primitives import multi_tensor, table_rows, update_rules
from gpugraph.primitives.multi_tensor import Rule

_USUAL_BETAS = {"beta1_pow_acc": 0.9, "beta2_pow_acc": 0.999}


@lru_cache(64)
def _rounded(beta: float) -> float:
    """As Paddle rounds it, which shows in `1 - beta`."""
    return float(np.float32(beta))


class _Averaging(Optimizer):
    """Holds the betas. One may be a tensor, which is read only when it has changed."""

    def _set_betas(self, beta1: float | Tensor, beta2: float | Tensor, epsilon: float) -> None:
        self._beta1, self._beta2 = self._single("beta1", beta1), self._single("beta2", beta2)
        self._epsilon = self._number("epsilon", epsilon)
        if not any(isinstance(beta, Tensor) and beta._is_symbolic for beta in (beta1, beta2)):
            self._checked_betas()

    def _beta_value(self, name: str, beta: float | Tensor) -> float:
        return self._on_host(name, beta) if isinstance(beta, Tensor) else _rounded(beta)

    def _checked_betas(self) -> tuple[float, float]:
        beta1 = self._beta_value("beta1", self._beta1)
        beta2 = self._beta_value("beta2", self._beta2)
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            kind = self._class_name.removesuffix("Optimizer")
            raise ArgumentError(f"{kind}: the betas are {beta1:g} and {beta2:g}, expected [0, 1)")
        return beta1, beta2

    def _first_value(self, slot: str) -> float:
        if slot not in _USUAL_BETAS:
            return 0.0
        beta = self._beta1 if slot == "beta1_pow_acc" else self._beta2
        # As in Paddle, the powers of a tensor start from the default.
        return _USUAL_BETAS[slot] if isinstance(beta, Tensor) else _rounded(beta)

    # Only the device knows whether a step with a scaled loss is taken. So at the first of those
    # the powers move there, where they have no axes, and stay until a state is loaded.

    def _counts_on_device(self, parameters: Sequence[Parameter]) -> bool:
        if self._verdict is None and not self._has_device_powers:
            return False
        self._has_device_powers, moved = True, dict[Any, Tensor]()
        columns = self._columns(self._power_slots, parameters)
        for slot, column in zip(self._power_slots, columns, strict=True):
            for p, power in zip(parameters, column, strict=True):
                if power._shape:
                    if (key := (power._data.item(), power._dtype)) not in moved:
                        moved[key] = P.full(p._place, (), *key)
                    self._keep_accumulator(slot, p, P.detach(moved[key]))
        return True

    def _settings(self, parameters: Sequence[Parameter]) -> Numbers:
        return [[*self._checked_betas(), self._epsilon]] * len(parameters)

    def _device_corrections(
        self, rule: Rule, parameters: Sequence[Parameter], ahead: Sequence[bool]
    ) -> list[Sequence[Tensor]]:
        """The columns of `rule`'s results, less the last, which are the next powers."""
        columns = self._columns(self._power_slots, parameters)
        numbers = self._host_numbers(self._settings, parameters, 3)
        keys, rows = [], {}
        for *powers, settings, early in zip(*columns, numbers, ahead, strict=True):
            # Equal powers share their arrays, and so the work. Any power is a verdict to go on.
            keys.append((*[id(power._data) for power in powers], early))
            verdict = powers[0] if self._verdict is None else self._verdict
            rows[keys[-1]] = [*powers, verdict, *settings, float(early)]
        found = dict(zip(rows, multi_tensor.apply_to_tensors(rule, [*rows.values()]), strict=True))
        results: list[Sequence[Tensor]] = list(zip(*map(found.__getitem__, keys), strict=True))
        for column, following in zip(columns, results[-len(columns) :], strict=True):
            for power, new in zip(column, following, strict=True):
                power._assign(new._data)
        return results[: -len(columns)]

    def _steps_taken(self, saved: SavedState) -> float | None:
        slot = self._power_slots[-1]
        beta = self._beta1 if slot == "beta1_pow_acc" else self._beta2
        power = min(saved.numbers(slot), default=0)
        if isinstance(beta, Tensor) or beta == 0 or power < 1e-30:  # it is about to underflow
            return None
        return math.log(power, _rounded(beta)) - 1


class AdamOptimizer(_Averaging):
    """Adam as in Paddle 1.8, where `epsilon` is added before the bias correction.

    Once a state of Paddle 2 or 3 is resumed, it is added after, as they do.
    With `lazy_mode`, only the rows of a sparse embedding that were looked up take a step.
    """

    type = "adam"
    _slots = ("moment1", "moment2")
    _power_slots = ("beta1_pow_acc", "beta2_pow_acc")
    _moment1_acc_str, _moment2_acc_str = _slots
    _beta1_pow_acc_str, _beta2_pow_acc_str = _power_slots

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._set_betas(beta1, beta2, epsilon)
        self._lazy_mode = lazy_mode

    def _has_later_rule(self, version: Version, problems: list[str]) -> bool:
        return version >= SOME_LATER

    def _corrections(self, by_rows: Sequence[bool], parameters: Sequence[Parameter]) -> Numbers:
        beta1, beta2 = self._checked_betas()
        firsts, seconds = self._columns(self._power_slots, parameters)
        powers1, powers2 = self._advanced(firsts, beta1), self._advanced(seconds, beta2)
        rows, last, row = [], None, list[float]()
        for powers in zip(powers1, powers2, by_rows, strict=True):
            if powers != last:
                power1, power2, sparse = last = powers
                if sparse:
                    # Paddle's sparse kernel advances the powers before it reads them.
                    power1, power2 = power1 * beta1, power2 * beta2
                root = math.sqrt(1 - power2)
                epsilon = self._epsilon * root if self._later_rule else self._epsilon
                row = [root / (1 - power1), beta1, 1 - beta1, beta2, 1 - beta2, epsilon]
            rows.append(row)
        return rows

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        dense, lazy, by_rows = [], [], []
        for pair in pairs:
            p, g = pair
            # A clip of the user's own may have made a dense gradient of the table's rows.
            sparse = (has_rows(g) or rows_of(p) is not None) and not self._is_decayed(p)
            if sparse and has_rows(g) and not g.count:  # as in Paddle, not even the powers move
                self._columns(self._slots + self._power_slots, [p])
            elif sparse and self._lazy_mode:
                lazy.append(pair if has_rows(g) else (p, table_rows.nonzero_rows(g)))
            else:
                dense.append(pair)
                by_rows.append(sparse)
        if lazy:
            self._descend_corrected(lazy, False, [True] * len(lazy), True)
        self._descend_corrected(dense, decay, by_rows, False)

    def _uncorrected(self, parameters: Sequence[Parameter]) -> Numbers:
        beta1, beta2 = self._checked_betas()
        return [[1.0, beta1, 1 - beta1, beta2, 1 - beta2, self._epsilon]] * len(parameters)

    def _descend_corrected(
        self, pairs: Pairs, decay: bool, by_rows: list[bool], lazy: bool
    ) -> None:
        rule: Rule = update_rules.adam
        tensors: Sequence[Sequence[Tensor]] = ()
        own: HostStep = partial(self._corrections, by_rows)
        if pairs and self._counts_on_device(parameters := [p for p, _ in pairs]):
            found = self._device_corrections(update_rules.adam_corrections, parameters, by_rows)
            count = 2 if self._later_rule else 1
            rule = update_rules.corrected(rule, len(self._slots), count)
            own, tensors = self._uncorrected, found[:count]
        self._descend(rule, pairs, decay, tensors=tensors, own=own, width=6, lazy=lazy)


class AdamaxOptimizer(_Averaging):
    """Adam with a decaying maximum of the gradient's size in place of the second moment."""

    type = "adamax"
    _slots = ("moment", "inf_norm")
    _power_slots = ("beta1_pow_acc",)

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._set_betas(beta1, beta2, epsilon)

    def _corrections(self, parameters: Sequence[Parameter]) -> Numbers:
        beta1, beta2 = self._checked_betas()
        (powers,) = self._columns(self._power_slots, parameters)
        settings = beta1, 1 - beta1, beta2, self._epsilon
        return [[1 / (1 - power), *settings] for power in self._advanced(powers, beta1)]

    def _uncorrected(self, parameters: Sequence[Parameter]) -> Numbers:
        beta1, beta2 = self._checked_betas()
        return [[1.0, beta1, 1 - beta1, beta2, self._epsilon]] * len(parameters)

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        rule: Rule = update_rules.adamax
        own, factors = self._corrections, list[Sequence[Tensor]]()
        if pairs and self._counts_on_device(parameters := [p for p, _ in pairs]):
            ahead = [False] * len(pairs)
            factors = self._device_corrections(update_rules.adamax_corrections, parameters, ahead)
            rule, own = update_rules.corrected(rule, len(self._slots), 1), self._uncorrected
        self._descend(rule, pairs, decay, tensors=factors, own=own, width=5)


class LambOptimizer(AdamOptimizer):
    """Adam's direction plus weight decay, scaled to each parameter's norm.

    As in Paddle 1.8, there is no bias correction, unless a state of Paddle 2 or 3 is resumed.
    After one of 2.6 or later, the step of a parameter without weight decay is not scaled.
    """

    type = "lamb"
    _steps_powers = False
    _decays_late = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        exclude_from_weight_decay_fn: Callable[[Parameter], bool] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            learning_rate, beta1, beta2, epsilon, parameter_list, regularization, grad_clip, name
        )
        self._weight_decay = self._number("lamb_weight_decay", lamb_weight_decay)
        self._exclude_from_weight_decay_fn = exclude_from_weight_decay_fn

    def _has_later_rule(self, version: Version, problems: list[str]) -> bool:
        if version == SOME_LATER and (self._exclude_from_weight_decay_fn or not self._weight_decay):
            problems.append(unknown_release("from 2.6 on, a step without decay is not scaled"))
        return version >= (2, 6)

    def _corrects(self, first: Tensor) -> bool:
        # Paddle 1.8 saves the powers but never advances them, so others are from a later release.
        start = self._first_value("beta1_pow_acc")
        return not first._shape or not math.isclose(float(first), start, rel_tol=1e-6)

    def _correction(self, first: Tensor, second: Tensor) -> tuple[float, float]:
        """The epsilon, and the factor on Adam's direction."""
        if not self._corrects(first):
            return self._epsilon, 1.0
        beta1, beta2 = self._checked_betas()
        (power1,), (power2,) = self._advanced([first], beta1), self._advanced([second], beta2)
        root = math.sqrt(1 - power2)
        return self._epsilon * root, root / (1 - power1)

    def _direction_numbers(self, parameters: Sequence[Parameter]) -> Numbers:
        beta1, beta2 = self._checked_betas()
        powers = zip(*self._columns(self._power_slots, parameters), strict=True)
        return [[beta1, 1 - beta1, beta2, 1 - beta2, *self._correction(*pair)] for pair in powers]

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        if self._verdict is None and not self._has_device_powers:
            return self._descend_by_layers(pairs, decay, False)
        firsts, _ = self._columns(self._power_slots, [p for p, _ in pairs])
        for corrects, members in multi_tensor.group_positions(
            [*map(self._corrects, firsts)]
        ).items():
            self._descend_by_layers([pairs[i] for i in members], decay, corrects)
        return None

    def _descend_by_layers(self, pairs: Pairs, decay: bool, on_device: bool) -> None:
        excluded, parameters = self._exclude_from_weight_decay_fn, [p for p, _ in pairs]
        columns = self._columns(self._slots, parameters)
        if on_device and self._counts_on_device(parameters):
            plain_rows, ahead = (
                self._host_numbers(self._uncorrected, parameters, 6),
                [False] * len(pairs),
            )
            found = self._device_corrections(update_rules.adam_corrections, parameters, ahead)
            numbers = [
                [*row[1:5], epsilon, factor]
                for row, factor, epsilon in zip(plain_rows, *found, strict=True)
            ]
        else:
            numbers = self._host_numbers(self._direction_numbers, parameters, 6)
        rows: list[list[Any]] = []
        for (p, g), first, second, own in zip(pairs, *columns, numbers, strict=True):
            shrink = 0.0 if excluded and excluded(p) else self._weight_decay
            rows.append([p, g, first, second, *own, shrink])
        verdict = [] if self._verdict is None else [self._verdict]
        rule = update_rules.skipping_lamb_direction if verdict else update_rules.lamb_direction
        results = multi_tensor.apply_to_tensors(rule, [row + verdict for row in rows], narrow=0)
        directions = [direction for direction, _, _ in results]
        for row, (_, first, second) in zip(rows, results, strict=True):
            row[2]._assign(first._data)
            row[3]._assign(second._data)
        sums, count = multi_tensor.sums_of_squares([*parameters, *directions]), len(pairs)
        # Equal norms make a factor of 1.
        plain = [self._later_rule and row[-1] <= 0 for row in rows]
        norms = [(sums[i], sums[i if plain[i] else count + i], 1.0, 0.0) for i in range(count)]
        trusts = [trust for (trust,) in multi_tensor.apply_to_tensors(update_rules.trust, norms)]
        self._descend(update_rules.lamb, pairs, decay, tensors=[directions, trusts], slots=())
