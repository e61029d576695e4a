"""Runs dygraph code outside a guard, so that it builds a static graph."""

from __future__ import annotations

import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gpugraph.core import tensor
from gpugraph.core.lines import Line, user_line
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import Error, ModeError, TraceWarning, UnsupportedError
from gpugraph.fluid._scope import Scope
from gpugraph.fluid.dygraph._tracing import warn_of_state
from gpugraph.fluid.dygraph.dygraph_to_static import _runtime
from gpugraph.fluid.dygraph.dygraph_to_static import _values as V
from gpugraph.fluid.dygraph.dygraph_to_static._heap import Heap, Name, contents, same
from gpugraph.fluid.dygraph.dygraph_to_static._source import is_users
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.initializer import NumpyArrayInitializer
from gpugraph.fluid.param_attr import _declared
from gpugraph.graph.nesting import leaves, map_nested
from gpugraph.static import builder
from gpugraph.static.program import Program, current_block, program_guard
from gpugraph.static.schedule import needed_ops
from gpugraph.static.variable import Variable

#: For each program, the tensors of dygraph mode that its persistables stand for, by name.
_CAPTURED: WeakKeyDictionary[Program, dict[str, Tensor]] = WeakKeyDictionary()


class Translation:
    """`state.translation`, while converted code runs. Variables, operators and layers ask it."""

    def __init__(self, is_apart: bool) -> None:
        #: Whether the layers belong to dygraph mode, and must not be left with variables.
        self._is_apart = is_apart
        #: How many branches and loops on tensors are being built.
        self.depth = 0
        #: The Python variables that could not be joined, each with the reason.
        self.unset: dict[Any, tuple[Name, str]] = {}
        #: The objects with an attribute that only some paths set, by their ids and its name.
        self.optional: dict[tuple[int, str], Any] = {}
        self._copied: list[tuple[Any, Any, Line]] = []
        #: The variables that act as NumPy arrays or numbers until the end.
        self.on_host: list[Variable] = []

    def captured(self, x: Tensor) -> Variable:
        """The persistable for a tensor, which the startup program gives its present values."""
        block = current_block().program.global_block()
        known = _CAPTURED.setdefault(block.program, {})
        name = x.name
        while name in block.vars and known.get(name) is not x:
            name += "_"
        if name not in block.vars:
            known[name], initializer = x, NumpyArrayInitializer(x._host())
            if isinstance(x, tensor.Parameter):
                settings = "trainable", "optimize_attr", "regularizer"
                described = {key: getattr(x, key) for key in settings}
                _declared(
                    {"name": name, "shape": x._shape, "dtype": x.dtype, **described}, initializer
                )
            else:
                builder.persistent(name, x._shape, x.dtype, initializer)
            block.vars[name].stop_gradient = x.stop_gradient
        return block.vars[name]

    def note_copy(self, original: Any, copy: Any) -> None:
        """On one path they are the same list or dict, so neither may change from now on."""
        if not isinstance(copy, tuple):
            self._copied += [(x, contents(x), user_line()) for x in (original, copy)]

    def check_copies(self) -> None:
        for x, held, line in self._copied:
            if not same(held, contents(x)):
                raise UnsupportedError(
                    f"a tensor decides which {type(x).__name__} is meant at {line}, and one of "
                    "them is changed later; copy it there"
                )

    def shape(self, x: Variable) -> Any:
        return V.lengths(x) if V.asked_by_user(2) and state.place is None else x._shape

    def check_truth(self) -> None:
        """A variable counts as true in a static graph, which here would drop a branch."""
        if V.asked_by_user(2):
            raise UnsupportedError(
                "the truth of a tensor is asked for in a way that cannot be converted. Use `if`, "
                "`while`, `and`, `or` or `not`, in a function that is no generator or property, "
                "and whose source file is as it was at import"
            )

    def forward(self, layer: Layer, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        block = current_block()
        start = block._end
        outputs = _runtime.bound(layer.forward, *inputs, **kwargs)()
        if not layer.training:  # which layers otherwise ignore in a static graph
            for op in (x for outer in block.ops[start : block._end] for x in outer.nested()):
                if op.has_attr("is_test") and (op.type == "dropout" or not layer._sub_layers):
                    op._set_attr("is_test", True)
        return outputs

    def check_built(self, layer: Layer) -> None:
        if self._is_apart and layer._gpugraph_will_build():
            raise ModeError(
                f"this {type(layer).__name__} makes its parameters at its first call; call it "
                "once in dygraph mode first"
            )

    def explained(self, error: Exception) -> Exception:
        """With the line of the user's code."""
        frames = traceback.walk_tb(error.__traceback__)
        lines = [Line(f.f_code.co_filename, n) for f, n in frames if is_users(f.f_globals)]
        if isinstance(error, NameError) and (named := re.search(r"'(\w+)'", str(error))):
            reasons = [why for name, why in self.unset.values() if name.name == named[1]]
            error = UnsupportedError(reasons[-1]) if reasons else error
        elif hasattr(error, "is_conditional") and not isinstance(error, Error):
            error = UnsupportedError(
                f"{error!r} is raised in a branch or a loop on a tensor, all of which run while "
                "the program is built"
            )
        return error.about(lines[-1]) if lines and isinstance(error, Error) else error


def _with_arrays(x: Any) -> Any:
    """Tensor arrays in place of the lists whose length depends on a tensor."""
    if V.is_open(x):
        return V.as_array(x).array
    if type(x) is dict:
        return {key: _with_arrays(item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        return getattr(x, "_make", type(x))(map(_with_arrays, x))
    return x


def translate(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Any, is_apart: bool = False
) -> Any:
    """Call the converted function, which builds into the current program."""
    if state.translation is not None:
        return _runtime.bound(function, *args, **kwargs)()
    translation = Translation(is_apart)
    try:
        with switched(translation=translation):
            outputs = _runtime.bound(function, *args, **kwargs)()
            translation.check_copies()
            return _with_arrays(outputs)
    except Exception as error:
        if (explained := translation.explained(error)) is error:
            raise
        raise explained from error
    finally:
        for x in translation.on_host:
            x.__class__ = Variable


@dataclass(frozen=True)
class _Fed:
    shape: tuple[int, ...]
    dtype: Any
    lod_level: int


class Built(NamedTuple):
    main: Program
    startup: Program
    feeds: list[Variable]
    fetches: list[Variable]
    #: The tensors that the persistables stand for.
    captured: dict[str, Tensor]

    def scope(self) -> Scope:
        """With the values that those tensors have now."""
        scope = Scope()
        for name, x in self.captured.items():
            scope.var(name).get_tensor()._take(wrap(x._value_on(x._place), x._place))
        return scope


class Call:
    """A function and its arguments, with only the shapes and types of the tensors among them."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> None:
        def described(x: Any) -> Any:
            return _Fed(x._shape, x._dtype, len(lod_of(x))) if isinstance(x, Tensor) else x

        self._function, self._arguments = function, map_nested([args, kwargs], described)

    def built(self, any_batch: bool = False) -> Built:
        """In programs of its own. The layers and all else that it touches stay as they were."""
        main, startup, feeds = Program(), Program(), list[Variable]()

        def fed(x: Any) -> Any:
            if not isinstance(x, _Fed):
                return x
            shape = (-1, *x.shape[1:]) if any_batch and x.shape not in ((), (1,)) else x.shape
            feeds.append(
                Variable(
                    main.global_block(), name=f"feed_{len(feeds)}", shape=shape, dtype=x.dtype,
                    lod_level=x.lod_level, stop_gradient=True, is_data=True, need_check_feed=True,
                )
            )  # fmt: skip
            return feeds[-1]

        before = Heap([self._function, self._arguments])
        modes = switched(place=None, tracer=None, amp=None, translation=None)
        try:
            with modes, program_guard(main, startup):
                args, kwargs = map_nested(self._arguments, fed)
                outputs = leaves(translate(self._function, args, kwargs, is_apart=True))
                with switched(translation=Translation(True)):
                    fetches = [_fetched(x) for x in outputs if V.is_value(x)]
            captured = _CAPTURED.get(main, {})
            needed = needed_ops(main.global_block().ops, [x.name for x in fetches])
            read = {id(captured[x]) for op in needed for x in op.reads() if x in captured}
            _warn_of_state(before, read)
        finally:
            before.restore()
        return Built(main, startup, feeds, fetches, captured)

    def for_inference(self) -> Built:
        """For any batch size, if it can be built so."""
        try:
            built = self.built(any_batch=True)
        except Exception as error:
            built = self.built()
            warnings.warn(
                f"the model takes only the batch size of the example, since for any other: {error}",
                TraceWarning,
                stacklevel=3,
            )
        if made := [x.name for x in built.main.all_parameters() if x.name not in built.captured]:
            raise UnsupportedError(
                f"the function makes the parameters {made} anew at each call, so they have no "
                "values to save; make them in a Layer's __init__"
            )
        return built


def _fetched(x: Any) -> Any:
    return V.variable(x) if isinstance(x, Tensor) else V.host(V.variable(x), Variable)


def _warn_of_state(before: Heap, read: set[int]) -> None:
    for x, held in before.values():
        for name, old in held.items() if isinstance(x, Layer) else ():
            if vars(x).get(name) is not old and any(id(each) in read for each in leaves(old)):
                warn_of_state(f"{type(x).__name__}.{name}")
