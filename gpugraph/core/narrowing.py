"""Whether float64 that meets float32 is narrowed, in place of being an error."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

from gpugraph.core.lines import user_line


class Narrowing:
    """NumPy 2 widens a float32 array times `np.sqrt(2)`, which code of 2020 did not expect."""

    #: Set for unedited programs.
    on: ClassVar[bool] = False
    _warned: ClassVar[dict[Any, int]] = {}

    @classmethod
    def permits(cls, what: str) -> bool:
        """Whether to narrow. If so, the user's line gets a warning."""
        if cls.on:
            message = (
                f"{what}: took float64 as float32. NumPy 2 makes float64 of a float32 array and a "
                "float64 scalar, where NumPy 1 kept float32; add .astype('float32')"
            )
            warnings.warn_explicit(message, UserWarning, *user_line(), registry=cls._warned)
        return cls.on
