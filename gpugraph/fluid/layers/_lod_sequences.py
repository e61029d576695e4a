"""Functions on sequences that lie one after another in a tensor's rows, marked out by its LoD."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import extents, integer, integers, number, pair
from gpugraph.fluid._parameters import (
    Extent,
    as_list,
    convolved,
    creator,
    require,
    shape_of,
)
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.sequence import beam_search as beams
from gpugraph.ops.sequence import lod, lod_movement, lod_sequences

__all__ = [
    "beam_search",
    "beam_search_decode",
    "filter_by_instag",
    "im2sequence",
    "lod_append",
    "lod_reset",
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_first_step",
    "sequence_last_step",
    "sequence_pad",
    "sequence_pool",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_scatter",
    "sequence_slice",
    "sequence_softmax",
    "sequence_unpad",
]


def lod_reset(
    x: Tensor, y: Tensor | None = None, target_lod: Sequence[int] | None = None
) -> Tensor:
    """`x` with the LoD of `y`, or else with the offsets that `y` or `target_lod` holds."""
    if y is not None:
        return lod.lod_reset(x, y)
    if target_lod is None:
        raise ArgumentError("lod_reset: give y or target_lod")
    return lod.lod_reset(x, target_lod=integers(target_lod))


def lod_append(x: Tensor, level: Tensor | Iterable[int]) -> Tensor:
    """`x` with one more level of LoD, given as offsets."""
    if isinstance(level, Tensor):
        return lod.lod_reset(x, level, append=True)
    if not isinstance(level, Iterable):
        raise ArgumentError(f"lod_append: level is {level!r}, expected offsets")
    return lod.lod_reset(x, target_lod=integers(level), append=True)


def sequence_pool(
    input: Tensor, pool_type: str, is_test: bool = False, pad_value: float = 0.0
) -> Tensor:
    """Each sequence's "sum", "average", "sqrt", "max", "first" or "last" row, or `pad_value`."""
    kind = str(pool_type).upper()
    return lod_sequences.sequence_pool(input, pooltype=kind, pad_value=float(number(pad_value)))


def sequence_first_step(input: Tensor) -> Tensor:
    """Each sequence's first row."""
    return sequence_pool(input, "first")


def sequence_last_step(input: Tensor) -> Tensor:
    """Each sequence's last row."""
    return sequence_pool(input, "last")


def sequence_softmax(input: Tensor, use_cudnn: bool = False, name: str | None = None) -> Tensor:
    """The softmax of each sequence of a column."""
    return lod_sequences.sequence_softmax(input)


