"""Loads programs and their weights into the current scope.

Each loader reads and checks everything before it sets anything.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.batch import batch
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, MissingFileError, WeightsError
from gpugraph.fluid import _namespace
from gpugraph.fluid.dataloader import BatchSampler, Dataset, IterableDataset, get_worker_info
from gpugraph.fluid.executor import Executor, global_scope
from gpugraph.fluid.framework import default_main_program
from gpugraph.fluid.reader import DataLoader, PyReader, default_collate_fn
from gpugraph.formats.archives import located
from gpugraph.formats.files import PathLike, as_path, inside, listed, printable, suffix_of, suffixed
from gpugraph.formats.paddle import programs
from gpugraph.formats.weights import checkpoints, streams
from gpugraph.formats.weights.loading import read_weights
from gpugraph.graph.program import Program, Var
from gpugraph.reader.decorator import (
    ComposeNotAligned,
    buffered,
    cache,
    chain,
    compose,
    firstn,
    map_readers,
    multiprocess_reader,
    shuffle,
    xmap_readers,
)

__all__ = [
    "BatchSampler",
    "ComposeNotAligned",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "PyReader",
    "batch",
    "buffered",
    "cache",
    "chain",
    "compose",
    "default_collate_fn",
    "firstn",
    "get_worker_info",
    "is_parameter",
    "is_persistable",
    "load",
    "load_inference_model",
    "load_params",
    "load_persistables",
    "load_program_state",
    "load_vars",
    "map_readers",
    "multiprocess_reader",
    "set_program_state",
    "shuffle",
    "xmap_readers",
]
__getattr__ = _namespace.explain_missing(__name__)

Arrays = Mapping[str, NDArray[Any]]


def is_persistable(var: Var) -> bool:
    return var.persistable


def is_parameter(var: Var) -> bool:
    """Every stored variable counts, as Paddle's files do not say which were parameters."""
    return var.persistable


def _place(executor: Any) -> Place:
    if not isinstance(executor, Executor):
        raise ArgumentTypeError(f"executor must be an Executor, got {type(executor).__name__}")
    return executor.place


def _program(program: Any) -> Program:
    if not isinstance(program, Program):
        raise ArgumentTypeError(f"expected a Program, got {type(program).__name__}")
    return program


def _variables(variables: Iterable[Any]) -> list[Var]:
    found = list(variables)
    if not all(isinstance(var, Var) for var in found):
        raise ArgumentTypeError("expected variables of a program, as from program.list_vars()")
    return found


def _assign(
    program: Program, variables: Iterable[Var], arrays: Arrays, place: Place, source: object
) -> None:
    """Set all of `variables` in the current scope, or else none."""
    wanted = {var.name: var for var in variables}
    problems = [
        programs.mismatch(var, arrays[name].shape, arrays[name].dtype)
        if name in arrays
        else f"{printable(name)} is missing"
        for name, var in wanted.items()
    ]
    if any(problems):
        lines = "\n  ".join(filter(None, problems))
        raise WeightsError(f"{source} does not fit the program, and nothing was set:\n  {lines}")
    scope = global_scope()
    if program._weights:
        scope._bind(program)
    for name, var in wanted.items():
        array = arrays[name].reshape(var.shape) if var.shape in ((), (1,)) else arrays[name]
        (scope.find_var(name) or scope.var(name)).get_tensor().set(array, place)


def load_inference_model(
    dirname: PathLike,
    executor: Executor,
    model_filename: PathLike | None = None,
    params_filename: PathLike | None = None,
    pserver_endpoints: None = None,
) -> list[Any]:
    """Return `[program, feed names, fetch variables]`, with the weights in the current scope."""
    _place(executor)
    if pserver_endpoints is not None:
        raise ArgumentError("load_inference_model: parameter servers are not supported")
    with programs.opened(dirname) as found:
        files = programs.find(found, model_filename, params_filename)
        if files is None:
            raise programs.no_program(found)
        if params_filename is None and files.has_separate_files():
            files = programs.ModelFiles(files.model, files.model.parent)
        program = files.program()
    global_scope()._bind(program, program._weights.keys() & files.runnable.stored)
    fetches = [program.global_block().var(name) for name in program.fetch_names]
    return [program, program.feed_names, fetches]


