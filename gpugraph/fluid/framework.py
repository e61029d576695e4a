"""Variables, programs, places and modes, under Paddle's module name."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from gpugraph.core import places
from gpugraph.core.dtypes import var_type as convert_np_dtype_to_dtype_
from gpugraph.core.modes import current_place, in_dygraph_mode, state
from gpugraph.core.places import is_compiled_with_cuda
from gpugraph.core.tensor import Parameter as ParamBase
from gpugraph.core.tensor import Tensor, Variable
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpugraph.fluid import _namespace, _validation, core, unique_name
from gpugraph.fluid._flags import get_flags, set_flags
from gpugraph.fluid._raw import Unset, run_operator
from gpugraph.graph.program import Block, Program, Var

__all__ = [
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
    "in_dygraph_mode",
    "is_compiled_with_cuda",
    "name_scope",
    "program_guard",
    "require_version",
    "set_flags",
    "unique_name",
]
__getattr__ = _namespace.explain_missing(__name__)

_PADDLE_VERSION = "1.8.5"


class _Weights(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, ParamBase) or (isinstance(value, Var) and value.persistable)


class Parameter(Variable, metaclass=_Weights):
    """For `isinstance`: a Layer's parameters, and the stored variables of a Program."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(
            "framework.Parameter() makes a variable of a static graph; use Layer.create_parameter"
        )


def _varbase_creator(
    type: Any = None,
    name: str | None = None,
    shape: Any = None,
    dtype: Any = None,
    persistable: bool | None = None,
    stop_gradient: bool = False,
    lod_level: int = 0,
) -> Tensor:
    """A tensor for an operator to store its output in. The operator decides the shape."""
    return Unset(dtype, name, stop_gradient)


class _EagerBlock(Block):
    """As in Paddle's dygraph mode, an operator that is appended runs at once."""

    append_op = _prepend_op = staticmethod(run_operator)
    create_var = staticmethod(_varbase_creator)

    @property
    def program(self) -> Program:
        return default_main_program()


class _DefaultProgram(Program):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = [_EagerBlock([], {})]

    def current_block(self) -> Block:
        return self.global_block()

    def _optimized_guard(self, *marks: Any) -> AbstractContextManager[None]:
        """Paddle marks the role of each operator of a static graph with these."""
        return nullcontext()

    _lr_schedule_guard = _backward_role_guard = _optimized_guard


_defaults: list[Program] = [_DefaultProgram(), _DefaultProgram()]


def default_main_program() -> Program:
    """An empty program. Dygraph scripts set its `random_seed`."""
    return _defaults[0]


def default_startup_program() -> Program:
    """An empty program. Dygraph scripts set its `random_seed`."""
    return _defaults[1]


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs. Inside a guard, the block still runs eagerly."""
    before = _defaults.copy()
    chosen = [main_program, before[1] if startup_program is None else startup_program]
    if not all(isinstance(program, Program) for program in chosen):
        raise ArgumentTypeError(f"program_guard takes Programs, got {chosen}")
    _defaults[:] = chosen
    try:
        yield
    finally:
        _defaults[:] = before


@contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Groups the operators of a static graph; in dygraph mode it does nothing."""
    yield


@contextmanager
def device_guard(device: str | None = None) -> Iterator[None]:
    """Places the operators of a static graph; in dygraph mode it does nothing."""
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
    count = int(os.environ.get("CPU_NUM", 1)) if device_count is None else device_count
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
