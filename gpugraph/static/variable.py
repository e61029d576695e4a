"""The variables of a program: tensors that have a shape and an element type, but no values."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from gpugraph.backends.base import Backend
from gpugraph.core import tensor
from gpugraph.core.dtypes import FLOAT32, VarType, array_dtype
from gpugraph.core.modes import state
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ModeError, ShapeError
from gpugraph.graph.shapes import Shaped
from gpugraph.static.descs import VarDesc

if TYPE_CHECKING:
    from gpugraph.static.block import Block
    from gpugraph.static.operator import Operator


class _NoKernels:
    def __getattr__(self, kernel: str) -> NoReturn:
        if kernel.startswith("__"):
            raise AttributeError(kernel)
        raise ModeError("this works on tensors inside `with guard():`, not on a static graph")


class _Nowhere(Place):
    _backend = cast(Backend, _NoKernels())

    def __repr__(self) -> str:
        return "no place, being a variable of a static graph"


NOWHERE = _Nowhere()


def declared_shape(shape: Sequence[Any]) -> tuple[int, ...]:
    """With -1 for each length that is None or negative."""
    try:
        return tuple(-1 if n is None else max(operator.index(n), -1) for n in shape)
    except TypeError:
        raise ArgumentTypeError(f"a shape is a list of integers, got {shape!r}") from None


class Variable(Tensor):
    """A cell of a program, which its operators write in order. -1 is a length not yet known."""

    _is_symbolic = True
    # Plain attributes here, where a Tensor has properties.
    stop_gradient: bool = False
    type: VarType = VarType.LOD_TENSOR
    block: Block = cast("Block", None)
    #: The operator that last wrote it.
    op: Operator | None = None
    lod_level = 0
    is_data = need_check_feed = belong_to_optimizer = False
    error_clip: Any = None
    #: False until a shape is declared or inferred.
    _has_shape = False
    #: Its elements, if it stands for plain numbers in a list of variables. Nothing else writes it.
    _numbers: tuple[int, ...] | None = None
    #: The call of gpugraph that made it for an operator's result. See `naming.entry_call`.
    _made_in: object = None

    def __init__(
        self,
        block: Block,
        type: VarType = VarType.LOD_TENSOR,
        name: str | None = None,
        shape: Sequence[int | None] | None = None,
        dtype: Any = None,
        lod_level: int | None = None,
        capacity: int | None = None,
        persistable: bool | None = None,
        error_clip: Any = None,
        stop_gradient: bool = False,
        is_data: bool = False,
        need_check_feed: bool = False,
        belong_to_optimizer: bool = False,
        **unused: Any,
    ) -> None:
        self._place, self._node, self._shared = NOWHERE, None, False
        self._name = name or state.names("_generated_var")
        self._persistable = bool(persistable)
        self._data = Shaped((), FLOAT32 if dtype is None else array_dtype(dtype))
        if shape is not None:
            self._reshape(shape)
        self.block, self.type, self.lod_level = block, VarType(type), lod_level or 0
        self.error_clip, self.stop_gradient = error_clip, stop_gradient
        self.is_data, self.need_check_feed = is_data, need_check_feed
        self.belong_to_optimizer = belong_to_optimizer
        block.vars[self._name] = self
        block.program._changed()

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        if state.translation is not None:
            return state.translation.shape(self)  # type: ignore[no-any-return]
        return self._shape

    @property
    def name(self) -> str:
        return cast(str, self._name)

    @name.setter
    def name(self, name: str) -> None:
        self.block._rename_var(self.name, name)

    @property
    def desc(self) -> VarDesc:
        return VarDesc(self)

    @property
    def grad_name(self) -> str:
        return self._grad_name()

    @property
    def persistable(self) -> bool:
        return self._persistable

    @persistable.setter
    def persistable(self, persistable: bool) -> None:
        self._persistable = bool(persistable)
        self.block.program._changed()

    def _reshape(self, shape: Sequence[int | None]) -> None:
        self._data, self._has_shape = Shaped(declared_shape(shape), self._dtype), True

    def _describe_like(self, other: Variable) -> None:
        self._data, self._has_shape = other._data, other._has_shape
        self.lod_level, self.type = other.lod_level, other.type

    def _copy_into(self, block: Block) -> Variable:
        made = _described(type(self), self._data, self._name, self._persistable)
        vars(made).update(vars(self), block=block, op=None, _made_in=None)
        block.vars[made.name] = made
        return made

    def _set_error_clip(self, error_clip: Any) -> None:
        self.error_clip = error_clip

    def _become(self, result: Tensor) -> None:
        assert isinstance(result, Variable)
        result.block.write(self, result)

    # It has no values

    def _host(self) -> NoReturn:
        raise ModeError(
            f"the variable {self.name} of a static graph has no value: fetch it with "
            "Executor.run, or work inside `with guard():`"
        )

    def _value_on(self, place: Place) -> NoReturn:
        self._host()

    def _item(self, kind: str) -> NoReturn:
        self._host()

    def _assign(self, array: Any) -> NoReturn:
        self._host()

    def set_value(self, value: Any) -> NoReturn:
        raise ModeError(
            f"set_value needs dygraph mode; set {self.name} through "
            "global_scope().find_var(name).get_tensor().set(array, place), or with layers.assign"
        )

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ModeError(
            "backward() needs dygraph mode; in a static graph, use optimizer.minimize(loss) or "
            "fluid.gradients"
        )

    def __bool__(self) -> bool:
        if state.translation is not None:
            state.translation.check_truth()
        return True

    def __len__(self) -> int:
        if not self._shape or self._shape[0] < 0:
            raise ArgumentTypeError(f"the length of {self.name} is not known until it is run")
        return self._shape[0]

    __iter__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        kind = "persist " * self.persistable + ("param" if isinstance(self, Parameter) else "var")
        lod = f".lod_level({self.lod_level})" if self.lod_level else ""
        return f"{kind} {self.name} : {self.type.name}.shape{self.shape}.dtype({self._dtype}){lod}"

    __str__ = __repr__

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        return repr(self) + f", stop_gradient={self.stop_gradient}" * with_details

    def __copy__(self) -> Variable:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Variable:
        """It is a name in its program, so a copy would stand for the same cell."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """It takes its program along."""
        described = type(self), self._data, self._name, self._persistable
        return _described, described, {**vars(self), "_made_in": None}


def _described(kind: type[Variable], data: Shaped, name: str | None, stored: bool) -> Variable:
    made = object.__new__(kind)
    made._place, made._node, made._shared = NOWHERE, None, False
    made._data, made._name, made._persistable = data, name, stored
    return made


class Parameter(Variable, tensor.Parameter):
    """A persistable variable that optimizers update."""

    def __init__(self, block: Block, shape: Sequence[int], dtype: Any, **kwargs: Any) -> None:
        if shape is None or dtype is None:
            raise ArgumentError("a parameter needs a shape and a dtype")
        if not shape or -1 in declared_shape(shape):
            raise ShapeError(f"a parameter's shape is {list(shape)}, expected known lengths")
        kwargs["persistable"] = True
        super().__init__(block, shape=shape, dtype=dtype, **kwargs)
        self.trainable = kwargs.get("trainable", True)
        self.optimize_attr = kwargs.get("optimize_attr", {"learning_rate": 1.0})
        self.regularizer = kwargs.get("regularizer")
        self.do_model_average = kwargs.get("do_model_average", True)
        self.gradient_clip_attr = kwargs.get("gradient_clip_attr")
