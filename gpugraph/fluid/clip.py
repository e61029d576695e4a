"""Limits on gradients, for an optimizer's `grad_clip`. They never wait for the device."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpugraph.core.modes import state, switched
from gpugraph.core.row_gradient import restored, stored
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ModeError
from gpugraph.fluid import _namespace
from gpugraph.ops import checks
from gpugraph.primitives import multi_tensor
from gpugraph.primitives.multi_tensor import Term
from gpugraph.static.backward import error_clip_callback
from gpugraph.static.frame import Frame
from gpugraph.static.operator import Action, Operator, OpRole
from gpugraph.static.program import Program, default_main_program

__all__ = [
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "ErrorClipByValue",
    "GradientClipBase",
    "GradientClipByGlobalNorm",
    "GradientClipByNorm",
    "GradientClipByValue",
    "append_gradient_clip_ops",
    "error_clip_callback",
    "set_gradient_clip",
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
        if state.place is None:
            return self._static_clip(params_grads)
        with switched(recording=False):
            return self._dygraph_clip(params_grads)

    def _static_clip(self, params_grads: _Pairs) -> _Pairs:
        pairs: list[Any] = [(p, g) for p, g in params_grads if g is not None]
        needed = self._need_clip_func
        chosen = [i for i, (p, _) in enumerate(pairs) if needed is None or needed(p)]
        if chosen:
            block = pairs[0][0].block.program.current_block()
            inputs = {"Param": [pairs[i][0].name for i in chosen]}
            inputs["X"] = [pairs[i][1].name for i in chosen]
            for i in chosen:
                p, g = pairs[i]
                name = state.names("clip.tmp")
                pairs[i] = p, block.create_var(name=name, shape=g.shape, dtype=g.dtype)
            outputs = {"Out": [pairs[i][1].name for i in chosen]}
            with block.program._optimized_guard():
                block.add(Operator(block, "clip_gradients", inputs, outputs, {}, _Clipping(self)))
        return pairs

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


class _Clipping(Action):
    """Runs a clip in a static graph, on the gradients that it chose when that was built."""

    def __init__(self, clip: GradientClipBase) -> None:
        self._clip = copy.copy(clip)
        self._clip._need_clip_func = None

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        given = zip(op.input("Param"), op.input("X"), strict=True)
        pairs = self._clip._dygraph_clip([(frame[p], frame[g]) for p, g in given])
        frame.update(zip(op.output("Out"), (g for _, g in pairs), strict=True))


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


class ErrorClipByValue:
    """As a static variable's `error_clip`, it limits that one's gradient on the way back."""

    def __init__(self, max: float, min: float | None = None) -> None:
        self._clip = GradientClipByValue(max, min)
        self.max, self.min = self._clip.max, self._clip.min

    def __str__(self) -> str:
        return f"ByValue, min={self.min:f}, max={self.max:f}"

    def _clipped(self, grad: Tensor) -> Tensor:
        ((clipped,),) = self._clip._clipped([grad])
        return clipped


def set_gradient_clip(
    clip: GradientClipBase, param_list: Iterable[Any] | None = None, program: Program | None = None
) -> None:
    """Have `minimize` clip the gradients of these static parameters: by default, all so far."""
    if state.place is not None:
        raise ModeError("set_gradient_clip is for static graphs: pass grad_clip= to the optimizer")
    if not isinstance(clip, GradientClipBase):
        raise ArgumentTypeError(f"set_gradient_clip takes a clip of fluid.clip, got {clip!r}")
    block = (program or default_main_program()).global_block()
    if any(op.role & OpRole.Optimize for op in block.ops):
        warnings.warn("set_gradient_clip has no effect on an earlier minimize", stacklevel=2)
    for p in block.all_parameters() if param_list is None else param_list:
        vars(block.var(p) if isinstance(p, str) else p)["gradient_clip_attr"] = clip


def append_gradient_clip_ops(param_grads: _Pairs) -> _Pairs:
    """Clip each static parameter's gradient by its `gradient_clip_attr`."""
    pairs = [(p, g) for p, g in param_grads if g is not None]
    groups: dict[Any, list[int]] = {}
    clips: list[Any] = [getattr(p, "gradient_clip_attr", None) for p, _ in pairs]
    for i, clip in enumerate(clips):
        if clip is not None:
            groups.setdefault(getattr(clip, "group_name", clip), []).append(i)
    for members in groups.values():
        if len({getattr(clips[i], "clip_norm", None) for i in members}) > 1:
            raise ArgumentError("the clips of one group_name must have the same clip_norm")
        for i, pair in zip(members, clips[members[0]]([pairs[i] for i in members]), strict=True):
            pairs[i] = pair
    return pairs


def _correct_clip_op_role_var(params_grads: Any, param_new_grad_name_dict: Any = None) -> None:
    """Subclasses import this to label operators for parameter servers. Nothing reads the labels."""


ClipByValue = GradientClipByValue
ClipByNorm = GradientClipByNorm
ClipByGlobalNorm = GradientClipByGlobalNorm
