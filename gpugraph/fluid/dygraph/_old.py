"""Paddle 1.6's way to make layers: a `name_scope` first, and sizes taken from the first input."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpugraph.core.modes import state
from gpugraph.errors import ArgumentTypeError

_NUMBERED = re.compile(r"_\d+")


class Old(NamedTuple):
    """What a layer made by a 1.6 constructor keeps as `_gpugraph_old`."""

    name_scope: str
    #: 1.6's attribute for each parameter, mapped to today's.
    aliases: Mapping[str, str]
    #: Whether the parameters wait for the first input, and whether they then take its dtype.
    lazy: bool = False
    follows_dtype: bool = False


def old_name(name_scope: str, layer: object) -> str:
    """The name that 1.6 gives a layer, as in `mnist/MNIST_0/Conv2D_0`.

    A program's own layers are named as in 1.8, since nothing tells which release they were
    written for. So a scope that starts with such a name is first put in 1.6's terms.
    """
    for number in reversed(list(_NUMBERED.finditer(name_scope))):
        if known := state.names.old_scopes.get(name_scope[: number.end()]):
            name_scope = known + name_scope[number.end() :]
            break
    return state.names(f"{name_scope}/{type(layer).__name__}")


def _starts_with_a_name(*args: Any, **kwargs: Any) -> bool:
    return bool(args) and isinstance(args[0], str)


def old_constructor(
    order: str,
    *,
    inferred: str = "",
    defaults: Mapping[str, Any] | None = None,
    aliases: Mapping[str, str] | None = None,
    is_old: Callable[..., bool] = _starts_with_a_name,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Let a layer's `__init__` take 1.6's arguments too: `name_scope`, then those in `order`.

    `__init__` gets None for the `inferred` arguments, which needs a `Lazy` layer. `defaults` holds
    those that differ from today's. An argument that only 1.6 has becomes the attribute `_<name>`.
    """

    def decorate(init: Callable[..., None]) -> Callable[..., None]:
        today = inspect.signature(init).parameters
        known = {name: parameter.default for name, parameter in today.items()} | {
            **(defaults or {})
        }
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        signature = inspect.Signature(
            [
                inspect.Parameter("name_scope", kind),
                *(
                    inspect.Parameter(name, kind, default=known.get(name, empty))
                    for name in order.split()
                ),
            ]
        )

        @functools.wraps(init)
        def either(self: Any, *args: Any, **kwargs: Any) -> None:
            if "name_scope" not in kwargs and not is_old(*args, **kwargs):
                return init(self, *args, **kwargs)
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise ArgumentTypeError(
                    f"{type(self).__name__}: {error}. With a name_scope it takes Paddle 1.6's "
                    f"arguments, {signature}"
                ) from None
            bound.apply_defaults()
            given = bound.arguments
            scope = given.pop("name_scope")
            vars(self)["_gpugraph_old"] = Old(
                scope, aliases or {}, bool(inferred), "dtype" not in given
            )
            vars(self).update(
                {f"_{name}": given.pop(name) for name in [*given] if name not in today}
            )
            return init(self, **given, **dict.fromkeys(inferred.split()))

        vars(either)["other_signature"] = signature
        return either

    return decorate
