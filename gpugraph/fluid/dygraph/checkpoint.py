"""Saves and loads the state of layers and optimizers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.distributed.job import writing_checkpoint
from gpugraph.errors import ArgumentError, ArgumentTypeError, MissingFileError, WeightsError
from gpugraph.formats import checkpoints, files
from gpugraph.formats.checkpoints import NAME_TABLE, SUFFIXES, StateDict
from gpugraph.formats.files import PathLike
from gpugraph.formats.unpickler import MOST_NESTING

__all__ = ["load_dygraph", "save_dygraph"]

States = tuple[StateDict, StateDict | None]


# Scripts catch what Paddle raises in these two cases, which differs between its versions.
class NothingToSaveError(ArgumentError, AssertionError):
    """There is no state to save, or no name to save it under."""


class NoCheckpointError(MissingFileError, WeightsError):
    """There is no checkpoint at the path."""


def _split(path: PathLike) -> tuple[str, str | None]:
    """The prefix, and the kind of state that the suffix names."""
    text = str(files.as_path(path))
    for kind, suffix in SUFFIXES.items():
        if text.endswith(suffix):
            return text.removesuffix(suffix), kind
    return text, None


def _kind(state: Mapping[str, Any], named: str | None) -> str:
    if isinstance(state, StateDict):
        return state.kind
    has_parameter = any(isinstance(value, Parameter) for value in state.values())
    return named or ("params" if has_parameter else "optimizer")


def _on_host(value: Any, depth: int = 0) -> Any:
    """`value` with arrays for its tensors. A dict with named tensors gains their table."""
    if isinstance(value, Tensor):
        return value.numpy()
    if depth < MOST_NESTING:  # the writer refuses what is deeper
        if isinstance(value, Mapping):
            names = _name_table(value)
            items = {key: _on_host(item, depth + 1) for key, item in value.items()}
            return items | ({NAME_TABLE: names} if names else {})
        if type(value) in (list, tuple):
            return type(value)(_on_host(item, depth + 1) for item in value)
    return value


def _name_table(state: Mapping[str, Any]) -> dict[str, str]:
    known = {**state.get(NAME_TABLE, {}), **(getattr(state, "names", None) or {})}
    known.update((key, value.name) for key, value in state.items() if isinstance(value, Tensor))
    return {key: known[key] for key in state if key in known}


def save_dygraph(state_dict: Mapping[str, Any], model_path: PathLike) -> None:
    """Write a layer's state to `model_path` + ".pdparams", or an optimizer's to ".pdopt".

    A state dict or a loaded one knows which it is. For any other dict a suffix on `model_path`
    decides, and failing that, whether the dict holds a Parameter. Of a job's ranks, only 0 writes.
    """
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"save_dygraph takes a state dict and then a path, got {type(state_dict).__name__}"
        )
    prefix, named = _split(model_path)
    if not (os.path.basename(model_path) and os.path.basename(prefix)):
        raise NothingToSaveError(f"'{model_path}' has no file name; use the form folder/name")
    if not state_dict and getattr(state_dict, "kind", named) != "optimizer":
        raise NothingToSaveError("the state dict is empty, so there is nothing to save")
    path = prefix + SUFFIXES[_kind(state_dict, named)]
    with writing_checkpoint(path) as writes:
        if writes:
            stored = _on_host(state_dict)
            names = stored.pop(NAME_TABLE, {})
            with files.writing(path) as (file,):
                checkpoints.write(file, stored, names)


def _pair(prefix: str, keep_name_table: bool) -> States | None:
    paths = {kind: Path(prefix + suffix) for kind, suffix in SUFFIXES.items()}
    found = {kind: checkpoints.read(path, kind) for kind, path in paths.items() if path.exists()}
    if not found:
        return None
    for state in found.values():
        if keep_name_table and state.names is not None:
            state[NAME_TABLE] = dict(state.names)
    parameters, optimizer = found.get("params", StateDict()), found.get("optimizer")
    if optimizer is not None:
        # Its keys hold variable names, which only the parameters' table ties to a layer.
        optimizer.names = None if parameters.names is None else dict(parameters.names)
    return parameters, optimizer


def _exported(path: Path, keep_name_table: bool) -> States:
    """From a folder or archive that holds one checkpoint, or from what `jit.save` wrote."""
    from gpugraph.formats import archives, weights

    with archives.located(path) as found:
        if weights.info_file(found) is None:
            only = weights.only_file(found, ".pdparams") if found.is_dir() else None
            if only and (pair := _pair(_split(only)[0], keep_name_table)):
                return pair
            if found.is_file() and found.suffix not in (".pdmodel", ".json", ".pdiparams"):
                return checkpoints.read(found), None
            raise WeightsError(
                f"{found} has no .pdparams file, nor the info file in which jit.save keeps "
                "structured names; read_weights and load_weights take other weights"
            )
        model = weights.contents(found)
    paths = {name: path for path, name in model.names.items()}
    arrays = ((paths.get(name, name), array) for name, array in model.arrays.items())
    state = StateDict(arrays, "params", model.names)
    if keep_name_table:
        state[NAME_TABLE] = model.names
    return state, None


def load_dygraph(model_path: PathLike, keep_name_table: bool = False) -> States:
    """The parameters' arrays, and the optimizer's state or None, of any Paddle's checkpoint.

    `model_path` is what `save_dygraph` or `jit.save` was given, with or without a suffix.
    `keep_name_table` leaves each dict its table of variable names. Needs no guard.
    """
    prefix, _ = _split(model_path)
    if pair := _pair(prefix, keep_name_table):
        return pair
    for path in (Path(prefix), Path(f"{prefix}.pdiparams")):
        if path.exists():
            return _exported(path, keep_name_table)
    raise NoCheckpointError(f"there is no {prefix}.pdparams, {prefix}.pdopt or folder {prefix}")
