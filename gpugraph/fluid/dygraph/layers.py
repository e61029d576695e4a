"""Layer, the base class of networks."""

from __future__ import annotations

import itertools
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import VarType
from gpugraph.core.modes import state
from gpugraph.core.places import Place
from gpugraph.core.tensor import Parameter, Revision
from gpugraph.errors import ArgumentError, ArgumentTypeError, Error, WeightsError
from gpugraph.fluid.dygraph._matching import match, stored_name
from gpugraph.fluid.initializer import Initializer
from gpugraph.fluid.param_attr import Attr, _create_parameter
from gpugraph.formats.checkpoints import NAME_TABLE, StateDict
from gpugraph.formats.files import printable
from gpugraph.formats.streams import widened

__all__ = ["Layer"]

#: Where Paddle puts the underscores when it turns `Conv2DTranspose` into `conv2d_transpose`.
_WORD_STARTS = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_MOST_KEYS_SHOWN = 10
_hook_numbers = itertools.count()


class HookRemoveHelper:
    """Returned when a hook is registered; `remove()` takes the hook off again."""

    def __init__(self, layer: Layer, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._layer, self._hooks, self._number = layer, hooks, next(_hook_numbers)
        hooks[self._number] = hook
        _changed(layer)

    def remove(self) -> None:
        self._hooks.pop(self._number, None)
        _changed(self._layer)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _changed(layer: Layer) -> None:
    vars(layer)["_gpugraph_version"] = object()
    Revision.advance()


def _register(layer: Layer, table: str, name: str, value: Any) -> None:
    if table not in vars(layer):
        raise ArgumentError(f"{type(layer).__name__} must call super().__init__() first")
    vars(layer)[table][name] = value
    _changed(layer)


def _children(layer: Layer) -> list[Layer]:
    return [child for child in layer._sub_layers.values() if child is not None]


def _note_path(parameter: Parameter, path: str) -> None:
    """Keep the deepest path, which is the one from the outermost layer."""
    if path.count(".") >= (parameter._structured_name or "").count("."):
        parameter._structured_name = path


def _home(layer: Layer) -> Place | None:
    """Where the layer's parameters are, if it has any."""
    return next((parameter._place for parameter in layer.parameters()), None)


class Layer:
    """Subclass it, make parameters and sublayers in `__init__`, and compute in `forward`."""

    _parameters: OrderedDict[str, Parameter | None]
    _sub_layers: OrderedDict[str, Layer | None]
    # Subclasses use private names freely, so those that Paddle lacks start with `_gpugraph`.
    _gpugraph_training: bool
    #: Replaced at every change to the layer, so that a compiled form can tell that it is stale.
    _gpugraph_version: object

    def __init__(self, name_scope: str | None = None, dtype: Any = VarType.FP32) -> None:
        if name_scope is None:
            name_scope = _WORD_STARTS.sub("_", type(self).__name__).lower()
        vars(self).update(
            _parameters=OrderedDict(), _sub_layers=OrderedDict(), _gpugraph_training=True
        )
        self._full_name = state.names(name_scope)
        self._dtype = dtype
        self._forward_pre_hooks: dict[int, Callable[..., Any]] = {}
        self._forward_post_hooks: dict[int, Callable[..., Any]] = {}

    def full_name(self) -> str:
        """The layer's generated name, such as `conv2d_0`."""
        return self._full_name

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        outer = state.stack_training
        state.stack_training = outer is not False and self.training
        try:
            for hook in list(self._forward_pre_hooks.values()):
                changed = hook(self, inputs)
                if changed is not None:
                    inputs = changed if isinstance(changed, tuple) else (changed,)
            outputs = self.forward(*inputs, **kwargs)
            for hook in list(self._forward_post_hooks.values()):
                changed = hook(self, inputs, outputs)
                if changed is not None:
                    outputs = changed
            return outputs
        finally:
            state.stack_training = outer

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookRemoveHelper:
        """Call `hook(layer, inputs)` before `forward`; what it returns replaces the inputs."""
        return HookRemoveHelper(self, self._forward_pre_hooks, hook)

    def register_forward_post_hook(self, hook: Callable[..., Any]) -> HookRemoveHelper:
        """Call `hook(layer, inputs, outputs)` after `forward`; it may return other outputs."""
        return HookRemoveHelper(self, self._forward_post_hooks, hook)

    # Training and inference

    @property
    def training(self) -> bool:
        return self._gpugraph_training and not state.inference

    @training.setter
    def training(self, training: bool) -> None:
        vars(self)["_gpugraph_training"] = training

    def train(self) -> None:
        """Put this layer and its sublayers in training mode."""
        self.training = True
        for layer in _children(self):
            layer.train()
        state.last_training = True

    def eval(self) -> None:
        """Put this layer and its sublayers in inference mode. Gradients are still recorded."""
        self.training = False
        for layer in _children(self):
            layer.eval()
        state.last_training = False

    # Parameters and sublayers

    def create_parameter(
        self,
        shape: Sequence[int],
        attr: Attr = None,
        dtype: Any = "float32",
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Any:
        """A new Parameter, or None if `attr` is False. Assign it to an attribute to keep it."""
        return _create_parameter(self._full_name, shape, attr, dtype, is_bias, default_initializer)

    def add_parameter(self, name: str, parameter: Parameter | None) -> Parameter | None:
        if not isinstance(parameter, Parameter | None):
            raise ArgumentTypeError(f"{name} must be a Parameter, got {type(parameter).__name__}")
        _register(self, "_parameters", name, parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: Layer | None) -> Any:
        if not isinstance(sublayer, Layer | None):
            raise ArgumentTypeError(f"{name} must be a Layer, got {type(sublayer).__name__}")
        _register(self, "_sub_layers", name, sublayer)
        return sublayer

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        for table in ("_parameters", "_sub_layers"):
            if name in own.get(table, ()):
                return own[table][name]
        if name in ("_gpugraph_training", "_full_name", "_parameters", "_sub_layers"):
            raise AttributeError(f"{type(self).__name__} must call super().__init__() first")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        parameters, layers = own.get("_parameters", {}), own.get("_sub_layers", {})
        if isinstance(value, Parameter) or name in parameters:
            self.add_parameter(name, value)
            own.pop(name, None)
            layers.pop(name, None)
        elif isinstance(value, Layer) or name in layers:
            self.add_sublayer(name, value)
            own.pop(name, None)
        else:
            object.__setattr__(self, name, value)
            if name != "training":
                _changed(self)

    def __delattr__(self, name: str) -> None:
        if name in self._parameters:
            del self._parameters[name]
        elif name in self._sub_layers:
            del self._sub_layers[name]
        else:
            object.__delattr__(self, name)
        _changed(self)

    def named_sublayers(
        self,
        prefix: str = "",
        include_sublayers: bool = True,
        include_self: bool = False,
        layers_set: set[Layer] | None = None,
    ) -> Iterator[tuple[str, Layer]]:
        """Each layer below this one, once, with its dotted path."""
        seen = set() if layers_set is None else layers_set
        if self in seen:
            return
        seen.add(self)
        if include_self:
            yield prefix, self
        for name, layer in self._sub_layers.items() if include_sublayers else ():
            if layer is not None:
                yield from layer.named_sublayers(_joined(prefix, name), True, True, seen)

    def sublayers(self, include_sublayers: bool = True) -> list[Layer]:
        return [layer for _, layer in self.named_sublayers("", include_sublayers)]

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, with its dotted path; batch-norm statistics are among them."""
        seen: set[int] = set()
        for path, layer in self.named_sublayers("", include_sublayers, include_self=True):
            for name, parameter in layer._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    _note_path(parameter, _joined(path, name))
                    yield _joined(prefix, _joined(path, name)), parameter

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters("", include_sublayers)]

    def clear_gradients(self) -> None:
        """Set the gradients of the trainable parameters to zeros."""
        for parameter in self.parameters():
            if parameter.trainable:
                parameter.clear_gradient()

    # Weights

    def state_dict(
        self,
        destination: dict[str, Parameter] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
    ) -> dict[str, Parameter]:
        """The parameters themselves, by dotted path. A shared one appears under each path."""
        found = StateDict() if destination is None else destination
        if destination is None:
            Layer.parameters(self, include_sublayers)  # tells each its path
        for name, parameter in self._parameters.items():
            if parameter is not None:
                found[structured_name_prefix + name] = parameter
        for name, layer in self._sub_layers.items() if include_sublayers else ():
            if layer is not None:
                layer.state_dict(found, True, f"{structured_name_prefix}{name}.")
        return found

    def set_dict(
        self,
        stat_dict: Mapping[str, Any],
        include_sublayers: bool = True,
        use_structured_name: bool = True,
    ) -> None:
        """Set every parameter from arrays or tensors, by path or else by parameter name.

        A loaded checkpoint that has only parameter names is matched by those.
        If any is missing or does not fit, nothing is changed and the error lists them.
        """
        own = self.state_dict(include_sublayers=include_sublayers)
        loaded = isinstance(stat_dict, StateDict)
        names = stat_dict.get(NAME_TABLE) or getattr(stat_dict, "names", None) or {}
        # The checkpoints of Paddle 1.6 and of static programs have only variable names.
        by_variable = not use_structured_name or (loaded and not names)
        keys = match(own, stat_dict, names, use_structured_name, by_variable)
        arrays, problems = {}, []
        for path, parameter in own.items():
            if path not in keys:
                problems.append(f"{path if use_structured_name else parameter.name} is missing")
                continue
            value = stat_dict[keys[path]]
            # uint16 stands for bfloat16 in files, but 1.x scripts use it to pass float16.
            bits = isinstance(value, np.ndarray) and value.dtype == np.uint16
            if bits and (loaded or parameter._dtype != np.float16):
                value = widened(value)
            try:
                arrays[path] = parameter._fitting(value, keys[path])
            except Error as error:
                problems.append(str(error))
        if problems:
            raise WeightsError("set_dict changed nothing:\n  " + "\n  ".join(problems))
        for path, array in arrays.items():
            value, parameter = stat_dict[keys[path]], own[path]
            parameter._assign(array)
            if isinstance(value, Parameter):
                parameter._stored_name = value.name
            elif loaded or names or keys[path] != path:
                parameter._stored_name = stored_name(path, keys[path], names)
        used = {*keys.values(), NAME_TABLE}
        if include_sublayers and (unused := [key for key in stat_dict if key not in used]):
            warnings.warn(f"set_dict did not use {_some(unused)}", stacklevel=2)

    load_dict = set_dict

    def __repr__(self) -> str:
        shapes = [f"{n}={list(p._shape)}" for n, p in self._parameters.items() if p is not None]
        head = f"{type(self).__name__}({', '.join(shapes)})"
        children = (f"\n{name}: {layer!r}" for name, layer in self._sub_layers.items())
        return head + "".join(children).replace("\n", "\n  ")


def _some(keys: Sequence[object]) -> str:
    rest = len(keys) - _MOST_KEYS_SHOWN
    more = [f"and {rest} more"] if rest > 0 else []
    return printable(", ".join([*map(str, keys[:_MOST_KEYS_SHOWN]), *more]))
