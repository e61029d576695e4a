"""What passes and formats need to know of an operator. `@operator` takes these as keywords."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Facts:
    #: Whether the formula reads values to the host, whatever the place, and so waits for it.
    on_host: bool = False
    #: Whether it computes on its place, and reads on the host only how much it has kept.
    counts: bool = False
    #: Whether its result follows from its input's shape alone.
    reads_only_shape: bool = False
    #: Whether a layer's `act` may name it.
    activation: bool = False
    #: "low" for the layers of a network, whose products may take 16-bit factors.
    precision: Literal["low", "follow"] = "follow"
    #: Whether it makes much of a tiny input, as a logarithm does, which must not be rounded to 0.
    magnifies: bool = False
    #: Whether it works on the sequences that its input's LoD marks out, or gives its result such.
    needs_lod: bool = False
    #: The input slots whose LoD its results take in a program, in order. None is the first slot.
    shares_lod: str | None = None
    #: Takes the formula's place in shape inference, where that reads values or loops over a length.
    #: It is called like the formula, with every attribute, and returns a `Spec` for each tensor.
    #: A length is None where it depends on values.
    result: Callable[..., Any] | None = None

    # What real Paddle demands of a saved program

    #: The output slots that Paddle insists on, and the formula does not compute.
    side_outputs: str = ""
    #: What Paddle has kernels for. "numbers" leaves out bool and the integers of under 32 bits.
    paddle_dtypes: Literal["any", "numbers", "floats", "float32"] = "numbers"
    #: The most axes of its tensors, in Paddle 1.8 and in Paddle 2.
    paddle_axes: tuple[int, int] = (9, 9)
    #: Whether a result of one value has no axis in Paddle 2, where ours has one.
    paddle_scalar: bool = False
    #: Whether Paddle's kernel takes every integer input for int64.
    reads_int64: bool = False
    #: The one generation that it is saved for, if the other lacks it or gives other results.
    saved_for: Literal[1, 2] | None = None

    @property
    def reads_values(self) -> bool:
        return self.on_host or self.counts
