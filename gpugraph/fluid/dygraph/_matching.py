"""Decides which stored tensor belongs to which parameter."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gpugraph.core.tensor import Parameter

#: A generated name, such as `conv2d_3.w_0`. Paddle 2 numbers `batch_norm2d` in place of ours.
_GENERATED = re.compile(r"(?:(batch_norm)[123]d|(.+))_(\d{1,9})(\.[wb]_\d+)")


def _by_kind(names: Iterable[str]) -> dict[str, list[tuple[int, str, str]]]:
    kinds = defaultdict(list)
    for name in names:
        if parts := _GENERATED.fullmatch(name):
            kinds[parts[1] or parts[2]].append((int(parts[3]), parts[4], name))
    return {kind: sorted(found) for kind, found in kinds.items()}


def _pattern(found: list[tuple[int, str, str]]) -> list[tuple[int, str]]:
    return [(number - found[0][0], suffix) for number, suffix, _ in found]


def _by_variable_name(own: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """Each variable's key: its own name, or the name that it had when the model was first built.

    Building a model again shifts the numbers of each kind of layer by one amount. Only where such
    a shift explains every name of a kind is it undone.
    """
    found = {name: name for name in own if name in keys}
    stored = _by_kind(keys)
    for kind, ours in _by_kind(own).items():
        if _pattern(ours) == _pattern(theirs := stored.get(kind, [])):
            found.update((a[2], b[2]) for a, b in zip(ours, theirs, strict=True))
    return found


def match(
    own: Mapping[str, Parameter],
    keys: Collection[str],
    names: Mapping[str, str],
    by_path: bool,
    by_variable: bool,
) -> dict[str, str]:
    """The key for each path of `own` that has one. `names` is the file's name table."""
    found = {}
    for path in own if by_path else ():
        if path in keys:
            found[path] = path
        elif names.get(path) in keys:
            found[path] = names[path]
    if by_variable:
        # Where the file says which path a tensor had, a generated name is no evidence against it.
        claimed = {*found.values(), *(names.values() if found else ())}
        free = {key for key in keys if isinstance(key, str) and key not in claimed}
        variables = _by_variable_name({p.name for p in own.values()}, free)
        if not found and not variables:
            tabled = {name: path for path, name in names.items() if path in keys}
            variables = tabled if all(p.name in tabled for p in own.values()) else {}
        found = {path: variables[p.name] for path, p in own.items() if p.name in variables} | found
    # A shared parameter need only be stored under one of its paths.
    shared = {id(own[path]): key for path, key in found.items()}
    return {path: found.get(path, shared[id(p)]) for path, p in own.items() if id(p) in shared}


def stored_name(path: str, key: str, names: Mapping[str, str]) -> str | None:
    """The variable name that the values under `key` had in their file, if that is known."""
    return names.get(key, None if key == path else key)
