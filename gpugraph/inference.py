"""`compile`: a Layer or Program as a folded, fused and planned callable."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import FLOAT32, numpy_dtype
from gpugraph.core.modes import state, switched
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Revision, Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.executable import Executable
from gpugraph.graph.fold import fuse_bn
from gpugraph.graph.program import Program, leaves, on_place, one_or_list
from gpugraph.graph.sizes import BakedSizeError
from gpugraph.graph.tracer import Tracer
from gpugraph.ops.primitives.declare import Spec

#: Each input shape has an arena of its own; the least recently used ones are dropped.
_MOST_SHAPES = 8


class CompiledModel:
    """What `compile` returns. It keeps its place, needs no guard, and records no gradients."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._executables: OrderedDict[Any, Executable] = OrderedDict()
        self._lock = threading.RLock()

    def _specialise(self, inputs: Sequence[Any], feeds: list[Tensor], form: Any) -> Executable:
        raise NotImplementedError

    def _refresh(self) -> None:
        """Drop whatever was built from weights that have changed since."""

    def _form(self, inputs: Sequence[Any]) -> Any:
        """Whatever about the inputs, apart from their shapes, needs its own executable."""

    def __call__(self, *inputs: Any) -> Tensor | list[Tensor]:
        """Run on tensors or arrays in feed order. Returns one new Tensor, or a list of them."""
        place = self.place
        feeds = [on_place(value, place) for value in leaves(inputs)]
        if state.tracer is not None:
            for feed in feeds:
                feed._note_read()
        form = self._form(inputs)
        key = form, *((x._data.shape, x._data.dtype) for x in feeds)
        with self._lock:
            self._refresh()
            executable = self._executables.get(key)
            if executable is None:
                with switched(place=place, recording=False, tracer=None):
                    executable = self._executables[key] = self._specialise(inputs, feeds, form)
                if len(self._executables) > _MOST_SHAPES:
                    self._executables.popitem(last=False)
            self._executables.move_to_end(key)
        return one_or_list([wrap(out, place) for out in executable([x._data for x in feeds])])

    def __repr__(self) -> str:
        return f"CompiledModel(place={self.place}, {len(self._executables)} input shapes seen)"


def _specs(feeds: Sequence[Tensor]) -> list[Spec]:
    return [Spec(x._shape, x._dtype) for x in feeds]


class _CompiledProgram(CompiledModel):
    def __init__(self, program: Program, place: Place) -> None:
        super().__init__(place)
        self._program, _ = fuse_bn(program)

    def _specialise(self, inputs: Sequence[Any], feeds: list[Tensor], form: Any) -> Executable:
        return Executable(self._program, self.place, _specs(feeds))


def _nested_like(nested: Any, items: Any) -> Any:
    """`nested`, with its leaves taken from the iterator `items`."""
    if isinstance(nested, dict):
        return {key: _nested_like(value, items) for key, value in nested.items()}
    if isinstance(nested, list | tuple):
        rebuild = getattr(nested, "_make", type(nested))
        return rebuild([_nested_like(value, items) for value in nested])
    return next(items)


def _structure(nested: Any) -> Any:
    if isinstance(nested, dict):
        return dict, *((key, _structure(value)) for key, value in nested.items())
    if isinstance(nested, list | tuple):
        return type(nested), *map(_structure, nested)
    return None


class _CompiledLayer(CompiledModel):
    """Traces on demand, and again whenever the layer or a tensor that it read has changed."""

    def __init__(self, layer: Layer, place: Place) -> None:
        super().__init__(place)
        self._layer = layer
        self._forget()

    def _forget(self) -> None:
        self._executables.clear()
        #: The latest folded trace for each form of the inputs, to be tried on new shapes.
        self._programs: dict[Any, Program] = {}
        #: By id, each tensor that a trace read, with the array that it had.
        self._seen: dict[int, tuple[Any, Any]] = {}
        #: Those that share memory with outside code, with a host copy of their values.
        self._exposed: dict[int, tuple[Any, Any]] = {}
        self._versions: list[object] = []
        self._revision: object = None

    def _layer_versions(self) -> list[object]:
        return [layer._gpugraph_version for layer in (self._layer, *self._layer.sublayers())]

    def _is_stale(self) -> bool:
        for reference, values in self._exposed.values():
            tensor = reference()
            if tensor is not None and not np.array_equal(tensor._host(), values, equal_nan=True):
                return True
        if self._revision is Revision.current:
            return False
        self._revision = Revision.current
        return self._versions != self._layer_versions() or any(
            (tensor := reference()) is not None and tensor._data is not array
            for reference, array in self._seen.values()
        )

    def _refresh(self) -> None:
        if self._is_stale():
            self._forget()

    def _form(self, inputs: Sequence[Any]) -> Any:
        return _structure(inputs)

    def _specialise(self, inputs: Sequence[Any], feeds: list[Tensor], form: Any) -> Executable:
        kind = form, *((len(x._shape), x._dtype) for x in feeds)
        if kind in self._programs:
            try:
                return Executable(self._programs[kind], self.place, _specs(feeds))
            except BakedSizeError:
                pass
        tracer = Tracer()
        # Stand-ins, since an input may also be a tensor that the layer holds.
        arguments = _nested_like(inputs, (wrap(x._value_on(self.place), self.place) for x in feeds))
        with switched(inference=True):
            outputs = tracer.call(self._layer, arguments)
        program, _ = fuse_bn(tracer.finish(arguments, outputs))
        for source in tracer.sources.values():
            if (tensor := source.tensor()) is not None:
                self._seen.setdefault(id(tensor), (source.tensor, tensor._data))
                if tensor._shared:
                    self._exposed[id(tensor)] = source.tensor, source.value._host()
        self._versions = self._layer_versions()
        if not tracer.saw_values:
            self._programs[kind] = program
        return Executable(program, self.place, _specs(feeds))


def compile(layer_or_program: Layer | Program, dtype: Any = "float32") -> CompiledModel:
    """An inference callable for the guard's place, specialised to each input shape at first use.

    A Layer runs as in `eval()`, whatever its mode, and always with its present weights. Outside a
    guard, the place is that of a Layer's parameters, or the CPU.
    """
    try:
        supported = numpy_dtype(dtype) == FLOAT32
    except TypeError:
        supported = False
    if not supported:
        raise ArgumentError(f"compile: dtype is {dtype!r}, but only 'float32' is supported")
    if isinstance(layer_or_program, Program):
        return _CompiledProgram(layer_or_program, state.place or CPUPlace())
    if isinstance(layer_or_program, Layer):
        home = next((p._place for p in layer_or_program.parameters()), None)
        return _CompiledLayer(layer_or_program, state.place or home or CPUPlace())
    raise ArgumentTypeError(
        f"compile takes a Layer or a Program, got {type(layer_or_program).__name__}"
    )
