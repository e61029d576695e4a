"""In Paddle 1.6 and 1.7 every tensor is true, so programs write `if bias:` for `is not None`."""

from __future__ import annotations

import math

from gpugraph.core.lines import Line, user_line
from gpugraph.core.tensor import Tensor


def allow_presence_tests() -> None:
    """Make a tensor of several numbers true, where Paddle 1.8 raises."""
    strict = Tensor.__bool__
    # A line that tested for presence once still does when a last batch has one element.
    lines: set[Line] = set()

    def present_or_true(self: Tensor) -> bool:
        if self._dtype.kind != "b":
            line = user_line()
            if math.prod(self._shape) != 1:
                lines.add(line)
            if line in lines:
                return True
        return strict(self)

    Tensor.__bool__ = present_or_true  # type: ignore[method-assign]
