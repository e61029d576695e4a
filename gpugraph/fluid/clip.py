"""Limits on gradients, for an optimizer's `grad_clip`. They never wait for the device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpugraph.core.modes import switched
from gpugraph.core.row_gradient import restored, stored
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid import _namespace
from gpugraph.ops import checks
from gpugraph.primitives import multi_tensor
from gpugraph.primitives.multi_tensor import Term

__all__ = [
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "GradientClipBase",
    "GradientClipByGlobalNorm",
    "GradientClipByNorm",
    "GradientClipByValue",
]
__getattr__ = _namespace.explain_missing(__name__)

_Pairs = list[tuple[Parameter, Tensor]]
_Filter = Callable[[Parameter], bool] | None


class GradientClipBase:
    """Base class of the clips. A subclass defines `_dygraph_clip`, from pairs to pairs."""

    def __init__(self, need_clip: _Filter = None) -> None:
        if need_clip is not None and not callable(need_clip):
            raise ArgumentTypeError(
                f"{type(self).__name__}: need_clip must be a function that takes a parameter, "
                f"got {type(need_clip).__name__}"
            )
        self._need_clip_func = need_clip

    def __call__(self, params_grads: _Pairs) -> _Pairs:
        """Each parameter with its clipped gradient. The given gradients stay as they are."""
        with switched(recording=False):
            return self._dygraph_clip(params_grads)

    def _dygraph_clip(self, params_grads: _Pairs) -> _Pairs:
        pairs = [(p, g) for p, g in params_grads if g is not None]
        needed = self._need_clip_func
        chosen = [i for i, (p, _) in enumerate(pairs) if needed is None or needed(p)]
        grads = stored([pairs[i][1] for i in chosen])
        for grad in grads:
            checks.floats("a gradient to clip", grad)
        for i, (grad,) in zip(chosen, self._clipped(grads) if grads else (), strict=True):
            pairs[i] = pairs[i][0], restored(pairs[i][1], grad, self._keeps_zeros())
        return pairs

    def _keeps_zeros(self) -> bool:
        return True

    def _clipped(self, grads: list[Tensor]) -> Iterable[Sequence[Tensor]]:
        raise NotImplementedError(f"{type(self).__name__} must define _dygraph_clip(params_grads)")

    def _norm_limit(self, value: float) -> float:
        if not float(value) >= 0:
            raise ArgumentError(f"{type(self).__name__}: the norm is {value}, expected at least 0")
        return float(value)


def _between(grad: Term, low: Term, high: Term) -> list[Term]:
    return [Term("clip", grad, low, high)]


def _factor(squares: Term, limit: Term) -> list[Term]:
    norm = squares.sqrt()
    return [norm.above(limit, limit / norm, 1)]


def _scaled(grad: Term, factor: Term) -> list[Term]:
    return [grad * factor]


class GradientClipByValue(GradientClipBase):
    """Keeps each element between `min`, by default `-max`, and `max`."""

    def __init__(self, max: float, min: float | None = None, need_clip: _Filter = None) -> None:
        super().__init__(need_clip)
        self.max, self.min = float(max), float(-max if min is None else min)
        if not self.min <= self.max:
            raise ArgumentError(f"{type(self).__name__}: min {self.min} is above max {self.max}")

    def __str__(self) -> str:
        return f"Gradient Clip By Value, min = {self.min:f}, max={self.max:f}"

    def _keeps_zeros(self) -> bool:
        return self.min <= 0 <= self.max

    def _clipped(self, grads: list[Tensor]) -> Iterable[Sequence[Tensor]]:
        return multi_tensor.apply_to_tensors(
            _between, [(grad, self.min, self.max) for grad in grads]
        )


class GradientClipByNorm(GradientClipBase):
    """Scales down each gradient whose L2 norm is above `clip_norm`."""

    def __init__(self, clip_norm: float, need_clip: _Filter = None) -> None:
        super().__init__(need_clip)
        self.clip_norm = self._norm_limit(clip_norm)

    def __str__(self) -> str:
        return f"Gradient Clip By Norm, clip_norm={self.clip_norm:f}"

    def _clipped(self, grads: list[Tensor]) -> Iterable[Sequence[Tensor]]:
        factors = multi_tensor.apply_to_tensors(
            _factor, [(s, self.clip_norm) for s in multi_tensor.sums_of_squares(grads)]
        )
        return multi_tensor.apply_to_tensors(
            _scaled, [(g, *f) for g, f in zip(grads, factors, strict=True)]
        )


class GradientClipByGlobalNorm(GradientClipBase):
    """Scales all gradients alike, so that together their L2 norm is at most `clip_norm`."""

    def __init__(
        self, clip_norm: float, group_name: str = "default_group", need_clip: _Filter = None
    ) -> None:
        super().__init__(need_clip)
        self.clip_norm, self.group_name = self._norm_limit(clip_norm), group_name

    def __str__(self) -> str:
        return f"Gradient Clip By GlobalNorm, global_norm={self.clip_norm:f}"

    def _clipped(self, grads: list[Tensor]) -> Iterable[Sequence[Tensor]]:
        [[factor]] = multi_tensor.apply_to_tensors(
            _factor, [(multi_tensor.total_of_squares(grads), self.clip_norm)]
        )
        return multi_tensor.apply_to_tensors(
            _scaled, list(zip(grads, multi_tensor.each(factor, grads), strict=True))
        )


def _correct_clip_op_role_var(params_grads: Any, param_new_grad_name_dict: Any = None) -> None:
    """Subclasses import this to label a static graph's operators. Dygraph mode has none."""


ClipByValue = GradientClipByValue
ClipByNorm = GradientClipByNorm
ClipByGlobalNorm = GradientClipByGlobalNorm
