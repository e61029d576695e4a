"""Layer, the base class of networks."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gpugraph.core.dtypes import FLOAT32, VarType, array_dtype
from gpugraph.core.modes import state, switched
from gpugraph.core.places import Place
from gpugraph.core.tape import open_spans
from gpugraph.core.tensor import Parameter, Tensor, revision
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid import _validation
from gpugraph.fluid.dygraph import _loading
from gpugraph.fluid.dygraph._old import Old, old_name
from gpugraph.fluid.dygraph._unbuilt import Incomplete
from gpugraph.fluid.initializer import Initializer
from gpugraph.fluid.layer_helper import LayerObjectHelper
from gpugraph.fluid.param_attr import Attr, _as_attr, _create_parameter
from gpugraph.formats.weights.checkpoints import StateDict

__all__ = ["Layer"]

#: Where Paddle puts the underscores when it turns `Conv2DTranspose` into `conv2d_transpose`.
_WORD_STARTS = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_hook_numbers = itertools.count()


def _advancing(method: Callable[..., Any]) -> Any:
    def change(*arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        revision.advance()
        return result

    return change


class Table(OrderedDict[Any, Any]):
    """A layer's parameters, sublayers or hooks. Programs edit these, which `compile` must see."""

    # The other methods of an OrderedDict that add items call `__setitem__`.
    __setitem__ = _advancing(OrderedDict.__setitem__)
    __delitem__ = _advancing(OrderedDict.__delitem__)
    pop = _advancing(OrderedDict.pop)
    popitem = _advancing(OrderedDict.popitem)
    clear = _advancing(OrderedDict.clear)
    move_to_end = _advancing(OrderedDict.move_to_end)


class HookRemoveHelper:
    """Returned when a hook is registered; `remove()` takes the hook off again."""

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._number = hooks, next(_hook_numbers)
        hooks[self._number] = hook

    def remove(self) -> None:
        self._hooks.pop(self._number, None)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _register(layer: Layer, table: str, name: str, value: Any) -> None:
    if table not in vars(layer):
        raise ArgumentError(f"{type(layer).__name__} must call super().__init__() first")
    vars(layer)[table][name] = value


def _children(layer: Layer) -> list[Layer]:
    return [child for child in layer._sub_layers.values() if child is not None]


def _has_setter(layer: Layer, name: str) -> bool:
    return getattr(getattr(type(layer), name, None), "fset", None) is not None


def _every_parameter(layer: Layer) -> list[Any]:
    """With repeats, and None for those that were registered so."""
    layers, seen = [layer], {id(layer)}
    found: list[Parameter | None] = []
    for each in layers:
        found += each._parameters.values()
        for child in each._sub_layers.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                layers.append(child)
    return found


def _note_path(parameter: Parameter, path: str) -> None:
    """Keep the deepest path, which is the one from the outermost layer."""
    if path.count(".") >= (parameter._structured_name or "").count("."):
        parameter._structured_name = path


def _home(layer: Layer) -> Place | None:
    """Where the layer's parameters are, if it has any."""
    return next((parameter._place for parameter in layer.parameters()), None)


