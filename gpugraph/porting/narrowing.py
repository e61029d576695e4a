"""NumPy 2 widens a float32 array times `np.sqrt(2)`, which code of 2020 did not expect."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from gpugraph.core.lines import user_line
from gpugraph.core.narrowing import Narrowing


def allow_float64() -> None:
    """Take float64 that meets float32 as float32, and warn once at each line."""
    warned: dict[Any, int] = {}

    def permits(what: str) -> bool:
        message = (
            f"{what}: took float64 as float32. NumPy 2 makes float64 of a float32 array and a "
            "float64 scalar, where NumPy 1 kept float32; add .astype('float32')"
        )
        warnings.warn_explicit(message, UserWarning, *user_line(), registry=warned)
        return True

    if int(np.__version__.partition(".")[0]) >= 2:
        Narrowing.permits = staticmethod(permits)
