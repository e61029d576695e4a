"""What passes and formats need to know of an operator. `@operator` takes these as keywords."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Facts:
    #: Whether the formula reads values to the host, whatever the place, and so waits for it.
    on_host: bool = False
    #: Whether a layer's `act` may name it.
    activation: bool = False
    #: Whether it works on the sequences that its input's LoD marks out, or gives its result such.
    needs_lod: bool = False
    #: Takes the formula's place in shape inference, where that reads values or loops over a length.
    #: It is called like the formula, with every attribute, and returns a `Spec` for each tensor.
    #: A length is None where it depends on values.
    result: Callable[..., Any] | None = None
