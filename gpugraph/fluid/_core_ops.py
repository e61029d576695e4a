"""`core.ops`: each operator as a function of tensors, then attribute names and values in turn."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from gpugraph.errors import ArgumentError
from gpugraph.ops.declare import OPERATORS
from gpugraph.static.raw import Unset, run_operator


@functools.cache
def _signatures() -> dict[str, list[str]]:
    """By type, the slots of the arguments and of the results. tests/paddle/record.py writes it.

    An argument `>Out` is a tensor to store that output in, and `#Out` is its number of tensors.
    """
    found: dict[str, list[str]] = json.loads(Path(__file__).with_suffix(".json").read_text())
    return found


def _function(type: str, parameters: list[str], results: list[str]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        rest = args[len(parameters) :]
        if len(args) < len(parameters) or len(rest) % 2:
            raise ArgumentError(
                f"core.ops.{type} takes {', '.join(parameters) or 'no tensor'}, "
                "then pairs of an attribute's name and value"
            )
        inputs: dict[str, Any] = {}
        outputs: dict[str, Any] = {slot: Unset() for slot in results}
        for slot, value in zip(parameters, args, strict=False):
            if slot[0] == "#":
                outputs[slot[1:]] = [Unset() for _ in range(value)]
            else:
                (outputs if slot[0] == ">" else inputs)[slot.lstrip(">")] = value
        run_operator(type, inputs, outputs, dict(zip(rest[::2], rest[1::2], strict=True)))
        return outputs[results[0]] if len(results) == 1 else tuple(outputs.values())

    call.__name__ = call.__qualname__ = type
    return call


class Operators(ModuleType):
    """Makes each function at its first use."""

    def __getattr__(self, type: str) -> Callable[..., Any]:
        from gpugraph.formats.paddle.importers.node import ADAPTERS

        if not (type in OPERATORS or type in ADAPTERS) or type not in _signatures():
            raise AttributeError(f"fluid.core.ops has no operator {type!r} in gpugraph")
        parameters, results = _signatures()[type]
        function = vars(self)[type] = _function(type, parameters.split(), results.split())
        return function
