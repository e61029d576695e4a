"""The Tensor: an array on a place, and its node on the tape.

No kernel writes to a tensor's array. `set_value` and the optimizers give the tensor a new one, so
views, saved values, traced programs and packed weights can all hold an array without copying it.
The exceptions are memory shared with code outside gpugraph, and memory that a plan has lent and
will update in place. `_shared` marks both.
"""

from __future__ import annotations

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType, Shape
from gpugraph.backends.precision import BFLOAT16, decoded, is_float, name_of
from gpugraph.core.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    TENSOR_TYPES,
    VarType,
    array_dtype,
    conversion_advice,
)
from gpugraph.core.exchange import import_array
from gpugraph.core.modes import current_place, outside_guard, state
from gpugraph.core.narrowing import Narrowing
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.core.tape import LOST, Node, lost_gradient
from gpugraph.errors import ArgumentTypeError, DTypeError, ShapeError

#: In `_shared`, for memory that gpugraph itself will overwrite, unless the tensor takes a copy.
LENT: Any = "lent"
#: By thread, what is told of each tensor before it changes. Empty outside compiled steps.
journals: dict[int, Callable[[Tensor], None]] = {}
_new = object.__new__
_numbers = itertools.count()


class _Revision:
    """Changes whenever any tensor or layer is modified, so that caches can skip their checks."""

    __slots__ = ("current",)

    def __init__(self) -> None:
        self.current = object()

    def advance(self) -> None:
        self.current = object()


revision = _Revision()


class Cleared:
    """Stands for a gradient of zeros until somebody needs it."""

    def __init__(self) -> None:
        self._cleared = self  # what clearing it gives, as for a sparse gradient

    def zeros_for(self, x: Tensor) -> Tensor:
        return wrap(x._place._backend.full(x._shape, 0, x._dtype), x._place)


ZEROS = Cleared()


