"""Which operators of a static graph leave their usual precision."""

from __future__ import annotations

from collections.abc import Iterable

from gpugraph.core.amp import Amp
from gpugraph.core.dtypes import FLOAT16
from gpugraph.errors import ArgumentError
from gpugraph.fluid.dygraph.amp import _operator_types
from gpugraph.ops.declare import OPERATORS

__all__ = ["AutoMixedPrecisionLists"]


def _usual(precision: str) -> set[str]:
    return {type for type, declared in OPERATORS.items() if declared.precision == precision}


class AutoMixedPrecisionLists:
    """White operators compute in float16, black ones in float32, and gray ones as their inputs are.

    An operator that reads or writes one of `custom_black_varnames` is black.
    """

    def __init__(
        self,
        custom_white_list: Iterable[str] | None = None,
        custom_black_list: Iterable[str] | None = None,
        custom_black_varnames: Iterable[str] | None = None,
    ) -> None:
        owner = type(self).__name__
        low = _operator_types(f"{owner}: custom_white_list", custom_white_list)
        full = _operator_types(f"{owner}: custom_black_list", custom_black_list)
        if both := low & full:
            raise ArgumentError(f"{owner}: both lists have {', '.join(sorted(both))}")
        self.white_list = (_usual("low") | low) - full
        self.black_list = (_usual("full") | full) - low
        self.gray_list = _usual("follow") - low - full
        self.black_varnames = custom_black_varnames

    def _mode(self) -> Amp:
        return Amp(
            FLOAT16, frozenset(self.white_list), frozenset(self.black_list - self.white_list)
        )
