"""The clips of Paddle 1.6 and 1.7, for `minimize(loss, grad_clip=...)`."""

from __future__ import annotations

from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid import clip

__all__ = ["GradClipBase", "GradClipByGlobalNorm", "GradClipByNorm", "GradClipByValue"]

_Pairs = list[tuple[Parameter, Tensor]]


class GradClipBase(clip.GradientClipBase):
    """Base class of these clips. A subclass defines `_clip`, from pairs to pairs."""

    def _dygraph_clip(self, params_grads: _Pairs) -> _Pairs:
        return self._clip(params_grads)

    def _clip(self, para_and_grad: _Pairs) -> _Pairs:
        raise NotImplementedError(f"{type(self).__name__} must define _clip(para_and_grad)")


class GradClipByValue(GradClipBase):
    """Keeps each element between the two values. A `min_value` of None means `-max_value`."""

    def __init__(self, min_value: float | None, max_value: float | None = None) -> None:
        super().__init__()
        if max_value is None:
            raise ArgumentError("GradClipByValue needs max_value, as in GradClipByValue(-1.0, 1.0)")
        self.min_value, self.max_value = -max_value if min_value is None else min_value, max_value

    def _clip(self, para_and_grad: _Pairs) -> _Pairs:
        return clip.GradientClipByValue(self.max_value, self.min_value)(para_and_grad)


class GradClipByNorm(GradClipBase):
    """Scales down each gradient whose L2 norm is above `clip_norm`."""

    def __init__(self, clip_norm: float) -> None:
        super().__init__()
        self.clip_norm = self._norm_limit(clip_norm)

    def _clip(self, para_and_grad: _Pairs) -> _Pairs:
        return clip.GradientClipByNorm(self.clip_norm)(para_and_grad)


class GradClipByGlobalNorm(GradClipBase):
    """Scales all gradients alike, to a joint L2 norm of at most `max_global_norm`.

    The norm is computed in the gradients' type, whatever `dtype` says.
    """

    def __init__(self, max_global_norm: float, dtype: str = "float32") -> None:
        super().__init__()
        self.max_global_norm = self._norm_limit(max_global_norm)

    def _clip(self, para_and_grad: _Pairs) -> _Pairs:
        return clip.GradientClipByGlobalNorm(self.max_global_norm)(para_and_grad)