class Tensor:
    """An n-dimensional array on a place: Paddle's `VarBase`. Make one with `to_variable`."""

    # The slots after `_shared` stay unset until they are used, which keeps operators cheap.
    __slots__ = (  # noqa: RUF023
        "_data",
        "_place",
        "_node",
        "_shared",
        "_parked",
        "_stops",
        "_name",
        "_persistable",
        "__dict__",  # Paddle 1.6's tensors took any attribute, as in `label.trainable = False`
        "_lod",
        "__weakref__",
    )
    _data: Array
    _place: Place
    #: None while gradients are stopped; `_parked` then keeps any node that the tensor had.
    _node: Node | None
    _parked: Node | None
    _stops: bool
    _shared: bool
    _lod: tuple[tuple[int, ...], ...]

    #: Whether it is a variable of a static graph, which has no values.
    _is_symbolic: ClassVar[bool] = False
    __array_priority__ = 100  # so that `numpy_scalar * tensor` is a Tensor

    def __init__(
        self,
        value: Any,
        place: Place | None = None,
        persistable: bool = False,
        zero_copy: bool | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(value, VarType):
            # Paddle's other form, (dtype, shape, name, type, persistable), is for `assign` to fill.
            others: Any = persistable, name
            name, persistable = others
            value, place, zero_copy = np.empty(0, array_dtype(value, FLOAT32)), None, False
        self._place = place or current_place("Tensor")
        self._data, self._shared = import_array(value, self._place, zero_copy)
        self._node = None
        self._name = name
        self._persistable = persistable

    # Description

    @property
    def _shape(self) -> Shape:
        shape: Shape = self._data.shape
        return shape

    @property
    def _dtype(self) -> DType:
        dtype: DType = self._data.dtype
        return dtype

    @property
    def shape(self) -> list[int]:
        if state.tracer is None:
            return list(self._data.shape)
        sizes: list[int] = state.tracer.sizes(self)
        return sizes

    @property
    def dtype(self) -> VarType:
        return TENSOR_TYPES[self._dtype]

    @property
    def type(self) -> VarType:
        return VarType.LOD_TENSOR

    @property
    def place(self) -> Place:
        return self._place

    @property
    def name(self) -> str:
        name = getattr(self, "_name", None)
        if not name:
            name = self._name = f"generated_var_{next(_numbers)}"
        return name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @property
    def persistable(self) -> bool:
        return getattr(self, "_persistable", False)

    @persistable.setter
    def persistable(self, persistable: bool) -> None:
        self._persistable = persistable

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentTypeError("a tensor of shape [] has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        # NumPy shows both ends of every axis, which for many axes is thousands of values.
        axes = sum(n > 2 for n in self._shape)
        ends = None if axes < 4 else 2 if axes == 4 else 1
        values = np.array2string(self._host(), separator=", ", prefix="  ", edgeitems=ends)
        return (
            f"{type(self).__name__}(name={self.name!r}, shape={list(self._shape)}, "
            f"dtype={name_of(self._dtype)}, place={self._place}, "
            f"stop_gradient={self.stop_gradient},\n  {values})"
        )

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        return repr(self)

    # Gradients

    @property
    def stop_gradient(self) -> bool:
        return self._node is None

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        node = self._any_node()
        if node is None and not stop:
            node = Node(self._shape)
            node.owners = [weakref.ref(self)]
        if node is not None:
            node.stopped = bool(stop) or not is_float(self._dtype)
        self._node, self._parked = (None, node) if stop else (node, None)
        self._stops = bool(stop)

    def _told_to_stop(self) -> bool:
        """Whether `stop_gradient` was set to True, as opposed to being so by default."""
        return getattr(self, "_stops", False)

    def _any_node(self) -> Node | None:
        return self._node or getattr(self, "_parked", None)

    def _grad_ivar(self) -> Tensor | None:
        """The gradient as a Tensor, under Paddle's name for it."""
        node = self._node or self._any_node()
        if node is None:
            return None
        if isinstance(node.grad, Cleared):
            node.grad = node.grad.zeros_for(self)
        elif type(node.grad) is partial:  # left by a backward pass that scaled its loss
            node.grad = node.grad()
        grad: Tensor | None = node.grad
        if grad is LOST:
            raise lost_gradient()
        return grad

    def _grad_name(self) -> str:
        return f"{self.name}@GRAD"

    @property
    def _ivar(self) -> Tensor:
        """Paddle 1.6 keeps a tensor's values and gradient in an inner object of this name."""
        return self

    def gradient(self) -> NDArray[Any] | None:
        """A copy of what the last `backward` that reached this tensor left, or None."""
        grad = self._grad_ivar()
        return None if grad is None else grad.numpy()

    def clear_gradient(self) -> None:
        """Set the gradient to zeros, if there is one."""
        node = self._node or self._any_node()
        if node is not None and node.grad is not None:
            node.grad = getattr(node.grad, "_cleared", ZEROS)

    # Values

    def _host(self) -> NDArray[Any]:
        return decoded(self._place._backend.to_host(self._data))

    def _note_read(self) -> None:
        if state.tracer is not None:
            state.tracer.note_read(self)

    def numpy(self) -> NDArray[Any]:
        """A copy of the values, on the host. NumPy has no bfloat16, so that becomes float32."""
        self._note_read()
        return self._host()

    def _value_on(self, place: Place) -> Array:
        """The present values as an array on `place` that nobody will change."""
        if place is not self._place:
            return place._upload(self._place._backend.to_host(self._data))
        if not self._shared:
            return self._data
        self._reclaim()
        return place._backend.copy(self._data) if self._shared else self._data

    def _reclaim(self) -> None:
        """Move out of lent memory. One copy then serves all readers until the next update."""
        if self._shared is LENT:
            backend = self._place._backend
            self._data, self._shared = backend.freeze(backend.copy(self._data)), False
            revision.advance()  # a plan that updates the lent memory has to lend it again

    def _note_change(self) -> None:
        if note := journals.get(threading.get_ident()):
            note(self)

    def _copy_to(self, place: Place, blocking: bool = True) -> Tensor:
        """The values on another place, under Paddle's name for that."""
        self._note_read()
        return wrap(self._value_on(place), place)

    def _assign(self, array: Array) -> None:
        """Take on new values of the same shape and dtype."""
        revision.current = object()  # `advance`, without the call
        if journals:
            self._note_change()
        if self._shared is True and getattr(getattr(self._data, "flags", None), "writeable", True):
            self._place._backend.copy(array, out=self._data)
        else:
            self._data, self._shared = array, False

    def _fitting(self, value: Any, what: str) -> Array:
        """`value` as an array that `_assign` can take."""
        if isinstance(value, Tensor):
            array = value._value_on(self._place)
        elif isinstance(value, np.ndarray) and value.dtype == np.uint16:
            advice = conversion_advice(value.dtype, self._dtype)  # Paddle refuses it too
            raise DTypeError(f"expected {name_of(self._dtype)}, got uint16; {advice}").about(what)
        else:
            array, _ = import_array(value, self._place, False)
        if array.shape != self._shape:
            problem = f"expected shape {list(self._shape)}, got {list(array.shape)}"
            raise ShapeError(problem).about(what)
        if self._dtype == FLOAT32 and array.dtype == FLOAT64 and Narrowing.permits(what):
            return self._place._upload(self._place._backend.to_host(array).astype(FLOAT32))
        if array.dtype == self._dtype:
            return array
        own, pair = name_of(self._dtype), {array.dtype, self._dtype}
        # Scripts see bfloat16 as float32, and do not choose what mixed precision makes float16.
        if pair == {BFLOAT16, FLOAT32} or (state.amp and pair == {FLOAT16, FLOAT32}):
            return self._place._backend.elementwise(f"to_{own}", 1)(array)
        advice = conversion_advice(array.dtype, self._dtype)
        raise DTypeError(f"expected {own}, got {name_of(array.dtype)}; {advice}").about(what)

    def set_value(self, value: Any) -> None:
        """Replace the values by those of an array or Tensor of the same shape and dtype."""
        array = self._fitting(value, f"set_value of {self.name}")
        if state.tracer is not None:
            state.tracer.note_write(self, value)
        self._assign(array)

    def _become(self, result: Tensor) -> None:
        """Serve as the output of the operator that made `result`."""
        if result._is_symbolic:
            raise outside_guard("writing to a tensor that has values")
        fits = (self._shape, self._dtype) == (result._shape, result._dtype)
        stores = self.persistable and self._shape != (0,)  # an empty one waits to be filled
        if journals:
            self._note_change()
        if stores or (self._shared is True and fits):
            self.set_value(result)
        else:
            if state.tracer is not None:
                state.tracer.note_write(self, result)
            self._place, self._shared = result._place, False
            self._assign(result._data)
        if not stores:
            self._node, self._parked = result._node, None

    def _item(self, kind: str) -> Any:
        if math.prod(self._shape) != 1:
            raise ShapeError(
                f"only a tensor of one element converts to {kind}; "
                f"this one has shape {list(self._shape)}"
            )
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self._item("float"))

    def __int__(self) -> int:
        return int(self._item("int"))

    def __index__(self) -> int:
        if is_float(self._dtype):
            raise DTypeError(f"a {name_of(self._dtype)} tensor cannot serve as an index or a size")
        return int(self)

    def __bool__(self) -> bool:
        if state.tracer is not None and math.prod(self._shape) == 1:
            truth: bool = state.tracer.truth(self)
            return truth
        # Paddle counts negative numbers as false.
        return bool(self._item("bool") > 0)

    # Export

    def _exported(self) -> Array:
        """The array, for code that may write to it."""
        self._note_read()
        if state.capture is not None:
            state.capture.abandon("shares a tensor's memory")
        if self._shared is not True:
            # Others may hold the present array, relying on it never to change.
            self._data, self._shared = self._place._backend.copy(self._data), True
            revision.advance()
        return self._data

    def _for_others(self) -> Array:
        if self._dtype == BFLOAT16:  # they would read its bits as integers
            raise DTypeError("a bfloat16 tensor cannot be shared; use .astype('float32')")
        return self._exported()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is not False:
            return np.asarray(self.numpy(), dtype)
        if isinstance(self._place, CUDAPlace) or (dtype is not None and dtype != self._dtype):
            raise ValueError(f"this {self._dtype} tensor on {self._place} would need a copy")
        return np.asarray(self._for_others()).view()

    def __dlpack__(self, **options: Any) -> Any:
        with self._place._backend.exporting():
            return self._for_others().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = self._data.__dlpack_device__()
        return device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not isinstance(self._place, CUDAPlace):
            raise AttributeError(f"a tensor on {self._place} has no __cuda_array_interface__")
        with self._place._backend.exporting():
            interface: dict[str, Any] = self._for_others().__cuda_array_interface__
        return interface

    # Copies keep the values and settings, but no gradient and no history.

    def _settings(self) -> dict[str, Any]:
        own = {"name": self.name, "persistable": self.persistable}
        return {**own, "stop_gradient": self.stop_gradient, **vars(self)}

    def __reduce__(self) -> tuple[Any, ...]:
        self._note_read()
        stored = self._place._backend.to_host(self._data)
        return _unpickle, (type(self), stored, self._place, self._settings())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        self._note_read()
        settings = copy.deepcopy(self._settings(), memo)
        return _rebuild(type(self), self._value_on(self._place), self._place, settings)

    __hash__ = object.__hash__  # by identity, though `==` compares elements

    if TYPE_CHECKING:  # ops/methods.py adds these, with the other arithmetic and comparisons.
        __add__: ClassVar[Callable[[Tensor, Tensor | float], Tensor]]
        __sub__: ClassVar[Callable[[Tensor, Tensor | float], Tensor]]
        __mul__: ClassVar[Callable[[Tensor, Tensor | float], Tensor]]
        __getitem__: ClassVar[Callable[[Tensor, Any], Tensor]]
        value: ClassVar[Callable[[Tensor], Any]]  # from fluid/lod_tensor.py


class Parameter(Tensor):
    """A tensor that a Layer owns and an optimizer updates."""

    trainable: bool
    optimize_attr: dict[str, Any]
    regularizer: Any
    do_model_average: bool
    is_distributed = False
    # Generated names differ in a rebuilt model. These two let an optimizer find its saved state.
    #: The variable name that the values had in the file they were loaded from.
    _stored_name: str | None = None
    #: The path from the outermost layer that has listed this parameter.
    _structured_name: str | None = None

    def _assign(self, array: Array) -> None:
        if self._shared or journals:
            super()._assign(array)
        if not self._shared:
            revision.current = object()
            self._data = self._place._backend.freeze(array)


def wrap(array: Array, place: Place, kind: type[Tensor] = Tensor) -> Tensor:
    """A tensor over an array that nobody will change."""
    tensor = _new(kind)
    tensor._data = array
    tensor._place = place
    tensor._node = None
    tensor._shared = False
    return tensor


def _rebuild(kind: type[Tensor], array: Array, place: Place, settings: dict[str, Any]) -> Tensor:
    tensor = wrap(place._backend.freeze(array), place, kind)
    for name, value in settings.items():
        setattr(tensor, name, value)
    return tensor


def _unpickle(
    kind: type[Tensor], values: NDArray[Any], place: Place, settings: dict[str, Any]
) -> Tensor:
    return _rebuild(kind, place._upload(values), place, settings)


def new_parameter(initial: Tensor, name: str, **settings: Any) -> Parameter:
    settings.update(name=name, persistable=True, stop_gradient=False)
    parameter = _rebuild(Parameter, initial._value_on(initial._place), initial._place, settings)
    assert isinstance(parameter, Parameter)
    return parameter


def to_variable(value: Any, name: str | None = None, zero_copy: bool | None = None) -> Tensor:
    """A Tensor on the guard's place, from a NumPy, CuPy or DLPack array.

    Memory that is already on the place is shared, unless `zero_copy` is False or a NumPy array is
    strided, read-only or byte-swapped. `zero_copy=True` raises rather than copy.
    """
    place = current_place("to_variable")
    if isinstance(value, Tensor):
        return value
    return Tensor(value, place, zero_copy=zero_copy, name=name)
