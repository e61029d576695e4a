"""Saves a program's variables from the current scope, and loads them into it.

Each loader reads and checks everything before it sets anything.
"""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.dtypes import VarType
from gpugraph.core.lod import lod_of
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, MissingFileError, WeightsError
from gpugraph.fluid.executor import Executor, _fetch_var, global_scope
from gpugraph.fluid.framework import Parameter, Program, default_main_program
from gpugraph.fluid.lod_tensor import _unwrapped
from gpugraph.formats import files
from gpugraph.formats.archives import located
from gpugraph.formats.files import PathLike, as_path, inside, listed, printable, suffix_of, suffixed
from gpugraph.formats.paddle import programs
from gpugraph.formats.weights import checkpoints, streams
from gpugraph.formats.weights.loading import read_weights
from gpugraph.graph import program as traced
from gpugraph.static.block import Block
from gpugraph.static.files import read_tensors, write_tensors, writers
from gpugraph.static.freezing import stored_values
from gpugraph.static.variable import Variable

AnyVar = Variable | traced.Var
Predicate = Callable[[Any], bool]
_NOT_TENSORS = (VarType.FEED_MINIBATCH, VarType.FETCH_LIST, VarType.READER)


def is_persistable(var: AnyVar) -> bool:
    """Whether a scope keeps the variable's value between runs."""
    return var.persistable and getattr(var, "type", None) not in _NOT_TENSORS


def is_parameter(var: AnyVar) -> bool:
    """Each stored variable of a loaded model counts, as files do not say which were parameters."""
    return isinstance(var, Parameter)


def is_belong_to_optimizer(var: Variable) -> bool:
    """Whether `fluid.save` puts the variable in the `.pdopt` file."""
    return is_persistable(var) and not is_parameter(var) and not var.need_check_feed


def get_program_parameter(program: Program) -> list[Any]:
    return list(filter(is_parameter, checked_program(program).list_vars()))


def get_program_persistable_vars(program: Program) -> list[Any]:
    return list(filter(is_persistable, checked_program(program).list_vars()))


def get_parameter_value(para: Variable, executor: Executor) -> Any:
    """The array that the current scope holds for a parameter."""
    if not is_parameter(para):
        raise ArgumentTypeError(f"expected a Parameter, got {para!r}")
    return _fetch_var(para.name)


def get_parameter_value_by_name(name: str, executor: Executor, program: Any = None) -> Any:
    return get_parameter_value(checked_program(program).global_block().var(name), executor)


def _clone_var_in_block_(block: Block, var: Variable) -> Any:
    described = {key: getattr(var, key) for key in ("name", "shape", "dtype", "type", "lod_level")}
    return block.create_var(**described, persistable=True)


def place_of(executor: Any) -> Place:
    if not isinstance(executor, Executor):
        raise ArgumentTypeError(f"executor must be an Executor, got {type(executor).__name__}")
    return executor.place


def checked_program(program: Any) -> Any:
    """The default main program for None, and for a CompiledProgram the one that it was given."""
    found = default_main_program() if program is None else getattr(program, "_program", program)
    if not isinstance(found, Program):
        raise ArgumentTypeError(f"expected a Program, got {type(program).__name__}")
    return found


def _variables(variables: Iterable[Any]) -> list[AnyVar]:
    found = list(variables)
    if not all(isinstance(var, AnyVar) for var in found):
        raise ArgumentTypeError("expected variables of a program, as from program.list_vars()")
    return list({var.name: var for var in found if getattr(var, "type", 0) != VarType.RAW}.values())


def _chosen(program: Any, given: Iterable[Any] | None, predicate: Predicate | None) -> list[AnyVar]:
    picked = filter(predicate or is_persistable, program.list_vars()) if given is None else given
    return _variables(picked)


def _values(program: Any, variables: Iterable[AnyVar]) -> dict[str, Tensor]:
    names = [var.name for var in variables]
    if isinstance(program, traced.Program) and program._weights.keys() >= {*names}:
        return {name: program._weights[name] for name in names}
    return stored_values(global_scope(), names)


def save_vars(
    executor: Executor,
    dirname: PathLike | None,
    main_program: Any = None,
    vars: Iterable[AnyVar] | None = None,
    predicate: Predicate | None = None,
    filename: PathLike | None = None,
) -> bytes | None:
    """Save `vars`, or the program's variables that `predicate` picks, as tensor streams.

    Each gets a file, unless `filename` names one for all. Without either path, returns the bytes.
    """
    place_of(executor)
    program = checked_program(main_program)
    tensors = _values(program, _chosen(program, vars, predicate))
    if not tensors:
        warnings.warn("nothing was saved, because no variable was chosen", stacklevel=2)
    elif dirname is None and filename is None:
        write_tensors(memory := io.BytesIO(), (tensors[name] for name in sorted(tensors)))
        return memory.getvalue()
    else:
        files.save(writers(as_path(dirname or ""), tensors, filename))
    return None


def save_params(
    executor: Executor,
    dirname: PathLike | None,
    main_program: Any = None,
    filename: PathLike | None = None,
) -> bytes | None:
    """Save the program's parameters, which include the statistics of batch norms."""
    return save_vars(executor, dirname, main_program, None, is_parameter, filename)


