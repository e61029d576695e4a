"""`paddle.v2.attr`: the settings of a parameter, and those that any layer may have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from gpugraph.errors import ArgumentError

__all__ = [
    "Extra",
    "ExtraAttr",
    "ExtraLayerAttribute",
    "Hook",
    "HookAttr",
    "HookAttribute",
    "Param",
    "ParamAttr",
    "ParameterAttribute",
]


def _stated(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class HookAttribute:
    """What v2's trainer did to a parameter after each update; `type` is "pruning"."""

    def __init__(self, type: str, sparsity_ratio: float | None = None) -> None:
        self.attr = _stated(type=type, sparsity_ratio=sparsity_ratio)


class ParameterAttribute:
    """Layers that are given the same `name` share the parameter.

    The initial values are normal, or uniform between `initial_min` and `initial_max`, or what
    `initializer` returns for the name. The other settings are only recorded.
    """

    def __init__(
        self,
        name: str | None = None,
        is_static: bool = False,
        initial_std: float | None = None,
        initial_mean: float | None = None,
        initial_max: float | None = None,
        initial_min: float | None = None,
        l1_rate: float | None = None,
        l2_rate: float | None = None,
        learning_rate: float | None = None,
        momentum: float | None = None,
        gradient_clipping_threshold: float | None = None,
        sparse_update: bool = False,
        update_hooks: HookAttribute | list[HookAttribute] | None = None,
        initializer: Callable[[str], NDArray[Any]] | None = None,
    ) -> None:
        self.name, self.initializer = name, initializer
        #: The fields of the ParameterConfig.
        self.attr = _stated(initial_mean=initial_mean, initial_std=initial_std)
        if not self.attr and initial_min is None and initial_max is None:
            self.attr["initial_smart"] = True
        elif not self.attr:
            if initial_min is None or initial_max is None or initial_min >= initial_max:
                raise ArgumentError(
                    f"initial_min is {initial_min} and initial_max {initial_max}, expected a range"
                )
            middle = (initial_min + initial_max) / 2
            self.attr.update(
                initial_mean=middle, initial_std=middle - initial_min, initial_strategy=1
            )
        if is_static:
            self.attr["is_static"] = True
        else:
            self.attr |= _stated(
                decay_rate_l1=l1_rate,
                decay_rate=l2_rate,
                learning_rate=learning_rate,
                momentum=momentum,
            )
        self.attr |= _stated(gradient_clipping_threshold=gradient_clipping_threshold)
        if sparse_update:
            self.attr.update(sparse_update=True, sparse_remote_update=True)
        if update_hooks:
            hooks = update_hooks if isinstance(update_hooks, list) else [update_hooks]
            self.attr["update_hooks"] = [hook.attr for hook in hooks]


class ExtraLayerAttribute:
    """At inference, a layer with a `drop_rate` multiplies its result by `1 - drop_rate`."""

    def __init__(
        self,
        error_clipping_threshold: float | None = None,
        drop_rate: float | None = None,
        device: int | None = None,
    ) -> None:
        if drop_rate is not None and not 0 <= drop_rate <= 1:
            raise ArgumentError(f"drop_rate is {drop_rate}, expected 0 to 1")
        #: The fields of the LayerConfig.
        self.attr = _stated(
            error_clipping_threshold=error_clipping_threshold,
            drop_rate=drop_rate or None,
            device=device,
        )


Extra = ExtraLayerAttribute
ExtraAttr = ExtraLayerAttribute
Hook = HookAttribute
HookAttr = HookAttribute
Param = ParameterAttribute
ParamAttr = ParameterAttribute
