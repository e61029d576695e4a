"""Mixed precision: the guard that puts products in 16 bits, and loss scaling for float16."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.layout import DType
from gpugraph.backends.precision import HALVES
from gpugraph.core.amp import Amp, pays
from gpugraph.core.dtypes import FLOAT16, FLOAT32, array_dtype
from gpugraph.core.modes import current_place, state, switched
from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import Restorable, whole_or_none
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, PlaceError
from gpugraph.ops import checks
from gpugraph.ops.declare import OPERATORS
from gpugraph.primitives import loss_scaling, multi_tensor
from gpugraph.primitives.upcasting import upcast

__all__ = ["AmpScaler", "amp_guard"]

#: By `id`, the gradients that a scaler has divided, and that another optimizer may meet again.
_unscaled: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def _dtype_among(what: str, dtype: Any, *others: DType) -> DType:
    try:
        if (known := array_dtype(dtype)) in (*HALVES, *others):
            return known
    except DTypeError:
        pass
    names = "".join(f"'{other}', " for other in others)
    raise ArgumentError(f"{what}: dtype is {dtype!r}, but must be {names}'float16' or 'bfloat16'")


def _operator_types(argument: str, names: Iterable[str] | None) -> frozenset[str]:
    """Paddle's generations differ by a suffix, as in `matmul_v2` and `reshape2`."""
    if isinstance(names, str):
        raise ArgumentTypeError(f"{argument} is a list of operators, not one string")
    types = set()
    for name in map(str, names or ()):
        spellings = name, name.removesuffix("_v2"), f"{name}2", f"{name}_v2"
        if (known := next((each for each in spellings if each in OPERATORS), None)) is None:
            warnings.warn(f"{argument} has {name!r}, which is no operator", stacklevel=4)
        else:
            types.add(known)
    return frozenset(types)


@contextmanager
def amp_guard(
    enable: bool = True,
    custom_white_list: Iterable[str] | None = None,
    custom_black_list: Iterable[str] | None = None,
    level: str = "O1",
    dtype: Any = "float16",
    use_promote: bool = True,
) -> Iterator[None]:
    """Run this thread's products in `dtype`, from float32 weights, on a place where that pays.

    The two lists name operators to run in 16 bits and in float32. The level "O0" turns the guard
    off. The other levels share one rule, on which `use_promote` has no effect.
    """
    place, outer = current_place("amp_guard"), state.amp
    checks.one_of("amp_guard: level", str(level).upper(), "O0", "OD", "O1", "O2")
    low = _operator_types("amp_guard: custom_white_list", custom_white_list)
    full = _operator_types("amp_guard: custom_black_list", custom_black_list)
    if both := low & full:
        raise ArgumentError(f"amp_guard: both lists have {', '.join(sorted(both))}")
    half = _dtype_among("amp_guard", dtype) if enable else FLOAT32
    if enable and level.upper() != "O0" and state.tracer is None and pays(place, half):
        amp: Amp | None = Amp(half, low, full, outer and outer.scaler)
    else:
        amp = outer and Amp(FLOAT32, scaler=outer.scaler)
    with switched(amp=amp):
        yield