class OwnParameter:
    """Declares a parameter's name on a class, for speed alone.

    `Layer.__getattr__` finds it too, but only after Python has raised and caught an error.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Layer | None, owner: type[Layer]) -> Any:
        if layer is None:
            return self
        # If that method has been replaced, the error makes Python ask the replacement.
        if owner.__getattr__ is _plain_getattr and self._name in layer._parameters:
            return layer._parameters[self._name]
        raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")


def _declares(attribute: Any) -> bool:
    return isinstance(attribute, OwnParameter)


class Layer:
    """Subclass it, make parameters and sublayers in `__init__`, and compute in `forward`."""

    _parameters: OrderedDict[str, Parameter | None]
    _sub_layers: OrderedDict[str, Layer | None]
    # Subclasses use private names freely, so those that Paddle lacks start with `_gpugraph`.
    _gpugraph_training: bool
    _gpugraph_built = False
    #: Whether a 1.6 constructor has left the parameters to the first call.
    _gpugraph_deferred = False
    #: Set by a 1.6 constructor.
    _gpugraph_old: Old | None = None
    #: The name that 1.6 would give this layer, if it was given a `name_scope`.
    _gpugraph_old_name: str | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # An `OwnParameter` must not hide what a later base has under its name.
        for name in {n for base in cls.__mro__ for n, x in vars(base).items() if _declares(x)}:
            found = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
            if _declares(found[0]) and (hidden := [x for x in found if not _declares(x)]):
                setattr(cls, name, hidden[0])

    def __init__(self, name_scope: str | None = None, dtype: Any = VarType.FP32) -> None:
        vars(self).update(_parameters=Table(), _sub_layers=Table(), _gpugraph_training=True)
        scope = self._gpugraph_old.name_scope if self._gpugraph_old else name_scope
        if scope is None:
            self._full_name = state.names(_WORD_STARTS.sub("_", type(self).__name__).lower())
        elif isinstance(scope, str):
            self._gpugraph_old_name = name = old_name(scope, self)
            self._full_name = name if self._gpugraph_old else state.names(scope)
            state.names.old_scopes[self._full_name] = name
            state.names.seen_old |= self._gpugraph_old is not None
        else:
            raise ArgumentTypeError(f"name_scope must be a string, got {scope!r}")
        self._dtype = dtype
        self._forward_pre_hooks: dict[int, Callable[..., Any]] = Table()
        self._forward_post_hooks: dict[int, Callable[..., Any]] = Table()

    @functools.cached_property
    def _helper(self) -> LayerObjectHelper:
        return LayerObjectHelper(self._full_name)

    def full_name(self) -> str:
        """The layer's generated name, such as `conv2d_0`."""
        return self._full_name

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def backward(self, *inputs: Any) -> NoReturn:
        raise ArgumentError("a Layer has no backward; call backward() on the loss")

    def _build_once(self, *inputs: Any, **kwargs: Any) -> None:
        """Runs before the first `forward`, with its arguments."""

    @property
    def _built(self) -> bool:
        return self._gpugraph_built

    @_built.setter
    def _built(self, built: bool) -> None:
        vars(self)["_gpugraph_built"] = built

    def _gpugraph_will_build(self) -> bool:
        """Whether the first call, which is yet to come, may make parameters."""
        return not self._gpugraph_built and type(self)._build_once is not Layer._build_once

    def _gpugraph_build(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if state.translation is not None:
            state.translation.check_built(self)
        after = vars(self).get("_gpugraph_after_build")
        before = set(map(id, Layer.parameters(self))) if after else set()
        with switched(tracer=None):
            self._build_once(*inputs, **kwargs)
            _loading.set_waiting(self)
            if after and (new := [p for p in Layer.parameters(self) if id(p) not in before]):
                after(new)
        vars(self)["_gpugraph_built"] = True

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        outer = state.stack_training
        state.stack_training = training = outer is not False and self.training
        try:
            if outer is not False and (
                not training or (outer is None and (state.all_in_eval or open_spans))
            ):
                _validation.note_call(self, outer is None)
            if self._forward_pre_hooks:
                for hook in list(self._forward_pre_hooks.values()):
                    if (changed := hook(self, inputs)) is not None:
                        inputs = changed if isinstance(changed, tuple) else (changed,)
            if not self._gpugraph_built:
                self._gpugraph_build(inputs, kwargs)
            if state.translation is None:
                outputs = self.forward(*inputs, **kwargs)
            else:
                outputs = state.translation.forward(self, inputs, kwargs)
            if self._forward_post_hooks:
                for hook in list(self._forward_post_hooks.values()):
                    if (changed := hook(self, inputs, outputs)) is not None:
                        outputs = changed
            return outputs
        finally:
            state.stack_training = outer

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookRemoveHelper:
        """Call `hook(layer, inputs)` before `forward`; what it returns replaces the inputs."""
        return HookRemoveHelper(self._forward_pre_hooks, hook)

    def register_forward_post_hook(self, hook: Callable[..., Any]) -> HookRemoveHelper:
        """Call `hook(layer, inputs, outputs)` after `forward`; it may return other outputs."""
        return HookRemoveHelper(self._forward_post_hooks, hook)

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
        state.last_training, state.all_in_eval = True, False
        _validation.note_train()

    def eval(self) -> None:
        """Put this layer and its sublayers in inference mode. Gradients are still recorded."""
        self.training = False
        for layer in _children(self):
            layer.eval()
        state.last_training = False
        _validation.note_eval(self)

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
        sizes: Any = shape
        if isinstance(attr, list | tuple) and isinstance(sizes, Attr):
            sizes, attr = attr, sizes  # the order of Paddle 1.6
        owner, old = self._full_name, self._gpugraph_old_name
        if old is None or attr is False:
            return _create_parameter(owner, sizes, attr, dtype, is_bias, default_initializer)
        # Paddle 1.6 puts the layer's name before a given one, so that many layers can use it.
        attr = copy.copy(_as_attr(attr))
        given, taken = attr.name, state.names.parameters
        as_old = state.names.seen_old or self._gpugraph_old is not None
        owner = old if as_old else owner
        if given and (as_old or given in taken):
            attr.name = f"{old}.{given}"
            if attr.name in taken:
                attr.name = state.names(attr.name)
        made: Any = _create_parameter(owner, sizes, attr, dtype, is_bias, default_initializer)
        made._old_name = f"{old}.{given or made.name.rpartition('.')[2]}"
        return made

    def create_variable(
        self,
        name: str | None = None,
        persistable: bool | None = None,
        dtype: Any = None,
        type: Any = None,
    ) -> Tensor:
        """An empty Tensor, for an operator or `assign` to fill."""
        full_name = f"{self._full_name}.{name or '_generated_var'}"
        full_name = full_name if name else state.names(full_name)
        made: Tensor
        if state.place is None:
            made = self._helper.create_variable(
                name=full_name, dtype=dtype, persistable=persistable
            )
        else:
            empty = np.empty(0, array_dtype("float32" if dtype is None else dtype, FLOAT32))
            made = Tensor(empty, persistable=bool(persistable), zero_copy=False, name=full_name)
        return made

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
        if name in own.get("_parameters", ()):
            return own["_parameters"][name]
        if name in own.get("_sub_layers", ()):
            return own["_sub_layers"][name]
        if self._gpugraph_old and name in self._gpugraph_old.aliases:
            return getattr(self, self._gpugraph_old.aliases[name])
        if name in ("weight", "bias") and own.get("_gpugraph_deferred"):
            raise AttributeError(
                f"{type(self).__name__} was given a name_scope, so it has no {name} until its "
                "first call"
            )
        if name in ("_gpugraph_training", "_full_name", "_parameters", "_sub_layers"):
            raise AttributeError(f"{type(self).__name__} must call super().__init__() first")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        parameters, layers = own.get("_parameters", {}), own.get("_sub_layers", {})
        if old := self._gpugraph_old:
            name = old.aliases.get(name, name)
        if isinstance(value, Parameter | Layer) and _has_setter(self, name):
            object.__setattr__(self, name, value)
        if old and name in parameters and type(value) is Tensor:
            # In 1.6 a computed tensor hides the parameter, which stays in `parameters()`.
            own[name] = value
            revision.advance()
        elif isinstance(value, Parameter) or name in parameters:
            self.add_parameter(name, value)
            own.pop(name, None)
            layers.pop(name, None)
        elif isinstance(value, Layer) or name in layers:
            self.add_sublayer(name, value)
            own.pop(name, None)
        else:
            object.__setattr__(self, name, value)
            if name != "training":
                revision.advance()

    def __delattr__(self, name: str) -> None:
        if name in self._parameters:
            del self._parameters[name]
        elif name in self._sub_layers:
            del self._sub_layers[name]
        else:
            object.__delattr__(self, name)
        revision.advance()

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._parameters, *self._sub_layers})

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
        found = [parameter for _, parameter in self.named_parameters("", include_sublayers)]
        if not state.names.seen_old:
            return found
        layers = self.named_sublayers("", include_sublayers, include_self=True)
        waiting = [layer for _, layer in layers if layer._gpugraph_deferred]
        return Incomplete(found, waiting) if waiting else found

    def clear_gradients(self) -> None:
        """Set the gradients of the trainable parameters to zeros."""
        own = type(self).parameters is Layer.parameters
        # Every training step comes here, so the walk does not spell out each parameter's path.
        for parameter in _every_parameter(self) if own else self.parameters():
            if parameter is not None and parameter.trainable:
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
        Parameters that a first call has yet to make are set, and checked, by that call.
        """
        _loading.set_dict(self, stat_dict, include_sublayers, use_structured_name)

    load_dict = set_dict

    def __repr__(self) -> str:
        from gpugraph.fluid.dygraph._outline import outline

        return outline(self)


_plain_getattr = Layer.__getattr__
