"""`set_dict`: gives a layer its weights now, or when its first call has made the parameters."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpugraph.backends.precision import HALVES, decoded
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.tensor import Parameter
from gpugraph.core.undo import Undo
from gpugraph.errors import Error, WeightsError
from gpugraph.fluid.dygraph._matching import match, stored_name
from gpugraph.formats.files import listed
from gpugraph.formats.weights.checkpoints import NAME_TABLE, StateDict
from gpugraph.formats.weights.unbuilt import Unbuilt

if TYPE_CHECKING:
    from gpugraph.fluid.dygraph.layers import Layer


class _Source(NamedTuple):
    values: Mapping[str, Any]
    #: The variable name of each key, if the dict has such a table.
    names: Mapping[str, str]
    from_file: bool
    by_path: bool


class _Waiting(NamedTuple):
    """The weights for a layer that has yet to make its parameters."""

    source: _Source
    prefix: str
    #: The paths, from that layer, of the parameters that it already had.
    done: frozenset[str]


def _by_own_name(own: Mapping[str, Parameter], source: _Source) -> dict[str, str]:
    """The keys that are exactly a parameter's name, or the name that it would have in 1.6."""
    return {
        path: name
        for path, parameter in own.items()
        for name in (parameter.name, getattr(parameter, "_old_name", None))
        if name is not None and name in source.values
    }


def _assign(own: Mapping[str, Parameter], keys: Mapping[str, str], source: _Source) -> None:
    values, names, from_file, by_path = source
    arrays, problems = {}, []
    for path, parameter in own.items():
        if path not in keys:
            problems.append(f"{path if by_path else parameter.name} is missing")
            continue
        value = values[keys[path]]
        if isinstance(value, np.ndarray) and value.dtype in HALVES:  # uint16 is Paddle's bfloat16
            value = decoded(value)
            value = value.astype(FLOAT32, copy=False) if parameter._dtype == FLOAT32 else value
        if isinstance(value, Unbuilt):
            problems.append(f"{keys[path]} is {value!r}, where an array is needed")
            continue
        try:
            arrays[path] = parameter._fitting(value, keys[path])
        except Error as error:
            problems.append(str(error))
    if problems:
        raise WeightsError("set_dict changed nothing:\n  " + "\n  ".join(problems))
    for path, array in arrays.items():
        value, parameter = values[keys[path]], own[path]
        parameter._assign(array)
        if isinstance(value, Parameter):
            parameter._stored_name = value.name
        elif from_file or names or keys[path] != path:
            parameter._stored_name = stored_name(path, keys[path], names)


def _leave_for_later(unbuilt: Sequence[tuple[str, Layer]], source: _Source) -> None:
    for path, layer in unbuilt:
        waiting = _Waiting(source, f"{path}." if path else "", frozenset(layer.state_dict()))
        vars(layer)["_gpugraph_waiting"] = waiting


def set_dict(layer: Layer, values: Mapping[str, Any], deep: bool, by_path: bool) -> None:
    own = layer.state_dict(include_sublayers=deep)
    from_file = isinstance(values, StateDict)
    names = values.get(NAME_TABLE) or getattr(values, "names", None) or {}
    source = _Source(values, names, from_file, by_path)
    layers = list(layer.named_sublayers("", deep, include_self=True))
    # The checkpoints of Paddle 1.6 and of static programs have only variable names.
    by_variable = not by_path or (from_file and not names)
    keys = match(own, values, names, by_path, by_variable)
    if by_variable or any(each._gpugraph_old for _, each in layers):
        named = _by_own_name(own, source)
        keys = named if len(named) == len(own) and not names else named | keys
    used = {*keys.values(), NAME_TABLE}
    unused = [key for key in values if key not in used]
    unbuilt = [(path, each) for path, each in layers if each._gpugraph_will_build()]
    undo = Undo([*own.values()], [*map(vars, own.values()), *(vars(each) for _, each in unbuilt)])
    try:
        _assign(own, keys, source)
        if unbuilt:
            # Copies, since the caller's arrays and parameters may change before the first call.
            kept = {key: copy.deepcopy(values[key]) for key in unused}
            _leave_for_later(unbuilt, source._replace(values=kept))
        elif deep and unused:
            warnings.warn(f"set_dict did not use {listed(map(str, unused))}", stacklevel=3)
    except BaseException:
        undo()
        raise


def set_waiting(layer: Layer) -> None:
    """Set the parameters that `_build_once` has just made, if `set_dict` came before it."""
    if "_gpugraph_waiting" not in vars(layer):
        return
    source, prefix, done = vars(layer)["_gpugraph_waiting"]
    own = {prefix + path: p for path, p in layer.state_dict().items() if path not in done}
    keys = match(own, source.values, source.names, source.by_path, False)
    _assign(own, _by_own_name(own, source) | keys, source)
    below = layer.named_sublayers(prefix.removesuffix("."))
    unbuilt = [(path, each) for path, each in below if each._gpugraph_will_build()]
    _leave_for_later([pair for pair in unbuilt if "_gpugraph_waiting" not in vars(pair[1])], source)
    del vars(layer)["_gpugraph_waiting"]  # last, so that an interrupted call can be repeated