def _within(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if not (isinstance(value, Real) and low < float(value) < high):
        limits = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ArgumentError(f"{name} is {value!r}, expected a number {limits}")
    return float(value)


def _count(name: str, value: Any, least: int = 1) -> int:
    if not (isinstance(value, Integral) and int(value) >= least):
        raise ArgumentError(f"{name} is {value!r}, expected an integer from {least}")
    return int(value)


class LossScale(Restorable):
    """A scale that grows while steps succeed. `backward` and the optimizers find it in `state.amp`.

    It lives on the device, with its counts of good and bad steps in a row, from its first use on.
    """

    _init_loss_scaling = 2.0**15
    _incr_ratio, _decr_ratio = 2.0, 0.5
    _incr_every_n_steps, _decr_every_n_nan_or_inf = 1000, 1
    _use_dynamic_loss_scaling = True
    _scale: Tensor | None = None
    _good: Tensor | None = None
    _bad: Tensor | None = None

    def _first_values(self) -> Sequence[float]:
        return self._init_loss_scaling, 0, 0

    def _on_device(self) -> tuple[Tensor, Tensor, Tensor]:
        place = current_place("loss scaling")
        if self._scale is None or self._good is None or self._bad is None:
            first = (P.full(place, (), value, FLOAT32) for value in self._first_values())
            self._scale, self._good, self._bad = first
        if self._scale._place is not place:
            raise PlaceError(f"the loss scale is on {self._scale._place}, but the guard on {place}")
        return self._scale, self._good, self._bad

    def _seed(self) -> Tensor | None:
        """What `backward` is to multiply the loss by, and to divide the gradients by."""
        return None

    def _unscaled(self, pairs: Sequence[tuple[Any, Tensor]]) -> list[Tensor]:
        """The gradients that an optimizer is to take, as `loss_scaling.unscaled` gives them."""
        return loss_scaling.unscaled([g for _, g in pairs], None)

    def _update(self, verdict: Tensor) -> None:
        if self._use_dynamic_loss_scaling:
            own, ratios = self._on_device(), (self._incr_ratio, self._decr_ratio)
            most = self._incr_every_n_steps - 1, self._decr_every_n_nan_or_inf - 1
            row: list[Any] = [*own, P.cast(verdict, FLOAT32), *ratios, *map(float, most)]
            (results,) = multi_tensor.apply_to_tensors(loss_scaling.rescale, [row])
            for tensor, new in zip(own, results, strict=True):
                tensor._assign(new._data)


class AutomaticPrecision(LossScale):
    """Mixed precision for a training step that was written for float32."""

    #: Whether the step has scaled its loss by itself.
    _stands_aside = False

    def __init__(self, dtype: Any) -> None:
        self.dtype = _dtype_among("compile_step", dtype, FLOAT32)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The block in which the step runs. With float32 it changes nothing."""
        amp = state.amp
        if self.dtype != FLOAT32 and pays(current_place("compile_step"), self.dtype):
            amp = Amp(self.dtype, scaler=self if self.dtype == FLOAT16 else None)
        try:
            with switched(amp=amp):
                yield
        finally:
            vars(self).pop("_stands_aside", None)

    def _seed(self) -> Tensor | None:
        return None if self._stands_aside else P.detach(self._on_device()[0])


class AmpScaler(LossScale):
    """Scales the loss, so that small float16 gradients survive, and skips the steps that overflow.

    Only `state_dict` waits for the device.
    """

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**15,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 1000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        self._enable, self._use_dynamic_loss_scaling = bool(enable), bool(use_dynamic_loss_scaling)
        #: The factor of the latest `scale`, which an earlier optimizer's step may since have moved.
        self._applied: Tensor | None = None
        self._first_counts = 0, 0
        self.set_init_loss_scaling(init_loss_scaling)
        self.set_incr_ratio(incr_ratio)
        self.set_decr_ratio(decr_ratio)
        self.set_incr_every_n_steps(incr_every_n_steps)
        self.set_decr_every_n_nan_or_inf(decr_every_n_nan_or_inf)

    def scale(self, var: Tensor) -> Tensor:
        """`var` times the present scale, in at least float32."""
        checks.tensor("AmpScaler.scale: var", var)
        if not self._enable:
            return var
        checks.floats("AmpScaler.scale: var", var)
        scale, wide = self._on_device()[0], upcast(var)
        if var._place is not scale._place:
            raise PlaceError(f"AmpScaler.scale: var is on {var._place}, expected {scale._place}")
        if state.amp is not None and isinstance(state.amp.scaler, AutomaticPrecision):
            state.amp.scaler._stands_aside = True
        factor = P.multiply(scale, 1)
        if self._applied is None:
            self._applied = P.full(scale._place, (), 1, FLOAT32)
        self._applied._assign(factor._data)
        return P.multiply(wide, P.cast(factor, wide._dtype))

    def minimize(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Divide the gradients by the scale, and call `optimizer.minimize` with these arguments.

        If a gradient is not finite, the step changes no weight and no accumulator.
        """
        if not hasattr(optimizer, "_verdict"):
            kind = type(optimizer).__name__
            raise ArgumentTypeError(f"AmpScaler.minimize takes an optimizer first, got {kind}")
        if not self._enable:
            return optimizer.minimize(*args, **kwargs)
        with switched(amp=Amp(FLOAT32, scaler=self)):
            return optimizer.minimize(*args, **kwargs)

    def _first_values(self) -> Sequence[float]:
        return self._init_loss_scaling, *self._first_counts

    def _unscaled(self, pairs: Sequence[tuple[Any, Tensor]]) -> list[Tensor]:
        if self._applied is None:
            raise ArgumentError(
                "AmpScaler.minimize: no loss was scaled; call scaler.scale(loss).backward() first"
            )
        found: dict[int, Tensor] = {}
        done = [id(g) in _unscaled for _, g in pairs]
        for is_done, members in multi_tensor.group_positions(done).items():
            grads, scale = [pairs[i][1] for i in members], None if is_done else self._applied
            found.update(zip(members, loss_scaling.unscaled(grads, scale), strict=True))
        for i, (parameter, _) in enumerate(pairs):
            if (node := parameter._any_node()) is not None:
                node.grad = found[i]
            _unscaled[id(found[i])] = found[i]
        return [found[i] for i in range(len(pairs))]

    def is_enable(self) -> bool:
        return self._enable

    def is_use_dynamic_loss_scaling(self) -> bool:
        return self._use_dynamic_loss_scaling

    def get_init_loss_scaling(self) -> float:
        return self._init_loss_scaling

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """It becomes the present scale too."""
        self._init_loss_scaling = _within(
            "AmpScaler: init_loss_scaling", new_init_loss_scaling, 0, 2.0**128
        )
        _fill(self._scale, self._init_loss_scaling)

    def get_incr_ratio(self) -> float:
        return self._incr_ratio

    def set_incr_ratio(self, new_incr_ratio: float) -> None:
        self._incr_ratio = _within("AmpScaler: incr_ratio", new_incr_ratio, 1)

    def get_decr_ratio(self) -> float:
        return self._decr_ratio

    def set_decr_ratio(self, new_decr_ratio: float) -> None:
        self._decr_ratio = _within("AmpScaler: decr_ratio", new_decr_ratio, 0, 1)

    def get_incr_every_n_steps(self) -> int:
        return self._incr_every_n_steps

    def set_incr_every_n_steps(self, new_incr_every_n_steps: int) -> None:
        self._incr_every_n_steps = _count("AmpScaler: incr_every_n_steps", new_incr_every_n_steps)

    def get_decr_every_n_nan_or_inf(self) -> int:
        return self._decr_every_n_nan_or_inf

    def set_decr_every_n_nan_or_inf(self, new_decr_every_n_nan_or_inf: int) -> None:
        count = _count("AmpScaler: decr_every_n_nan_or_inf", new_decr_every_n_nan_or_inf)
        self._decr_every_n_nan_or_inf = count

    def state_dict(self) -> dict[str, Any]:
        """The scale, the counts and the settings under Paddle's keys; empty if it is disabled."""
        if not self._enable:
            return {}
        pairs = zip((self._scale, self._good, self._bad), self._first_values(), strict=True)
        scale, good, bad = (first if x is None else float(x) for x, first in pairs)
        return {
            "scale": np.array([scale], FLOAT32),
            "incr_ratio": self._incr_ratio,
            "decr_ratio": self._decr_ratio,
            "incr_every_n_steps": self._incr_every_n_steps,
            "decr_every_n_nan_or_inf": self._decr_every_n_nan_or_inf,
            "incr_count": int(good),
            "decr_count": int(bad),
            "use_dynamic_loss_scaling": self._use_dynamic_loss_scaling,
        }

    @whole_or_none
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, or from Paddle's. If it does not fit, nothing changes."""
        if not self._enable:
            return
        if missing := [key for key in self.state_dict() if key not in state_dict]:
            why = "" if state_dict else "; a scaler that is disabled saves nothing"
            raise ArgumentError(f"AmpScaler: the state lacks {', '.join(missing)}{why}")
        scale = np.asarray(state_dict["scale"])
        self.set_init_loss_scaling(scale.item() if scale.size == 1 else scale.tolist())
        for name in "incr_ratio", "decr_ratio", "incr_every_n_steps", "decr_every_n_nan_or_inf":
            getattr(self, f"set_{name}")(state_dict[name])
        good, bad = (
            _count(f"AmpScaler: {name}", state_dict[name], 0)
            for name in ("incr_count", "decr_count")
        )
        self._first_counts = good, bad
        _fill(self._good, good)
        _fill(self._bad, bad)
        self._use_dynamic_loss_scaling = bool(state_dict["use_dynamic_loss_scaling"])


def _fill(x: Tensor | None, value: float) -> None:
    if x is not None:
        x._assign(P.full(x._place, (), value, FLOAT32)._data)
