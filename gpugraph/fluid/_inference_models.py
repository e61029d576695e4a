"""Saves the part of a static program that inference needs, and loads such a model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

from gpugraph.core.modes import state
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid import _checkpoints
from gpugraph.fluid._checkpoints import checked_program, place_of
from gpugraph.fluid.executor import Executor, global_scope
from gpugraph.formats import files
from gpugraph.formats.files import PathLike, as_path
from gpugraph.formats.paddle import programs
from gpugraph.graph import program as traced
from gpugraph.static import freezing
from gpugraph.static.files import writers
from gpugraph.static.operator import Operator
from gpugraph.static.program import Program
from gpugraph.static.thawing import thaw
from gpugraph.static.variable import Variable

Program._current_scope = staticmethod(global_scope)


def _listed(what: str, given: Any, kind: type) -> list[Any]:
    found = [given] if isinstance(given, kind) else list(given)
    if wrong := [x for x in found if not isinstance(x, kind)]:
        raise ArgumentError(
            f"{what} must be a list of {kind.__name__}, but has a {type(wrong[0]).__name__}"
        )
    return found


def _scaled(program: Program, target: Variable, index: int) -> str:
    """Paddle gives each output a variable of its own, whose name programs rely on."""
    block = program.global_block()
    source = block.own(target)
    name = state.names(f"save_infer_model/scale_{index}.tmp")
    while name in block.vars:  # in a model that was loaded
        name = state.names(f"save_infer_model/scale_{index}.tmp")
    Variable(block, name=name)._describe_like(source)
    is_number = source._dtype.kind in "fi" and source._dtype.itemsize > 2
    block.add(
        Operator(block, "scale" if is_number else "assign", {"X": [source.name]}, {"Out": [name]})
    )
    return name


def _inference_part(program: Program, feeds: list[str], fetches: list[str]) -> traced.Program:
    ops = freezing.inference_ops(program, feeds, fetches)
    read = {name for op in ops for name in op.reads()}
    if unused := [name for name in feeds if name not in read]:
        raise ArgumentError(f"the targets do not depend on the feeds {unused}; leave those out")
    frozen = freezing.without_weights(program._with_ops(ops)._set_for_test(), feeds, fetches)
    if unlisted := frozen.feed_names[len(feeds) :]:
        warnings.warn(
            f"the targets also depend on {unlisted}, so the model takes those inputs too",
            stacklevel=3,
        )
    return frozen


def save_inference_model(
    dirname: PathLike,
    feeded_var_names: Sequence[str],
    target_vars: Sequence[Variable],
    executor: Executor,
    main_program: Any = None,
    model_filename: PathLike | None = None,
    params_filename: PathLike | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
) -> list[str]:
    """Save what computes `target_vars` from the feeds, in test mode. Returns the outputs' names.

    The weights come from the current scope. Each gets a file, unless `params_filename` is given.
    """
    from gpugraph.formats.paddle import exporters, program_desc

    place_of(executor)
    program, folder = checked_program(main_program), as_path(dirname)
    if isinstance(program, traced.Program):
        raise ArgumentTypeError("main_program must be a static program; use this one's save method")
    feeds = _listed("feeded_var_names", feeded_var_names, str)
    if not (targets := _listed("target_vars", target_vars, Variable)):
        raise ArgumentError("target_vars is empty")
    fetches = [_scaled(program, target, index) for index, target in enumerate(targets)]
    model = os.path.basename(model_filename or "__model__")
    combined = params_filename and os.path.basename(params_filename)
    if export_for_deployment:
        frozen = _inference_part(program, feeds, fetches)
        if not program_only:
            frozen = freezing.with_weights(frozen, global_scope())
        description = exporters.described(frozen)
        data = program_desc.serialize(description)
        weights = {n: frozen._weights[n] for n in description.stored if not program_only}
    else:
        model, data = f"{model}.main_program", program.desc.serialize_to_string()
        stored = [] if program_only else _checkpoints.get_program_persistable_vars(program)
        weights = freezing.stored_values(global_scope(), [var.name for var in stored])
    parts = writers(folder, weights, combined or None) if weights else {}
    if folder / model in parts:
        raise ArgumentError(f"the program and its weights cannot both be saved as {model}")
    files.save(parts | {folder / model: lambda file: file.write(data)})
    return fetches


def _from_files(dirname: PathLike, model_filename: Any, params_filename: Any) -> Program:
    with programs.opened(dirname) as found:
        # Paddle ignores the folders in these two names.
        names = [
            name if name is None or (found / name).exists() else os.path.basename(name)
            for name in (model_filename, params_filename)
        ]
        model = programs.find(found, *names)
        if model is None:
            raise programs.no_program(found)
        if params_filename is None and model.has_separate_files():
            model.parameters = model.model.parent
        frozen = model.program()
    for name, weight in frozen._weights.items():
        global_scope().var(name).get_tensor()._take(weight)
    return thaw(frozen, model.runnable.vars)


def load_inference_model(
    dirname: PathLike | None,
    executor: Executor,
    model_filename: PathLike | bytes | None = None,
    params_filename: PathLike | bytes | None = None,
    pserver_endpoints: None = None,
) -> list[Any]:
    """Return `[program, feed names, fetch variables]`, with the weights in the current scope.

    If `dirname` is None, the two other arguments are the contents of the files.
    """
    place_of(executor)
    if pserver_endpoints is not None:
        raise ArgumentError("load_inference_model: parameter servers are not supported")
    if dirname is not None:
        program = _from_files(dirname, model_filename, params_filename)
    elif isinstance(model_filename, bytes) and isinstance(params_filename, bytes):
        program = Program.parse_from_string(model_filename)
        _checkpoints.load_persistables(executor, None, program, params_filename)
    else:
        raise ArgumentError("without dirname, model_filename and params_filename must be bytes")
    program._scope = global_scope()
    return [program, program.feed_names, list(map(program.global_block().var, program.fetch_names))]