def _read(dirname: PathLike, names: list[str], filename: PathLike | None) -> Arrays:
    """What there is of `names`, in a file each or in one combined file."""
    with located(dirname) as folder:
        if filename is None:
            files = {name: inside(folder, name) for name in names}
            return {name: streams.read_file(file) for name, file in files.items() if file.exists()}
        combined = folder / as_path(filename)
        # The program beside it may name tensors that the fetches do not need.
        owner = programs.find(combined)
        if owner is not None and set(names) < set(owner.description.stored):
            return owner.read()
        return streams.read_combined(combined, names)


def load_vars(
    executor: Executor,
    dirname: PathLike,
    main_program: Program | None = None,
    vars: Iterable[Var] | None = None,
    predicate: Callable[[Var], bool] | None = None,
    filename: PathLike | None = None,
) -> None:
    """Load `vars`, or the program's variables that `predicate` picks, from tensor streams."""
    place = _place(executor)
    program = default_main_program() if main_program is None else _program(main_program)
    chosen = filter(predicate or is_persistable, program.list_vars()) if vars is None else vars
    variables = _variables(chosen)
    if vars is None and not program.ops:
        raise ArgumentError("there is nothing to load into: pass main_program or vars")
    arrays = _read(dirname, [var.name for var in variables], filename)
    _assign(program, variables, arrays, place, as_path(dirname))


def load_persistables(
    executor: Executor,
    dirname: PathLike,
    main_program: Program | None = None,
    filename: PathLike | None = None,
) -> None:
    """Load every stored variable of the program from tensor streams."""
    load_vars(executor, dirname, main_program, None, is_persistable, filename)


load_params = load_persistables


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


def load_program_state(
    model_path: PathLike, var_list: Iterable[Var] | None = None
) -> dict[str, NDArray[Any]]:
    """Arrays by variable name, from `fluid.save`'s files or any other weight file or folder."""
    if files := _checkpoint(model_path):
        parameters, *optimizer = files
        state = read_weights(parameters)
        for file in optimizer:
            held = checkpoints.read(file, "optimizer")
            state.update((k, v) for k, v in held.items() if isinstance(v, np.ndarray))
        return state
    path = as_path(model_path)
    if var_list is None:
        with programs.opened(path) as found:
            return read_weights(found)
    names = [var.name for var in _variables(var_list)]
    if streams.is_stream(path):
        state = dict(_read(path.parent, names, path.name))
    else:
        with programs.opened(path) as found:
            state = read_weights(found)
    if missing := [name for name in names if name not in state]:
        raise MissingFileError(f"{path} lacks {listed(missing)}")
    return {name: state[name] for name in names}


def set_program_state(program: Program, state_dict: Mapping[str, Any]) -> None:
    """Set the stored variables that `state_dict` names, and warn of its other entries."""
    variables = [var for var in _program(program).all_parameters() if var.name in state_dict]
    if state_dict and not variables:
        raise WeightsError(
            f"nothing was set: the program has no variable for {listed(map(str, state_dict))}"
        )
    values = {var.name: state_dict[var.name] for var in variables}
    arrays = {n: v.numpy() if isinstance(v, Tensor) else np.asarray(v) for n, v in values.items()}
    _assign(program, variables, arrays, CPUPlace(), "the state")
    if unused := [str(name) for name in state_dict if name not in arrays]:
        warnings.warn(f"the program has no variable for {listed(unused)}", stacklevel=2)


def load(
    program: Program,
    model_path: PathLike,
    executor: Executor | None = None,
    var_list: Iterable[Var] | None = None,
) -> None:
    """Set every stored variable, or only `var_list`, from what `load_program_state` reads."""
    place = CPUPlace() if executor is None else _place(executor)
    variables = _variables(_program(program).all_parameters() if var_list is None else var_list)
    combined = var_list is not None or streams.is_stream(as_path(model_path))
    state = load_program_state(model_path, variables if combined else None)
    _assign(program, variables, state, place, as_path(model_path))
