"""`compile`: a Layer or Program as a folded, fused and planned callable."""

from __future__ import annotations

import threading
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpugraph.backends import precision
from gpugraph.backends.layout import DType
from gpugraph.core.display import counted
from gpugraph.core.dtypes import FLOAT16, FLOAT32, numpy_dtype
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import state, switched
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor, revision, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, PerformanceWarning
from gpugraph.fluid.dygraph._snapshot import Snapshot
from gpugraph.fluid.dygraph.layers import Layer, _home
from gpugraph.graph.executable import Executable
from gpugraph.graph.fold import fuse_bn
from gpugraph.graph.nesting import leaves, mapped
from gpugraph.graph.program import Program, arrays_on_place, is_feed, on_place, one_or_list
from gpugraph.graph.sizes import BakedSizeError
from gpugraph.graph.tracer import Tracer
from gpugraph.ops.primitives.declare import Spec

#: Each input shape has an arena of its own; the least recently used ones are dropped.
_MOST_SHAPES = 8


def _remember(cache: OrderedDict[Any, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _MOST_SHAPES:
        cache.popitem(last=False)


class CompiledModel(ABC):
    """What `compile` returns. It keeps its place, needs no guard, and records no gradients."""

    def __init__(self, source: Any, place: Place, allowed: DType = FLOAT32) -> None:
        self.place = place
        self._allowed = allowed
        self._source = source
        self._executables: OrderedDict[Hashable, Executable] = OrderedDict()
        self._lock = threading.RLock()

    @abstractmethod
    def _feeds(self, inputs: Sequence[Any]) -> tuple[list[Any], Hashable]:
        """The arrays among the inputs, and whatever else about them needs its own executable."""

    @abstractmethod
    def _specialise(
        self, inputs: Sequence[Any], feeds: list[Spec], form: Hashable
    ) -> Executable: ...

    def _drop_stale(self) -> None:  # noqa: B027
        """Forget whatever was built from weights that have changed since."""

    def __call__(self, *inputs: Any) -> Tensor | list[Tensor]:
        """Run on tensors or arrays in feed order. Returns one new Tensor, or a list of them."""
        place = self.place
        given, form = self._feeds(inputs) if state.tracer is None else ([], None)
        # A trace has to see the operators, and a plan would hold for one LoD only.
        if state.tracer is not None or any(map(lod_of, given)):
            with switched(place=place, inference=True, recording=False):
                outputs = self._source(*arrays_on_place(inputs, place))
            return one_or_list([x for x in leaves(outputs) if x is not None])
        arrays = [on_place(value, place)._data for value in given]
        specs = [Spec(x.shape, x.dtype) for x in arrays]
        key = form, precision.switches, *specs
        with self._lock:
            self._drop_stale()
            executable = self._executables.get(key)
            if executable is None:
                with switched(place=place, recording=False):
                    executable = self._specialise(inputs, specs, form)
            _remember(self._executables, key, executable)
        return one_or_list(executable(arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self.place, self._allowed)

    def __repr__(self) -> str:
        source = self._source
        what = repr(source) if isinstance(source, Program) else type(source).__name__
        dtype = "bfloat16" if self._allowed == precision.BFLOAT16 else self._allowed.name
        plans = counted(len(self._executables), "input shape")
        return f"CompiledModel({what}, place={self.place}, dtype={dtype}, {plans} planned)"


class _CompiledProgram(CompiledModel):
    _source: Program

    def _feeds(self, inputs: Sequence[Any]) -> tuple[list[Any], Hashable]:
        return self._source._in_feed_order(inputs), None

    def _specialise(self, inputs: Sequence[Any], feeds: list[Spec], form: Hashable) -> Executable:
        return Executable(self._source, self.place, feeds, self._allowed)


def _form(nested: Any) -> Hashable:
    """The nesting of some inputs, with the values of those that are not arrays."""
    if isinstance(nested, dict):
        return dict, *((key, _form(value)) for key, value in nested.items())
    if isinstance(nested, list | tuple):
        return type(nested), *map(_form, nested)
    if is_feed(nested):
        return Tensor
    if nested is None or isinstance(nested, int | float | str | np.generic):
        return type(nested).__name__, repr(nested)
    raise ArgumentTypeError(
        "a compiled layer takes tensors, arrays, numbers, strings and None, in lists, tuples "
        f"and dicts, but got {type(nested).__name__}"
    )


class _CompiledLayer(CompiledModel):
    """Traces on demand, and again whenever the layer or a tensor that it read has changed."""

    _source: Layer

    def __init__(self, source: Layer, place: Place, allowed: DType = FLOAT32) -> None:
        super().__init__(source, place, allowed)
        self._was_unsettled = False
        self._forget()

    def _forget(self) -> None:
        self._executables.clear()
        #: The latest folded trace for each form of the inputs, to be tried on new shapes.
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        #: By id, each tensor that a trace read, with the array that it had.
        self._seen: dict[int, tuple[Any, Any]] = {}
        #: Those that share memory with outside code, with a host copy of their values instead.
        self._exposed: dict[int, tuple[Any, Any]] = {}
        self._versions: list[object] | None = None
        self._revision: object = None

    def _layer_versions(self) -> list[object]:
        return [layer._gpugraph_version for layer in (self._source, *self._source.sublayers())]

    def _is_stale(self) -> bool:
        for reference, values in self._exposed.values():
            tensor = reference()
            if tensor is not None and not np.array_equal(tensor._host(), values, equal_nan=True):
                return True
        if self._revision is revision.current:
            return False
        self._revision = revision.current
        return self._versions != self._layer_versions() or any(
            (tensor := reference()) is not None and tensor._data is not array
            for reference, array in self._seen.values()
        )

    def _drop_stale(self) -> None:
        if self._is_stale():
            self._forget()

    def _feeds(self, inputs: Sequence[Any]) -> tuple[list[Any], Hashable]:
        return [x for x in leaves(inputs) if is_feed(x)], _form(inputs)

    def _trace(self, inputs: Sequence[Any]) -> tuple[Program, Tracer]:
        home = _home(self._source) or self.place

        def stand_in(value: Any) -> Any:
            """A new tensor, since an input may also be one that the layer holds."""
            return wrap(on_place(value, home)._value_on(home), home) if is_feed(value) else value

        tracer, snapshot, arguments = Tracer(), Snapshot(self._source), mapped(inputs, stand_in)
        with switched(place=home, inference=True):
            program = tracer.finish(arguments, tracer.call(self._source, arguments))
        for source in tracer.sources.values():
            if (tensor := source.tensor()) is None:
                continue
            if tensor._shared:
                self._exposed[id(tensor)] = source.tensor, source.value._host()
            else:
                self._seen[id(tensor)] = source.tensor, source.value._data
        # A layer that changed itself may act differently next time, so it counts as stale.
        changes = snapshot.changes(tracer)
        if changes and self._was_unsettled:
            warnings.warn(
                f"forward keeps changing {changes[0].attribute}, so the compiled layer is traced "
                "again at every call; pass such state in and out instead",
                PerformanceWarning,
                stacklevel=4,
            )
        self._was_unsettled = bool(changes)
        self._versions, self._revision = None if changes else self._layer_versions(), None
        return program, tracer

    def _specialise(self, inputs: Sequence[Any], feeds: list[Spec], form: Hashable) -> Executable:
        kind = form, *((len(shape), dtype) for shape, dtype in feeds)
        if kind in self._programs:
            try:
                return Executable(self._programs[kind], self.place, feeds, self._allowed)
            except BakedSizeError:
                pass
        program, tracer = self._trace(inputs)
        program, _ = fuse_bn(program)
        if tracer.saw_all_uses:
            _remember(self._programs, kind, program)
        return Executable(program, self.place, feeds, self._allowed)


def _allowed_dtype(dtype: Any) -> DType:
    # By its name, which also covers the bfloat16 types of other packages.
    if getattr(dtype, "__name__", str(dtype)) == "bfloat16":
        return precision.BFLOAT16
    with suppress(TypeError):
        if (known := numpy_dtype(dtype)) in (FLOAT16, FLOAT32):
            return known
    raise ArgumentError(
        f"compile: dtype is {dtype!r}, but must be 'float32', 'float16' or 'bfloat16'"
    )


def compile(layer_or_program: Layer | Program, dtype: Any = "float32") -> CompiledModel:
    """An inference callable for the guard's place, specialised to each input shape at first use.

    A Layer runs as in `eval()`, whatever its mode, and always with its present weights. Outside a
    guard, the place is that of a Layer's parameters, or the CPU. A `dtype` of "float16" or
    "bfloat16" allows 16-bit weights and activations inside; sums, inputs and outputs keep theirs.
    """
    allowed = _allowed_dtype(dtype)
    if isinstance(layer_or_program, Program):
        return _CompiledProgram(fuse_bn(layer_or_program)[0], state.place or CPUPlace(), allowed)
    if isinstance(layer_or_program, Layer):
        return _CompiledLayer(
            layer_or_program, state.place or _home(layer_or_program) or CPUPlace(), allowed
        )
    raise ArgumentTypeError(
        f"compile takes a Layer or a Program, got {type(layer_or_program).__name__}"
    )
