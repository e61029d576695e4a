"""What passes and formats need to know of an operator. `@operator` takes these as keywords."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpugraph.core.lod import Lod
from gpugraph.core.tensor import Tensor

#: From the LoD levels of each input slot's members, and every attribute, to each output slot's.
LevelRule = Callable[[Mapping[str, list[int]], Mapping[str, Any]], Mapping[str, int]]
#: From the tensors in an operator's first slot, and every attribute, to its one result's LoD.
LodRule = Callable[[Sequence[Tensor], Mapping[str, Any]], Lod]


def fixed_levels(**levels: int) -> LevelRule:
    """The rule of results that have so many levels, whatever the inputs have."""
    return lambda *_: levels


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
    #: What it computes in under mixed precision. The products of a network's layers are "low", and
    #: take 16 bits. One that can "follow" is right in either format, and keeps that of its inputs.
    #: The others take "full" float32, which is also how they serve bfloat16 inputs at any time.
    precision: Literal["low", "follow", "full"] = "full"
    #: Whether the formula of a "full" operator can take 16 bits, if the user asks for that.
    takes_halves: bool = False
    #: The input slots that stay float32 beside a 16-bit input, such as a norm's parameters.
    float32_slots: str = ""
    #: Whether a "low" operator keeps its state in float32, and so casts its factors by itself.
    recurrent: bool = False
    #: Whether its float results are float32 whatever its inputs are, as a metric's are.
    own_dtype: bool = False
    #: Whether it makes much of a tiny input, as a logarithm does, which must not be rounded to 0.
    magnifies: bool = False
    #: Whether it works on the sequences that its input's LoD marks out, or gives its result such.
    needs_lod: bool = False
    #: The input slots whose LoD its results take in a program, in order, if they have as many
    #: rows. None is the first tensor of the first slot.
    shares_lod: str | None = None
    #: For an operator that may work along the rows, so that their number does not tell.
    lod: LodRule | None = None
    #: The `lod_level` of its results while a program is built, where `shares_lod` does not tell.
    #: An output slot that the rule leaves out has none.
    lod_level: LevelRule | None = None
    #: Takes the formula's place in shape inference, where that reads values or loops over a length.
    #: It is called like the formula, with every attribute, and returns a `Spec` for each tensor.
    #: A length is None where it depends on values.
    result: Callable[..., Any] | None = None
    #: Beside `result`: the input slots that gradients reach. None is all that hold floats.
    gradient_slots: str | None = None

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
