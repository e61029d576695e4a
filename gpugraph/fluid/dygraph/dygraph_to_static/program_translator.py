"""`declarative` and `ProgramTranslator`. In a guard the code runs as it is, which is fastest."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from gpugraph.core.modes import guard, state, switched
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor, to_variable, wrap
from gpugraph.errors import ArgumentTypeError, ModeError, UnsupportedError
from gpugraph.fluid._arguments import from_array
from gpugraph.fluid.dygraph._tracing import picked
from gpugraph.fluid.dygraph.dygraph_to_static._source import rewritten_source
from gpugraph.fluid.dygraph.dygraph_to_static._translation import Call, translate
from gpugraph.fluid.executor import Executor, scope_guard
from gpugraph.formats.files import PathLike
from gpugraph.graph.nesting import leaves

__all__ = ["ProgramTranslator"]

Function = Callable[..., Any]


def _checked(function: Any) -> Any:
    if not callable(function):
        raise ArgumentTypeError(f"expected a function to convert, got {type(function).__name__}")
    return function


def dygraph_to_static_func(func: Function) -> Function:
    """Decorate a function so that, outside a guard, its branches and loops become operators."""

    @functools.wraps(_checked(func))
    def call(*args: Any, **kwargs: Any) -> Any:
        if state.place is None and ProgramTranslator().enable_declarative:
            return translate(func, args, kwargs)
        return func(*args, **kwargs)

    return call


def declarative(func: Function) -> Function:
    """As `dygraph_to_static_func`, but NumPy arguments become tensors, and a call can be saved."""
    static, translator = dygraph_to_static_func(func), ProgramTranslator()

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [_as_tensor(x) for x in args]
        if state.place is None or not translator.enable_declarative:
            return static(*tensors, **kwargs)
        made = Call(func, tensors, kwargs)
        outputs = func(*tensors, **kwargs)
        translator._last = made  # after the calls inside it
        return outputs

    vars(call)["_is_declarative"] = True
    return call


def _as_tensor(x: Any) -> Any:
    if not isinstance(x, np.ndarray):
        return x
    return from_array(x) if state.place is None else to_variable(x)


class ProgramTranslator:
    """Makes static graphs of dygraph code. There is only one, however often it is constructed."""

    _instance: ClassVar[ProgramTranslator | None] = None
    enable_declarative = True
    _last: Call | None = None

    def __new__(cls) -> ProgramTranslator:
        if cls._instance is None:
            cls._instance = super().__new__(cls)
        return cls._instance

    @classmethod
    def get_instance(cls) -> ProgramTranslator:
        return cls()

    @classmethod
    def reset(cls) -> None:
        """Forget the last call, and enable conversion."""
        vars(cls()).clear()

    def enable(self, enable_declarative: bool) -> None:
        """While it is off, functions are called as they are."""
        self.enable_declarative = enable_declarative

    def get_output(self, dygraph_func: Function, *args: Any, **kwargs: Any) -> Any:
        """What the function gives if it is decorated with `declarative`."""
        is_static = any(isinstance(x, Tensor) and x._is_symbolic for x in leaves([args, kwargs]))
        function = declarative(dygraph_func)
        return (function if is_static or state.place else guard()(function))(*args, **kwargs)

    def get_func(self, dygraph_func: Function) -> Function:
        """A function that builds into the current program, when it is called outside a guard."""
        return dygraph_to_static_func(dygraph_func) if self.enable_declarative else dygraph_func

    def get_program(self, dygraph_func: Function, *args: Any, **kwargs: Any) -> Any:
        """`(main program, startup program, inputs, outputs)`, for tensors such as these."""
        if not self.enable_declarative:
            return dygraph_func(*args, **kwargs)
        tensors = [wrap(x, CPUPlace()) if isinstance(x, np.ndarray) else x for x in args]
        self._last = Call(_checked(dygraph_func), tensors, kwargs)
        return self._last.built()[:4]

    def get_code(self, dygraph_func: Function) -> str:
        """The converted source, to read."""
        function = inspect.unwrap(getattr(_checked(dygraph_func), "__func__", dygraph_func))
        if not isinstance(function, FunctionType) or not (source := rewritten_source(function)):
            raise UnsupportedError(
                f"{dygraph_func!r} cannot be converted: it is a generator, or has no source"
            )
        return source

    def save_inference_model(
        self,
        dirname: PathLike,
        feed: Sequence[int] | None = None,
        fetch: Sequence[int] | None = None,
    ) -> None:
        """Save the `declarative` function that was called last, with its present parameters.

        `feed` and `fetch` pick its tensor inputs and outputs by position.
        """
        from gpugraph.fluid._inference_models import save_inference_model

        if self._last is None:
            raise ModeError(
                "there is nothing to save: call a `declarative` function in dygraph mode first, "
                "with the ProgramTranslator enabled"
            )
        built = self._last.for_inference()
        feeds = picked("feed", [x.name for x in built.feeds], feed)
        fetches = picked("fetch", [x.name for x in built.fetches], fetch)
        targets = list(map(built.main.global_block().var, fetches))
        with switched(place=None), scope_guard(built.scope()):
            save_inference_model(dirname, feeds, targets, Executor(CPUPlace()), built.main)