def sequence_conv(
    input: Tensor,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: Attr = None,
    param_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Tensor:
    """A convolution along each sequence. A row's window starts `padding_start` rows after it."""
    require("sequence_conv", param_attr=param_attr)
    size, features = integer(filter_size), shape_of("sequence_conv", input, 2, 2)[1]
    create = creator("sequence_conv", name)
    weight = create([size * features, num_filters], param_attr, input.dtype)
    bias = create([num_filters], bias_attr, input.dtype, True)
    start = -(size // 2) if padding_start is None else integer(padding_start)
    return convolved(input, weight, bias, size, start, integer(filter_stride), act)


def filter_by_instag(
    ins: Tensor, ins_tag: Tensor, filter_tag: Tensor, is_lod: bool, out_val_if_empty: int = 0
) -> list[Tensor]:
    """The rows of `ins`, or its sequences, whose tags include a `filter_tag`; and a 1 for each.

    If none is left, it gives one row of `out_val_if_empty`, and a 0.
    """
    filler = integer(out_val_if_empty)
    return list(
        lod_movement.filter_by_instag(
            ins, ins_tag, filter_tag, is_lod=bool(is_lod), out_val_if_empty=filler
        )
    )


def sequence_concat(input: Sequence[Tensor], name: str | None = None) -> Tensor:
    """Each sequence of the first input, followed by the matching ones of the others."""
    return lod_movement.sequence_concat(as_list(input))


def sequence_slice(
    input: Tensor, offset: Tensor, length: Tensor, name: str | None = None
) -> Tensor:
    """Of each sequence, `length` rows from `offset` on. Both hold a number for each sequence."""
    return lod_movement.sequence_slice(input, offset, length)


def sequence_expand(x: Tensor, y: Tensor, ref_level: int = -1, name: str | None = None) -> Tensor:
    """Each row or sequence of `x`, as many times as the lengths in a level of the LoD of `y`."""
    return lod_movement.sequence_expand(x, y, ref_level=integer(ref_level))


def sequence_expand_as(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Each row of `x`, repeated to make a sequence as long as the matching one of `y`."""
    return lod_movement.sequence_expand_as(x, y)


def sequence_pad(
    x: Tensor, pad_value: Tensor, maxlen: int | None = None, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The sequences as [batch, steps, ...], and their lengths."""
    steps = -1 if maxlen is None else integer(maxlen)
    return lod_movement.sequence_pad(x, pad_value, padded_length=steps)


def sequence_unpad(x: Tensor, length: Tensor, name: str | None = None) -> Tensor:
    """The first `length` steps of each member of [batch, steps, ...], as rows with a LoD."""
    return lod_movement.sequence_unpad(x, length)


def sequence_reshape(input: Tensor, new_dim: int) -> Tensor:
    """Each sequence's values, in rows of `new_dim`."""
    return lod_movement.sequence_reshape(input, new_dim=integer(new_dim))


def sequence_reverse(x: Tensor, name: str | None = None) -> Tensor:
    """Each sequence from its last row to its first."""
    return lod_movement.sequence_reverse(x)


def sequence_scatter(
    input: Tensor, index: Tensor, updates: Tensor, name: str | None = None
) -> Tensor:
    """`input`, with each sequence of `updates` added to its row at the columns in `index`."""
    return lod_movement.sequence_scatter(input, index, updates)


def sequence_enumerate(
    input: Tensor, win_size: int, pad_value: int = 0, name: str | None = None
) -> Tensor:
    """For each token, the `win_size` from it on, with `pad_value` after its sequence's end."""
    return lod_movement.sequence_enumerate(
        input, win_size=integer(win_size), pad_value=integer(pad_value)
    )


def im2sequence(
    input: Tensor,
    filter_size: Extent = 1,
    stride: Extent = 1,
    padding: Extent = 0,
    input_image_size: Tensor | None = None,
    out_stride: Extent = 1,
    name: str | None = None,
) -> Tensor:
    """A sequence of windows for each image. Four paddings are the top, left, bottom and right."""
    shape_of("im2sequence", input, 4, 4)
    sides = integers(padding)
    return lod_sequences.im2sequence(
        input,
        input_image_size,
        kernels=pair("filter_size", filter_size),
        strides=pair("stride", stride),
        paddings=sides if len(sides) == 4 else extents("padding", sides, 2) * 2,
        out_stride=pair("out_stride", out_stride),
    )


def beam_search(
    pre_ids: Tensor,
    pre_scores: Tensor,
    ids: Tensor | None,
    scores: Tensor,
    beam_size: int,
    end_id: int,
    level: int = 0,
    is_accumulated: bool = True,
    name: str | None = None,
    return_parent_idx: bool = False,
) -> tuple[Tensor, ...]:
    """Each source's best candidates and their scores, and on request the row of each's prefix."""
    found = beams.beam_search(
        *(pre_ids, pre_scores, ids, scores),
        level=integer(level),
        beam_size=integer(beam_size),
        end_id=integer(end_id),
        is_accumulated=bool(is_accumulated),
    )
    return found if return_parent_idx else found[:2]


def beam_search_decode(
    ids: Tensor, scores: Tensor, beam_size: int, end_id: int, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Each source's sentences and their scores, from arrays of what each `beam_search` gave."""
    return beams.beam_search_decode(
        ids, scores, beam_size=integer(beam_size), end_id=integer(end_id)
    )
