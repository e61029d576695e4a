"""Mixed precision."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpugraph.core.undo import Restorable


class AutomaticPrecision(Restorable):
    """Mixed precision for a training step that was written for float32."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def active(self) -> AbstractContextManager[None]:
        """The block in which the step runs."""
        return nullcontext()
