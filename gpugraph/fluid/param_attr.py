"""The settings of a parameter, and the making of one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gpugraph.core.dtypes import array_dtype, is_bfloat16, numpy_dtype, var_type
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Parameter, new_parameter
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, ModeError
from gpugraph.fluid import _namespace
from gpugraph.fluid.framework import default_main_program, default_startup_program
from gpugraph.fluid.initializer import Constant, Initializer, Xavier
from gpugraph.fluid.regularizer import WeightDecayRegularizer
from gpugraph.ops import checks
from gpugraph.ops.math import reductions, unary

__all__ = ["ParamAttr", "WeightNormParamAttr"]
__getattr__ = _namespace.explain_missing(__name__)


@dataclass(eq=False)
class ParamAttr:
    """A parameter's name, first values, share of the learning rate, and weight decay."""

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: WeightDecayRegularizer | None = None
    trainable: bool = True
    do_model_average: bool = True
    #: Paddle 1.6 and 1.7 take it, and apply it in static graphs only.
    gradient_clip: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.name == "":
            raise ArgumentError("ParamAttr: name cannot be empty; pass None to generate one")
        if self.gradient_clip is not None and state.place is not None:
            warnings.warn(
                "ParamAttr: gradient_clip has no effect in dygraph mode, as in Paddle; give the "
                "optimizer a grad_clip instead",
                stacklevel=3,
            )
        for name, kind in (
            ("name", str),
            ("initializer", Initializer),
            ("regularizer", WeightDecayRegularizer),
        ):
            value = getattr(self, name)
            if value is not None and not isinstance(value, kind):
                raise ArgumentTypeError(
                    f"ParamAttr: {name} must be a {kind.__name__} or None, got {value!r}"
                )

    @staticmethod
    def _to_attr(arg: Any) -> Any:
        """Paddle's way to read an argument: a ParamAttr, a list of them, or False."""
        if isinstance(arg, list | tuple):
            return [ParamAttr._to_attr(each) for each in arg]
        return False if arg is False else _as_attr(arg)


class WeightNormParamAttr(ParamAttr):
    """The weight is `g * v / norm(v)`, of two parameters, with a norm for each index of `dim`."""

    #: The weights that have been made so.
    params_with_weight_norm: ClassVar[list[Any]] = []

    def __init__(
        self,
        dim: int | None = None,
        name: str | None = None,
        initializer: Initializer | None = None,
        learning_rate: float = 1.0,
        regularizer: WeightDecayRegularizer | None = None,
        trainable: bool = True,
        do_model_average: bool = False,
        **older: Any,
    ) -> None:
        given = name, initializer, learning_rate, regularizer, trainable, do_model_average
        super().__init__(*given, **older)
        self.dim = dim


#: Wherever a ParamAttr goes, its name, initializer or regularizer may; False means no parameter.
Attr = ParamAttr | str | Initializer | WeightDecayRegularizer | bool | None


def _as_attr(attr: Any) -> ParamAttr:
    if isinstance(attr, ParamAttr):
        return attr
    if attr is None or attr is True or isinstance(attr, str):
        return ParamAttr(name=attr if isinstance(attr, str) and attr else None)
    if isinstance(attr, Initializer):
        return ParamAttr(initializer=attr)
    if isinstance(attr, WeightDecayRegularizer):
        return ParamAttr(regularizer=attr)
    raise ArgumentTypeError(f"expected a ParamAttr, a name or an initializer, got {attr!r}")


def _declared(described: dict[str, Any], initializer: Initializer | None) -> Any:
    """A parameter of the main program, which the startup program has too."""
    made = default_main_program().global_block().create_parameter(**described)
    default_startup_program().global_block().create_parameter(**described, initializer=initializer)
    return made


def _normalized(described: dict[str, Any], initializer: Initializer, dim: int | None) -> Any:
    """`g` starts as the norm of `v`, so the weight starts as its initializer makes it."""
    name, shape = described["name"], described["shape"]
    if dim is not None and not -len(shape) <= dim < len(shape):
        raise ArgumentError(
            f"WeightNormParamAttr: dim is {dim}, but {name} has shape {list(shape)}"
        )
    axes = [axis for axis in range(len(shape)) if dim is None or axis != dim % len(shape)]

    def norm(x: Any) -> Any:
        squares = unary.square(x)
        return unary.sqrt(
            reductions.reduce_sum(squares, dim=axes, keep_dim=True) if axes else squares
        )

    lengths = [1 if axis in axes else n for axis, n in enumerate(shape)]
    g = _declared(described | {"name": f"{name}_g", "shape": lengths}, None)
    v = _declared(described | {"name": f"{name}_v"}, initializer)
    startup = default_startup_program().global_block()
    with startup.building():
        startup.own(g)._become(norm(startup.own(v)))
    WeightNormParamAttr.params_with_weight_norm.append(weight := v * (g / norm(v)))
    return weight


def _create_parameter(
    owner: str,
    shape: Sequence[int],
    attr: Attr,
    dtype: Any,
    is_bias: bool,
    default_initializer: Initializer | None,
) -> Parameter | None:
    if attr is False:
        return None
    if state.amp is not None and array_dtype(dtype) == state.amp.dtype:
        dtype = "float32"  # it was taken from an activation
    elif is_bfloat16(dtype):
        raise DTypeError(
            f"the parameters of {owner} cannot be bfloat16; keep them in float32, and compute "
            "inside amp_guard(dtype='bfloat16')"
        )
    settings = _as_attr(attr)
    sizes = checks.sizes(f"the shape of a parameter of {owner}", shape, 1)
    initializer = settings.initializer or default_initializer
    if initializer is None:
        if numpy_dtype(dtype).kind != "f":
            raise DTypeError(f"a parameter of {numpy_dtype(dtype)} needs an initializer")
        initializer = Constant(0.0) if is_bias else Xavier()
    name = settings.name or state.names(f"{owner}.{'b' if is_bias else 'w'}")
    described: dict[str, Any] = {
        "trainable": settings.trainable,
        "optimize_attr": {"learning_rate": settings.learning_rate},
        "regularizer": settings.regularizer,
        "do_model_average": settings.do_model_average,
    }
    if state.place is None:
        described |= {"name": name, "shape": sizes, "dtype": dtype}
        described["gradient_clip_attr"] = settings.gradient_clip
        if isinstance(settings, WeightNormParamAttr):
            return _normalized(described, initializer, settings.dim)  # type: ignore[no-any-return]
        return _declared(described, initializer)  # type: ignore[no-any-return]
    if isinstance(settings, WeightNormParamAttr):
        raise ModeError(
            "WeightNormParamAttr is for static graphs; in a guard, compute the weight in forward"
        )
    if name in state.names.parameters:
        raise ArgumentError(
            f"the parameter name {name!r} is taken; to share weights, share the layer or parameter"
        )
    # A parameter made during a trace is a weight of the program, not a step of it.
    with switched(tracer=None, recording=False):
        custom = type(initializer).__call__ is not Initializer.__call__
        parameter = new_parameter(
            (Constant(0.0) if custom else initializer)._make(sizes, var_type(dtype)),
            name,
            **described,
        )
        if custom:
            initializer(parameter, default_main_program().global_block())
            parameter.stop_gradient = False
    state.names.parameters.add(name)
    return parameter