def save_persistables(
    executor: Executor,
    dirname: PathLike | None,
    main_program: Any = None,
    filename: PathLike | None = None,
) -> bytes | None:
    """Save all that training needs to go on: parameters, accumulators, rates and counters."""
    return save_vars(executor, dirname, main_program, None, is_persistable, filename)


def _mismatch(var: AnyVar, x: Tensor) -> str | None:
    if isinstance(var, Variable) and not (is_parameter(var) or var.belong_to_optimizer):
        return None  # what was declared does not bind a scope
    # Programs in float16 load float32 weights, and then convert them in the scope.
    is_widened = isinstance(var, Variable) and var.dtype == VarType.FP16 and x._dtype == "float32"
    stated = traced.Var(var.name, var.shape, VarType.FP32 if is_widened else var.dtype)
    return programs.mismatch(stated, x._shape, x._dtype)


def _as_tensor(value: Any) -> Tensor:
    value = _unwrapped(value)
    return value if isinstance(value, Tensor) else traced.on_place(np.asarray(value), CPUPlace())


def _assign(
    program: Any,
    variables: Iterable[AnyVar],
    values: Mapping[str, Any],
    place: Place | None,
    source: object,
) -> None:
    """Set all of `variables` in the current scope, or else none."""
    wanted = {var.name: var for var in variables}
    tensors = {name: _as_tensor(values[name]) for name in wanted if name in values}
    problems = [
        _mismatch(var, tensors[name]) if name in tensors else f"{printable(name)} is missing"
        for name, var in wanted.items()
    ]
    if any(problems):
        lines = "\n  ".join(filter(None, problems))
        raise WeightsError(f"{source} does not fit the program, and nothing was set:\n  {lines}")
    scope = global_scope()
    if isinstance(program, traced.Program):
        scope._bind(program)
    elif program._scope is not None:
        program._scope = scope
    for name, x in tensors.items():
        shape = wanted[name].shape
        # Paddle's generations disagree on whether a scalar has an axis.
        if {shape, x._shape} == {(), (1,)} and is_parameter(wanted[name]):
            x = wrap(x._host().reshape(shape), CPUPlace())
        holder = (scope.find_var(name) or scope.var(name)).get_tensor()
        holder.set(x, place or (holder._place() if holder._is_initialized() else CPUPlace()))
        holder.set_lod(lod_of(x))


