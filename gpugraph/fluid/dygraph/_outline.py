"""A Layer's `repr`: the tree of its sublayers, with their settings and parameter shapes."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from gpugraph.core.display import bounded

_MOST_LINES = 200
#: Arguments that say nothing about what a layer computes.
_SILENT = ("name", "name_scope", "dtype", "use_cudnn", "in_place", "param_attr", "bias_attr")
#: Where a standard layer keeps an argument under another name.
_KEPT_AS = {"p": "_dropout_prob"}


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) and 0 < len(value) <= 8 else [value]
    return all(isinstance(item, int | float | str) for item in items)


def _settings(layer: Any) -> Iterator[str]:
    """The constructor's arguments that the layer keeps as attributes, unless they are defaults."""
    own = vars(layer)
    for name, argument in inspect.signature(type(layer).__init__).parameters.items():
        kept = next((key for key in (f"_{name}", name, _KEPT_AS.get(name)) if key in own), None)
        if kept is None or name in _SILENT or not _is_plain(value := own[kept]):
            continue
        default = 1 if name == "groups" and argument.default is None else argument.default
        if name.endswith("padding") and own.get("_gpugraph_algorithm", "EXPLICIT") != "EXPLICIT":
            value = own["_gpugraph_algorithm"]
        elif isinstance(value, list | tuple) and type(default) is int and len(set(value)) == 1:
            value = value[0]
        if isinstance(default, str) and not isinstance(value, str):
            continue  # kept as a code
        if not (_is_plain(default) and value == default):
            yield f"{name}={value!r}"


def _lines(layer: Any, above: tuple[int, ...]) -> list[str]:
    own, kind = vars(layer), type(layer).__name__
    if id(layer) in above:
        return [f"{kind}(...)"]
    parameters = own.get("_parameters", {}).items()
    shapes = [f"{name}={list(p._shape)}" for name, p in parameters if p is not None]
    lines = [f"{kind}({', '.join([*_settings(layer), *shapes])})"]

    def shown(pair: tuple[str, Any]) -> list[str]:
        if getattr(type(pair[1]).__repr__, "__module__", "") != f"{__package__}.layers":
            return repr(pair[1]).split("\n")
        return _lines(pair[1], (*above, id(layer)))

    for (first, *rest), alike in itertools.groupby(own.get("_sub_layers", {}).items(), shown):
        names = [name for name, _ in alike]
        if len(names) > 2:
            lines.append(f"{names[0]} to {names[-1]}: {len(names)} x {first}")
        else:
            lines.append(f"{', '.join(map(str, names))}: {first}")
        lines += [f"  {line}" for line in rest]
    return lines


def outline(layer: Any) -> str:
    head, *lines = _lines(layer, ())
    return bounded(head, lines, _MOST_LINES)
