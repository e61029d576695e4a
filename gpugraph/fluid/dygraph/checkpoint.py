"""Saves and loads the state of layers and optimizers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    MissingFileError,
    WeightsError,
)
from gpugraph.formats import files
from gpugraph.formats.files import PathLike
from gpugraph.formats.weights import checkpoints
from gpugraph.formats.weights.checkpoints import NAME_TABLE, SUFFIXES, StateDict
from gpugraph.formats.weights.unpickler import MOST_NESTING

__all__ = ["load_dygraph", "save_dygraph"]

States = tuple[StateDict, StateDict | None]

#: Where a value lies in a nested state.
_Key = tuple[str, ...]

#: How optimizers name what they keep for a parameter, and what they keep for their schedule.
_ACCUMULATOR = re.compile(
    r".*(_(moment[12]?|velocity|beta[12]_pow_acc|inf_norm|momentum|squared|linear"
    r"|avg_squared_(grad|update)|mean_(square|grad))|\.[wb]_\d+_\w+)_\d+"
)
_SCHEDULE = re.compile(r"LR_Scheduler|global_step|learning_rate_\d+")
#: A dotted path, or what a layer or a static graph calls a parameter.
_WEIGHT = re.compile(r".*\.\w+|weight|bias|[wb]\d*|.*_(bias|offset)")
#: Stands for the contents of a file that cannot be read.
_UNKNOWN: _Key = ("",)


# Scripts catch what Paddle raises in these two cases, which differs between its versions.
class NothingToSaveError(ArgumentError, AssertionError):
    """There is no state to save, or no name to save it under."""


class NoCheckpointError(MissingFileError, WeightsError):
    """There is no checkpoint at the path."""


def _split(path: PathLike) -> tuple[str, str | None]:
    """The prefix, and the kind of state that the suffix names."""
    text = str(files.as_path(path))
    for kind, suffix in SUFFIXES.items():
        if text.lower().endswith(suffix):
            return text[: -len(suffix)], kind
    return text, None


def _file(path: PathLike, kind: str) -> Path:
    """The checkpoint's file for this kind of state."""
    prefix, named = _split(path)
    return files.as_path(path) if kind == named else files.suffixed(prefix, SUFFIXES[kind])


def _tensor_keys(value: Any, keys: _Key = ()) -> Iterator[_Key]:
    if getattr(value, "shape", ()) or isinstance(value, Tensor):
        yield keys
    elif isinstance(value, Mapping | list | tuple) and len(keys) < MOST_NESTING:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensor_keys(item, (*keys, str(key)))


def _keys(state: Any) -> set[_Key]:
    """A state's own keys, and the paths of the tensors further down."""
    if not isinstance(state, Mapping):
        return {_UNKNOWN}
    return {*_tensor_keys(state), *((str(key),) for key in state if key != NAME_TABLE)}


def _named(pattern: re.Pattern[str], keys: Iterable[_Key]) -> set[_Key]:
    return {key for key in keys if pattern.fullmatch(key[-1])}


def _held(path: Path) -> set[_Key]:
    try:
        return _keys(checkpoints.outline(path)) if path.is_file() else set()
    except FormatError:
        return {_UNKNOWN}


def _unclear(file: Path) -> ArgumentError:
    return ArgumentError(
        f"nothing was saved: it is not clear whether this dict is to replace {file}; "
        "end the path in .pdparams or .pdopt to say which file is meant"
    )


def _guessed_kind(state: Mapping[str, Any], path: PathLike) -> str:
    """Paddle takes any dict that does not start with a Parameter for an optimizer's.

    So does this, unless the dict is a model's weights or would replace what it is no version of.
    """
    keys = _keys(state)
    accumulators = _named(_ACCUMULATOR, keys)
    if names := tuple(value.name for value in state.values() if isinstance(value, Parameter)):
        whole_model = all(key[-1].startswith(names) for key in accumulators)
        if whole_model or isinstance(next(iter(state.values())), Parameter):
            return "params"
    held = {kind: _held(_file(path, kind)) for kind in SUFFIXES}
    if accumulators:
        both_in_one = accumulators & held["params"] and not accumulators & held["optimizer"]
        return "params" if both_in_one else "optimizer"
    weights = _named(_WEIGHT, (key for key in _tensor_keys(state) if len(key) == 1))
    # One common key, such as "epoch", does not make two states versions of each other.
    akin = [
        kind
        for kind, theirs in held.items()
        if theirs & weights or 2 * len(theirs & keys) > len(theirs | keys)
    ]
    if len(akin) == 1:
        return akin[0]
    if weights:
        if held["params"]:
            raise _unclear(_file(path, "params"))
        return "params"
    theirs = held["optimizer"]
    precious = _UNKNOWN in theirs or _named(_ACCUMULATOR, theirs) or _named(_WEIGHT, theirs)
    if precious and not (theirs & keys or _named(_SCHEDULE, keys)):
        raise _unclear(_file(path, "optimizer"))
    return "optimizer"


def _spare_only_weights(state: Mapping[str, Any], path: PathLike) -> None:
    """Weights in a nested dict go to .pdopt, where the optimizer's state would replace them."""
    if not _file(path, "params").exists():
        theirs = _held(file := _file(path, "optimizer"))
        if _named(_WEIGHT, theirs) and not (_named(_ACCUMULATOR, theirs) or theirs & _keys(state)):
            raise _unclear(file)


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
    decides, and failing that, its keys. A file that several ranks of a job save is written once.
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
    kind = state_dict.kind if isinstance(state_dict, StateDict) else None
    kind = kind or named or _guessed_kind(state_dict, model_path)
    if kind == "optimizer" and not named:
        _spare_only_weights(state_dict, model_path)

    def write(file: BinaryIO) -> None:
        stored = _on_host(state_dict)
        names = stored.pop(NAME_TABLE, {})
        checkpoints.write(file, stored, names)

    files.save({_file(model_path, kind): write})


def _pair(model_path: PathLike, keep_name_table: bool) -> States | None:
    paths = {kind: _file(model_path, kind) for kind in SUFFIXES}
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
    from gpugraph.formats import archives
    from gpugraph.formats.weights import loading

    with archives.located(path) as found:
        if loading.info_file(found) is None:
            only = loading.only_file(found, ".pdparams") if found.is_dir() else None
            if only and (pair := _pair(only, keep_name_table)):
                return pair
            if found.is_file() and files.suffix_of(found) not in (
                ".pdmodel",
                ".json",
                ".pdiparams",
            ):
                return checkpoints.read(found, None), None
            raise WeightsError(
                f"{found} has no .pdparams file, nor the info file in which jit.save keeps "
                "structured names; read_weights and load_weights take other weights"
            )
        model = loading.contents(found)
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
    if pair := _pair(model_path, keep_name_table):
        return pair
    for path in (Path(prefix), files.suffixed(prefix, ".pdiparams")):
        if path.exists():
            return _exported(path, keep_name_table)
    raise NoCheckpointError(f"there is no {prefix}.pdparams, {prefix}.pdopt or folder {prefix}")