def _read_each(folder: Path, names: list[str]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name in names:
        if (path := inside(folder, name)).exists():
            with files.reading(path) as reader:
                found |= read_tensors(reader, [name])
    return found


def _read_combined(path: Path, names: list[str]) -> Mapping[str, Any]:
    # The program beside it may name tensors that the fetches do not need.
    owner = programs.find(path)
    if owner is not None and set(names) < set(owner.description.stored):
        return owner.read()
    with files.reading(path) as reader:
        return read_tensors(reader, sorted(names))


def _read(dirname: PathLike | None, names: list[str], filename: Any) -> Mapping[str, Any]:
    """What there is of `names`, in a file each, in one combined file, or in its bytes."""
    if dirname is None and isinstance(filename, bytes):
        return read_tensors(files.Reader(io.BytesIO(filename), "the parameters"), sorted(names))
    given = as_path(dirname)  # type: ignore[arg-type]
    if filename is not None and (given / as_path(filename)).exists():
        return _read_combined(given / filename, names)
    if filename is None and given.is_dir() and (found := _read_each(given, names)):
        return found
    with located(given) as folder:
        if filename is None:
            return _read_each(folder, names)
        return _read_combined(folder / filename, names)


def load_vars(
    executor: Executor,
    dirname: PathLike | None,
    main_program: Any = None,
    vars: Iterable[AnyVar] | None = None,
    predicate: Predicate | None = None,
    filename: PathLike | bytes | None = None,
) -> None:
    """Load `vars`, or the program's variables that `predicate` picks, from tensor streams."""
    place, program = place_of(executor), checked_program(main_program)
    variables = _chosen(program, vars, predicate)
    if vars is None and not program.global_block().vars:
        raise ArgumentError("there is nothing to load into: pass main_program or vars")
    if not variables:
        warnings.warn("nothing was loaded, because no variable was chosen", stacklevel=2)
        return
    values = _read(dirname, [var.name for var in variables], filename)
    _assign(program, variables, values, place, dirname or "the file")


def load_params(
    executor: Executor,
    dirname: PathLike | None,
    main_program: Any = None,
    filename: PathLike | bytes | None = None,
) -> None:
    """Load the program's parameters from tensor streams."""
    load_vars(executor, dirname, main_program, None, is_parameter, filename)


def load_persistables(
    executor: Executor,
    dirname: PathLike | None,
    main_program: Any = None,
    filename: PathLike | bytes | None = None,
) -> None:
    """Load every persistable variable of the program from tensor streams."""
    load_vars(executor, dirname, main_program, None, is_persistable, filename)


def save(program: Program, model_path: PathLike) -> None:
    """Write the parameters, the other persistables and the program, beside each other.

    They go to `model_path` with `.pdparams`, `.pdopt` and `.pdmodel` added.
    """
    from gpugraph.static.serialization import as_written

    program, prefix = checked_program(program), as_path(model_path)
    if isinstance(program, traced.Program):
        raise ArgumentTypeError("fluid.save takes a static program; use this one's save method")
    if not os.path.basename(model_path):
        raise ArgumentError(f"'{model_path}' has no file name; use the form folder/name")
    parts: dict[Path, files.Writer] = {}
    for suffix, predicate in ((".pdparams", is_parameter), (".pdopt", is_belong_to_optimizer)):
        tensors = _values(program, _chosen(program, None, predicate))
        state = {name: traced.on_place(x, CPUPlace())._host() for name, x in tensors.items()}
        parts[suffixed(prefix, suffix)] = partial(checkpoints.write, state=state, names=None)
    data = as_written(program)
    files.save(parts | {suffixed(prefix, ".pdmodel"): lambda file: file.write(data)})


def _checkpoint(model_path: PathLike) -> list[Path]:
    """The files that `fluid.save` wrote under this prefix, if any."""
    path = as_path(model_path)
    named = suffix_of(path)
    prefix = path.with_suffix("") if named in (".pdparams", ".pdopt", ".pdmodel") else path
    parameters, optimizer = (
        path if suffix == named and path.exists() else suffixed(prefix, suffix)
        for suffix in (".pdparams", ".pdopt")
    )
    return [p for p in (parameters, optimizer) if p.is_file()] if parameters.is_file() else []


def _arrays(values: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    return {name: x.numpy() if isinstance(x, Tensor) else x for name, x in values.items()}


def _whole_state(path: Path) -> dict[str, NDArray[Any]]:
    with programs.opened(path) as opened:
        state = read_weights(opened)
        if not (path.is_dir() and opened.is_dir()) or programs.programs_in(opened):
            return state
    # A sole folder inside is the start of every name, as in "xception/conv1/weights".
    return {
        (opened / name).relative_to(path).as_posix() if (opened / name).is_file() else name: array
        for name, array in state.items()
    }


def load_program_state(
    model_path: PathLike, var_list: Iterable[AnyVar] | None = None
) -> dict[str, NDArray[Any]]:
    """Arrays by variable name, from `fluid.save`'s files or any other weight file or folder."""
    if found := _checkpoint(model_path):
        parameters, *optimizer = found
        state = read_weights(parameters)
        for file in optimizer:
            held = checkpoints.read(file, "optimizer")
            state.update((k, v) for k, v in held.items() if isinstance(v, np.ndarray))
        return state
    path = as_path(model_path)
    if var_list is None:
        return _whole_state(path)
    names = [var.name for var in _variables(var_list)]
    if streams.is_stream(path):
        state = _arrays(_read_combined(path, names))
    elif path.is_dir() and all(inside(path, name).is_file() for name in names):
        state = _arrays(_read_each(path, names))
    else:
        with programs.opened(path) as opened:
            state = read_weights(opened)
    if missing := [name for name in names if name not in state]:
        raise MissingFileError(f"{path} lacks {listed(missing)}")
    return {name: state[name] for name in names}


def set_program_state(program: Program, state_dict: Mapping[str, Any]) -> None:
    """Set the persistable variables that `state_dict` names, and warn of its other entries."""
    program = checked_program(program)
    variables = [var for var in _chosen(program, None, None) if var.name in state_dict]
    if state_dict and not variables:
        raise WeightsError(
            f"nothing was set: the program has no variable for {listed(map(str, state_dict))}"
        )
    _assign(program, variables, state_dict, None, "the state")
    known = {var.name for var in variables}
    if unused := [str(name) for name in state_dict if name not in known]:
        warnings.warn(f"the program has no variable for {listed(unused)}", stacklevel=2)


def _with_files(folder: Path, variables: list[AnyVar]) -> list[AnyVar]:
    """Those that have a file of their own, if any has. Pretrained weights lack the new layers."""
    present = {var.name for var in variables if inside(folder, var.name).is_file()}
    absent = [var.name for var in variables if is_parameter(var) and var.name not in present]
    if present and absent:
        warnings.warn(f"{folder} has no file for {listed(absent)}, so not loaded", stacklevel=3)
    return [var for var in variables if var.name in present] or variables


def load(
    program: Program,
    model_path: PathLike,
    executor: Executor | None = None,
    var_list: Iterable[AnyVar] | None = None,
) -> None:
    """Set the program's persistable variables from what `load_program_state` reads."""
    place = None if executor is None else place_of(executor)
    program, path = checked_program(program), as_path(model_path)
    is_built = not isinstance(program, traced.Program) and program._scope is None
    # As in Paddle, `var_list` only says what a combined file holds.
    if is_built and (_checkpoint(path) or path.is_dir()):
        var_list = None
    variables = _chosen(program, var_list, None)
    if is_built and path.is_dir() and not _checkpoint(path):
        variables = _with_files(path, variables)
    _assign(program, variables, load_program_state(path, variables), place, path)
