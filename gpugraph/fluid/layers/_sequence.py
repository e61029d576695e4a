"""Functions on padded batches of sequences: masks, positions, CRFs and CTC.

Without lengths, they take rows with a LoD.
"""

from __future__ import annotations

from typing import Any

from gpugraph.core.dtypes import var_type
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _kept
from gpugraph.fluid._arguments import activate, integer, number, stopping
from gpugraph.fluid._parameters import creator, keeping_lod, require, shape_of
from gpugraph.fluid.layers._reduction import argmax, topk
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.sequence import crf_ctc, padded_sequences

__all__ = [
    "add_position_encoding",
    "crf_decoding",
    "ctc_greedy_decoder",
    "gather_tree",
    "linear_chain_crf",
    "row_conv",
    "sequence_mask",
    "warpctc",
]


def sequence_mask(
    x: Tensor, maxlen: int | Tensor | None = None, dtype: Any = "int64", name: str | None = None
) -> Tensor:
    """For each length, that many ones and then zeros. Without `maxlen`, a GPU must synchronise."""
    mask: Any = padded_sequences.sequence_mask
    if isinstance(maxlen, Tensor):
        out: Tensor = mask(x, maxlen, out_dtype=var_type(dtype))
    else:
        out = mask(x, maxlen=-1 if maxlen is None else integer(maxlen), out_dtype=var_type(dtype))
    return stopping(out)


def gather_tree(ids: Tensor, parents: Tensor) -> Tensor:
    """The sequences of a beam search, traced back from each step's [batch, beams] choices."""
    return padded_sequences.gather_tree(ids, parents)


def add_position_encoding(
    input: Tensor, alpha: float, beta: float, name: str | None = None
) -> Tensor:
    """`alpha * input`, plus `beta` times the sines and cosines of each position on axis 1."""
    return padded_sequences.add_position_encoding(input, alpha=number(alpha), beta=number(beta))


def row_conv(
    input: Tensor, future_context_size: int, param_attr: Attr = None, act: str | None = None
) -> Tensor:
    """Each feature of a sequence as a weighted sum of its present and future."""
    require("row_conv", param_attr=param_attr)
    shape = [future_context_size + 1, shape_of("row_conv", input, 2, 3)[-1]]
    weights = creator("row_conv")(shape, param_attr, input.dtype)
    return keeping_lod(activate(padded_sequences.row_conv(input, weights), act), input)


def linear_chain_crf(
    input: Tensor, label: Tensor, param_attr: Attr = None, length: Tensor | None = None
) -> Tensor:
    """Minus the log-likelihood of each sequence's tags. Calls share transitions by name."""
    rank = 2 if length is None else 3
    tags = shape_of("linear_chain_crf", input, rank, rank)[-1]
    transition = _kept.find_or_create("linear_chain_crf", [tags + 2, tags], param_attr, input.dtype)
    return crf_ctc.linear_chain_crf(input, transition, label, length)[3]


def crf_decoding(
    input: Tensor, param_attr: Attr, label: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    """The best tags under the transitions that `param_attr` names, or where they equal `label`."""
    if (transition := _kept.find(param_attr)) is None:
        raise ArgumentError(
            "crf_decoding: param_attr must have the name that was given to linear_chain_crf"
        )
    return crf_ctc.crf_decoding(input, transition, label, length)


def warpctc(
    input: Tensor,
    label: Tensor,
    blank: int = 0,
    norm_by_times: bool = False,
    input_length: Tensor | None = None,
    label_length: Tensor | None = None,
) -> Tensor:
    """The CTC loss of logits, time first if padded. `norm_by_times` scales only the gradient."""
    times, sizes = (None, None) if label_length is None else (input_length, label_length)
    return crf_ctc.warpctc(
        input, label, times, sizes, blank=integer(blank), norm_by_times=norm_by_times
    )


def ctc_greedy_decoder(
    input: Tensor,
    blank: int,
    input_length: Tensor | None = None,
    padding_value: int = 0,
    name: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each step's best class, without repeats and blanks; and if padded, how many are left."""
    if input_length is None:
        shape_of("ctc_greedy_decoder", input, 2, 2)
        best = keeping_lod(topk(input, 1)[1], input)
        return padded_sequences.ctc_align(best, blank=integer(blank))[0]
    shape_of("ctc_greedy_decoder", input, 3, 3)
    return padded_sequences.ctc_align(
        argmax(input, 2), input_length, blank=integer(blank), padding_value=integer(padding_value)
    )
