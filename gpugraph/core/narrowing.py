"""Whether float64 that meets float32 is narrowed, in place of being an error."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar


class Narrowing:
    #: Takes the name of what would narrow. `porting` replaces it for unedited programs.
    permits: ClassVar[Callable[[str], bool]] = staticmethod(lambda what: False)
