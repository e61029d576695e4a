"""Variables, programs, places and modes, under Paddle's module name."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from gpugraph.core import places
from gpugraph.core.dtypes import var_type as convert_np_dtype_to_dtype_
from gpugraph.core.modes import current_place, in_dygraph_mode, state
from gpugraph.core.places import is_compiled_with_cuda
from gpugraph.core.tensor import Parameter as ParamBase
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpugraph.fluid import _namespace, _validation, core, unique_name
from gpugraph.fluid._flags import get_flags, set_flags
from gpugraph.graph import program as traced
from gpugraph.static import variable
from gpugraph.static.block import Block
from gpugraph.static.operator import NameScope, Operator
from gpugraph.static.program import (
    Program,
    default_main_program,
    default_startup_program,
    program_guard,
    switch_main_program,
    switch_startup_program,
)
from gpugraph.static.program import find_variable as _get_var  # noqa: F401
from gpugraph.static.raw import run_operator
from gpugraph.static.raw import unset as _varbase_creator  # noqa: F401

__all__ = [
    "Block",
    "Operator",
    "ParamBase",
    "Parameter",
    "Program",
    "Variable",
    "convert_np_dtype_to_dtype_",
    "core",
    "cpu_places",
    "cuda_pinned_places",
    "cuda_places",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "dygraph_only",
    "get_flags",
    "grad_var_name",
    "in_dygraph_mode",
    "is_compiled_with_cuda",
    "name_scope",
    "program_guard",
    "require_version",
    "set_flags",
    "switch_main_program",
    "switch_startup_program",
    "unique_name",
]
__getattr__ = _namespace.explain_missing(__name__)

_PADDLE_VERSION = "1.8.5"


class _OfEitherMode(type):
    """Stands for the class `_static`, but has dygraph mode's objects among its instances too."""

    _static: type
    _eager: type

    def __instancecheck__(cls, value: object) -> bool:
        if isinstance(value, traced.Var):
            return value.persistable or cls is Variable
        return isinstance(value, cls._eager)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls._eager)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._static(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._static, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._static

    def __hash__(cls) -> int:
        return hash(cls._static)


class Variable(metaclass=_OfEitherMode):
    """A variable of a Program. For `isinstance`, a dygraph Tensor is one too."""

    _static, _eager = variable.Variable, Tensor


class Parameter(metaclass=_OfEitherMode):
    """A parameter of a Program. For `isinstance`, a Layer's parameter is one too."""

    _static, _eager = variable.Parameter, ParamBase


Program.register(traced.Program)


def grad_var_name(var_name: str) -> str:
    """The name of a variable's gradient."""
    return f"{var_name}@GRAD"


@contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Add `prefix` to the attribute `op_namescope` of operators. No name or result changes."""
    with NameScope.entered(prefix) if prefix and state.place is None else nullcontext():
        yield


@contextmanager
def device_guard(device: str | None = None) -> Iterator[None]:
    """Paddle's hint of where to run operators. They all run on the executor's place."""
    if device not in ("cpu", "gpu", "", None):
        raise ArgumentError(f"device_guard: device is {device!r}, expected 'cpu', 'gpu' or None")
    yield


def dygraph_only(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that calling it outside a guard is an error."""

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        current_place(func.__name__)
        return func(*args, **kwargs)

    return call


def _version(text: str) -> list[int]:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"require_version takes strings, got {text!r}")
    if not re.fullmatch(r"\d+(\.\d+){0,3}", text):
        raise ArgumentError(f"require_version: {text!r} is not a version such as '1.7.0'")
    return [*map(int, text.split(".")), 0, 0, 0][:4]


def require_version(min_version: str, max_version: str | None = None) -> None:
    """Raise unless the range holds a release of Paddle whose programs run here: 1.6 to 1.8.5."""
    too_old = max_version is not None and _version(max_version) < _version("1.6")
    if _version(min_version) > _version(_PADDLE_VERSION) or too_old:
        wanted = f"{min_version} to {max_version}" if max_version else f"{min_version} or later"
        raise UnsupportedError(
            f"the program asks for Paddle {wanted}; gpugraph follows 1.6 to {_PADDLE_VERSION}"
        )


def cpu_places(device_count: int | None = None) -> list[places.Place]:
    """`device_count` CPUPlaces: by default the variable CPU_NUM, or 1."""
    count = int(os.environ.setdefault("CPU_NUM", "1")) if device_count is None else device_count
    return [places.CPUPlace()] * count


def cuda_places(device_ids: int | Sequence[int] | None = None) -> list[places.Place]:
    """These GPUs: by default those in the variable FLAGS_selected_gpus, or all."""
    if device_ids is None:
        chosen = os.environ.get("FLAGS_selected_gpus")  # noqa: SIM112
        # With no GPU, asking for the first says why there is none.
        every = range(max(places.gpu_count(), 1))
        device_ids = [int(n) for n in chosen.split(",")] if chosen else every
    ids = device_ids if isinstance(device_ids, Sequence) else [device_ids]
    return [places.CUDAPlace(n) for n in ids]


def cuda_pinned_places(device_count: int | None = None) -> list[places.Place]:
    """`device_count` CUDAPinnedPlaces: by default one for each of `cuda_places()`."""
    count = len(cuda_places()) if device_count is None else device_count
    return [places.CUDAPinnedPlace()] * count


class _Tracer:
    """Paddle's switchboard for dygraph mode, over the modes of the calling thread."""

    trace_op = staticmethod(run_operator)

    @property
    def _train_mode(self) -> bool:
        return state.recording and state.last_training

    @_train_mode.setter
    def _train_mode(self, training: bool) -> None:
        state.last_training = training
        state.all_in_eval = not training
        if training:
            _validation.note_train()
        else:
            _validation.note_eval(None)

    def train_mode(self) -> None:
        self._train_mode = True

    def eval_mode(self) -> None:
        self._train_mode = False


def _dygraph_tracer() -> _Tracer | None:
    return _Tracer() if in_dygraph_mode() else None


def _current_expected_place() -> places.Place | None:
    return state.place


Tensor.block = property(lambda self: default_main_program().global_block())  # type: ignore[attr-defined]
