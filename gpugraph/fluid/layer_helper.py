"""What programs use to write functions and layers of their own from raw operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.core.modes import state
from gpugraph.core.tensor import Parameter, Tensor, to_variable
from gpugraph.errors import ArgumentError, DTypeError
from gpugraph.fluid import framework
from gpugraph.fluid._arguments import activate
from gpugraph.fluid.initializer import Initializer
from gpugraph.fluid.param_attr import Attr, _as_attr, _create_parameter
from gpugraph.ops.math import binary
from gpugraph.static.program import current_block

__all__ = ["LayerHelper", "LayerHelperBase", "LayerObjectHelper"]


def _tensors(value: Any) -> list[Tensor]:
    listed = value if isinstance(value, list | tuple) else [value]
    return [x if isinstance(x, Tensor) else to_variable(x) for x in listed]


def _one_dtype(tensors: list[Tensor]) -> VarType | None:
    if len({x.dtype for x in tensors}) > 1:
        raise DTypeError(f"the inputs have different dtypes: {[x.dtype for x in tensors]}")
    return tensors[0].dtype if tensors else None


def _attr_each(attr: Any, count: int) -> list[Any]:
    attrs = list(attr) if isinstance(attr, list | tuple) else [attr]
    if len(attrs) not in (1, count):
        raise ArgumentError(f"got {len(attrs)} param_attr for {count} inputs")
    return [each if each is False else _as_attr(each) for each in attrs] * (count // len(attrs))


class LayerHelperBase:
    """Makes parameters and output tensors under one name, and runs operators."""

    def __init__(self, name: str, layer_type: str) -> None:
        self.name, self.layer_type = name, layer_type

    to_variable = staticmethod(to_variable)

    def append_op(self, *args: Any, **kwargs: Any) -> Any:
        return current_block().append_op(*args, **kwargs)

    def create_variable(self, *args: Any, **kwargs: Any) -> Any:
        return current_block().create_var(*args, **kwargs)

    def create_global_variable(self, persistable: bool = False, *args: Any, **kwargs: Any) -> Any:
        return self.main_program.global_block().create_var(*args, persistable=persistable, **kwargs)

    def create_or_get_global_variable(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The variable, and whether it is new."""
        if (block := self.main_program.global_block()).has_var(name):
            return block.var(name), False
        return self.create_global_variable(*args, name=name, **kwargs), True

    def set_variable_initializer(self, var: Any, initializer: Initializer) -> None:
        if state.place is not None:
            initializer(var, self.main_program.global_block())
            return
        self.startup_program.global_block().create_var(
            name=var.name,
            dtype=var.dtype,
            shape=var.shape,
            persistable=True,
            initializer=initializer,
        )

    def get_parameter(self, name: str) -> Parameter:
        if not isinstance(found := self.main_program.global_block().var(name), Parameter):
            raise ArgumentError(f"the variable {name!r} is no parameter")
        return found

    @property
    def main_program(self) -> framework.Program:
        return framework.default_main_program()

    @property
    def startup_program(self) -> framework.Program:
        return framework.default_startup_program()

    def create_parameter(
        self,
        attr: Attr,
        shape: Sequence[int],
        dtype: Any = "float32",
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
        stop_gradient: bool = False,
        type: Any = None,
    ) -> Parameter | None:
        """A new parameter, or None if `attr` is False."""
        made = _create_parameter(self.name, shape, attr, dtype, is_bias, default_initializer)
        if made is not None and stop_gradient:
            made.stop_gradient = True
        return made

    def create_variable_for_type_inference(self, dtype: Any, stop_gradient: bool = False) -> Tensor:
        """A tensor to name among the outputs of `append_op`."""
        name = state.names(f"{self.name}.tmp") if state.place is None else None
        made: Tensor = self.create_variable(name=name, dtype=dtype, stop_gradient=stop_gradient)
        return made


class LayerHelper(LayerHelperBase):
    """For a function: `LayerHelper("type", **locals())` keeps its arguments."""

    def __init__(self, layer_type: str, /, **kwargs: Any) -> None:
        self.kwargs = kwargs
        if kwargs.get("name") is None:
            kwargs["name"] = state.names(layer_type)
        super().__init__(kwargs["name"], layer_type)

    def multiple_input(self, input_param_name: str = "input") -> list[Tensor]:
        return _tensors(self.kwargs.get(input_param_name, []))

    def input(self, input_param_name: str = "input") -> Tensor:
        found = self.multiple_input(input_param_name)
        if len(found) != 1:
            raise ArgumentError(f"{self.layer_type} takes one {input_param_name}, got {len(found)}")
        return found[0]

    def input_dtype(self, input_param_name: str = "input") -> VarType | None:
        return _one_dtype(self.multiple_input(input_param_name))

    @property
    def param_attr(self) -> Any:
        attr = self.kwargs.get("param_attr")
        return _attr_each(attr, len(attr)) if isinstance(attr, list) else _attr_each(attr, 1)[0]

    @property
    def bias_attr(self) -> Any:
        return _attr_each(self.kwargs.get("bias_attr"), 1)[0]

    def multiple_param_attr(self, length: int) -> list[Any]:
        return _attr_each(self.kwargs.get("param_attr"), length)

    def iter_inputs_and_params(
        self, input_param_name: str = "input"
    ) -> Iterator[tuple[Tensor, Any]]:
        inputs = self.multiple_input(input_param_name)
        return zip(inputs, self.multiple_param_attr(len(inputs)), strict=True)

    def append_bias_op(
        self, input_var: Tensor, dim_start: int = 1, dim_end: int | None = None
    ) -> Tensor:
        """Add a new bias over the given axes, unless `bias_attr` was False."""
        shape = input_var._shape[dim_start:dim_end]
        bias = self.create_parameter(self.bias_attr, shape, input_var.dtype, is_bias=True)
        if bias is None:
            return input_var
        return binary.elementwise_add(input_var, bias, axis=dim_start)

    def append_activation(self, input_var: Tensor) -> Tensor:
        return activate(input_var, self.kwargs.get("act"))


class LayerObjectHelper(LayerHelperBase):
    """A Layer's `_helper`."""

    def __init__(self, name: str) -> None:
        super().__init__(name, name)

    def input_dtype(self, inputs_in: Any) -> VarType | None:
        return _one_dtype(_tensors([] if inputs_in is None else inputs_in))

    def iter_inputs_and_params(
        self, inputs_in: Any, param_attr_in: Any = None
    ) -> Iterator[tuple[Tensor, Any]]:
        inputs = _tensors([] if inputs_in is None else inputs_in)
        return zip(inputs, _attr_each(param_attr_in, len(inputs)), strict=True)

    def append_activation(
        self,
        input_var: Tensor,
        act: str | None = None,
        use_cudnn: bool | None = None,
        use_mkl_dnn: bool | None = None,
    ) -> Tensor:
        return activate(input_var, act)
