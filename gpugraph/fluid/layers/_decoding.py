"""Decoders, which feed a cell with what it gave a step earlier: beam search, greedy and sampled."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends.precision import BFLOAT16, HALVES
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import shape_for
from gpugraph.fluid.layers._blocks import While, variable
from gpugraph.fluid.layers._control_flow import array_write, create_array, increment
from gpugraph.fluid.layers._creation import (
    assign,
    fill_constant,
    fill_constant_batch_size_like,
    zeros_like,
)
from gpugraph.fluid.layers._elementwise import (
    cast,
    elementwise_floordiv,
    elementwise_mod,
    equal,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
)
from gpugraph.fluid.layers._nn import softmax
from gpugraph.fluid.layers._random import uniform_random
from gpugraph.fluid.layers._recurrent import choose, joined, swapped
from gpugraph.fluid.layers._reduction import argmax, cumsum, reduce_all, topk
from gpugraph.fluid.layers._selection import gather
from gpugraph.fluid.layers._sequence import gather_tree
from gpugraph.fluid.layers._tensor import (
    expand,
    expand_as,
    pad,
    reshape,
    shape,
    squeeze,
    stack,
    unsqueeze,
    unstack,
)
from gpugraph.fluid.layers.utils import (
    assert_same_structure,
    copy_mutable_vars,
    flatten,
    map_structure,
    pack_sequence_as,
)
from gpugraph.static import control
from gpugraph.static.program import current_block

__all__ = [
    "BasicDecoder",
    "BeamSearchDecoder",
    "DecodeHelper",
    "Decoder",
    "GreedyEmbeddingHelper",
    "SampleEmbeddingHelper",
    "TrainingHelper",
    "dynamic_decode",
]

Function = Callable[[Any], Any]


def _applied(function: Function | None, x: Any) -> Any:
    return x if function is None else function(x)


def _tiled(x: Tensor, beams: int) -> Tensor:
    return expand(unsqueeze(x, [1]), [1, beams] + [1] * (len(x._shape) - 1))


def _regrouped(x: Tensor, axes: int, sizes: list[int]) -> Tensor:
    """`x` with `sizes` in place of its first one or two axes. One of them may be negative."""
    sizes, rest = [max(n, -1) for n in sizes], x.shape[axes:]
    if not x._is_symbolic or all(n > 0 for n in rest):
        # A cache may start empty, and to `reshape` a length of 0 means something else.
        sizes += rest
        return fill_constant(sizes, x.dtype, 0) if 0 in x._shape else reshape(x, sizes)
    # There it copies a length, and a -1 could not be worked out for a tensor that may be empty.
    lengths, stated = shape(x), math.prod(n for n in sizes if n > 0)
    rows: Any = lengths[0] * lengths[1] if axes == 2 else lengths[0]
    first = [*(rows // stated if n < 0 else n for n in sizes), 1][:2]
    out = reshape(x if axes == 2 else unsqueeze(x, [1]), first + [0] * len(rest))
    return out if len(sizes) == 2 else squeeze(out, [1])


def _merged(x: Tensor) -> Tensor:
    batch, beams = x.shape[:2]
    return _regrouped(x, 2, [-1 if min(batch, beams) < 0 else batch * beams])


def _split(x: Tensor, beams: int) -> Tensor:
    return _regrouped(x, 1, [x.shape[0] // beams, beams])


class Decoder:
    """What `dynamic_decode` drives."""

    def initialize(self, inits: Any) -> tuple[Any, Any, Tensor]:
        """The first inputs and states, and which sequences are finished."""
        raise NotImplementedError(f"{type(self).__name__} has no initialize method")

    def step(self, time: Tensor, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, the next states, the next inputs, and which sequences are finished."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        """The final outputs and states, from outputs with time as the first axis. Optional."""
        raise NotImplementedError(f"{type(self).__name__} has no finalize method")


class BeamSearchDecoder(Decoder):
    """Beam search. Its tensors start with [batch, beams], which the cell sees as one axis."""

    class OutputWrapper(NamedTuple):
        scores: Tensor
        predicted_ids: Tensor
        parent_ids: Tensor

    class StateWrapper(NamedTuple):
        cell_states: Any
        log_probs: Tensor
        finished: Tensor
        lengths: Tensor

    #: What a score falls by to rule its beam out.
    kinf = 1e9

    def __init__(
        self,
        cell: Any,
        start_token: int,
        end_token: int,
        beam_size: int,
        embedding_fn: Function | None = None,
        output_fn: Function | None = None,
    ) -> None:
        self.cell = cell
        self.start_token = start_token
        self.end_token = end_token
        self.beam_size = beam_size
        self.embedding_fn = embedding_fn
        self.output_fn = output_fn

    @staticmethod
    def tile_beam_merge_with_batch(x: Tensor, beam_size: int) -> Tensor:
        """Each row of `x`, `beam_size` times in a row, as a cell needs its other inputs."""
        return _merged(_tiled(x, beam_size))

    # Subclasses in programs call and override these private methods.

    def _expand_to_beam_size(self, x: Tensor) -> Tensor:
        return _tiled(x, self.beam_size)

    def _merge_batch_beams(self, x: Tensor) -> Tensor:
        return _merged(x)

    def _split_batch_beams(self, x: Tensor) -> Tensor:
        return _split(x, self.beam_size)

    def _mask_probs(self, probs: Tensor, finished: Tensor) -> Any:
        """A finished beam can only repeat the end token, and at no cost."""
        ending = expand_as(reshape(self.noend_mask_tensor, [1, 1, -1]), probs)
        return choose(cast(finished, "bool"), ending, probs)

    def _gather(self, x: Tensor, indices: Tensor, batch_size: Any) -> Tensor:
        """`x[i, indices[i, j]]`. The batch size is `x`'s, so that no tensor needs to be read."""
        batch, choices = x.shape[:2]
        if batch < 0:
            each = fill_constant_batch_size_like(x, [-1, 1], "int64", choices)
            starts = cumsum(each, axis=0, exclusive=True)
        else:
            starts = assign(np.arange(batch, dtype="int64")[:, None] * choices)
        rows = reshape(cast(indices, "int64") + starts, [-1])
        chosen = gather(_merged(x), rows, overwrite=False)  # beams share parents
        return _split(chosen, indices.shape[1])

    def initialize(self, initial_cell_states: Any) -> tuple[Any, Any, Tensor]:
        """The start tokens, and states in which only each sequence's first beam is alive."""
        first = flatten(initial_cell_states)[0]

        def per_beam(dtype: str, value: int) -> Tensor:
            return fill_constant_batch_size_like(first, [-1, self.beam_size], dtype, value)

        self.batch_size = shape(first)[0]
        self.start_token_tensor = fill_constant([1], "int64", self.start_token)
        self.end_token_tensor = fill_constant([1], "int64", self.end_token)
        handicaps = np.where(np.arange(self.beam_size) > 0, -self.kinf, 0).astype("float32")
        states = self.StateWrapper(
            map_structure(self._expand_to_beam_size, initial_cell_states),
            per_beam("float32", 0) + assign(handicaps),
            per_beam("bool", 0),
            per_beam("int64", 0),
        )
        inputs = _applied(self.embedding_fn, per_beam("int64", self.start_token))
        return inputs, states, states.finished

    def _beam_search_step(
        self, time: Any, logits: Tensor, next_cell_states: Any, beam_state: Any
    ) -> tuple[OutputWrapper, StateWrapper]:
        if logits._dtype == BFLOAT16 or (state.amp and logits._dtype in HALVES):
            logits = cast(logits, "float32")  # the scores are sums over many steps
        self.vocab_size = size = logits.shape[-1]
        if not 0 <= self.end_token < size:
            raise ArgumentError(f"end_token is {self.end_token}, expected 0 to {size - 1}")
        self.vocab_size_tensor = fill_constant([1], "int64", size)
        ending = np.where(np.arange(size) == self.end_token, 0, -self.kinf)
        self.noend_mask_tensor = assign(ending.astype(logits._dtype))
        gains = self._mask_probs(log(softmax(logits)), beam_state.finished)
        totals = gains + unsqueeze(cast(beam_state.log_probs, logits.dtype), [2])
        totals = reshape(totals, [-1, self.beam_size * size])
        scores, best = topk(totals, self.beam_size)
        parents = elementwise_floordiv(best, self.vocab_size_tensor)
        tokens = elementwise_mod(best, self.vocab_size_tensor)

        def inherited(x: Tensor) -> Tensor:
            return self._gather(x, parents, self.batch_size)

        ended = inherited(beam_state.finished)
        states = self.StateWrapper(
            map_structure(inherited, next_cell_states),
            self._gather(totals, best, self.batch_size),
            logical_or(ended, equal(tokens, self.end_token_tensor)),
            inherited(beam_state.lengths) + cast(logical_not(ended), beam_state.lengths.dtype),
        )
        return self.OutputWrapper(scores, tokens, parents), states

    def step(self, time: Tensor, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Extend each beam by every token, and keep each sequence's `beam_size` best."""
        merged = map_structure(self._merge_batch_beams, [inputs, states.cell_states])
        returned = list(self.cell(*merged, **kwargs))
        outputs, cell_states = map_structure(self._split_batch_beams, returned)
        chosen, states = self._beam_search_step(
            time=time,
            logits=_applied(self.output_fn, outputs),
            next_cell_states=cell_states,
            beam_state=states,
        )
        return chosen, states, _applied(self.embedding_fn, chosen.predicted_ids), states.finished

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        """The tokens of the last beams, as [steps, batch, beams], and the states."""
        return gather_tree(outputs.predicted_ids, outputs.parent_ids), final_states


class DecodeHelper:
    """Tells a `BasicDecoder` what to feed its cell."""

    def initialize(self) -> Any:
        """The first inputs, and which sequences are finished."""

    def sample(self, time: Tensor, outputs: Any, states: Any) -> Any:
        """The token of each sequence."""

    def next_inputs(self, time: Tensor, outputs: Any, states: Any, sample_ids: Tensor) -> Any:
        """Which sequences are finished, the next inputs, and the next states."""


def _steps_and_one(x: Tensor, time_major: bool) -> Any:
    """The steps of `x` and one of zeros: a list, or in a static graph one variable."""
    if x._is_symbolic:
        return pad(x if time_major else swapped(x), [0, 1] + [0, 0] * (len(x.shape) - 1))
    steps = unstack(x, 0 if time_major else 1)
    return [*steps, zeros_like(steps[0])]


class TrainingHelper(DecodeHelper):
    """Feeds the steps of `inputs`, whatever the cell predicts."""

    def __init__(self, inputs: Any, sequence_length: Tensor, time_major: bool = False) -> None:
        self.inputs = inputs
        self.sequence_length = sequence_length
        self.time_major = time_major
        # The last step asks for one input more than there is.
        self._steps = [_steps_and_one(x, time_major) for x in flatten(inputs)]

    def _fed(self, time: Any) -> tuple[Any, Tensor]:
        if isinstance(time, Tensor):
            inputs = [squeeze(gather(x, time, overwrite=False), [0]) for x in self._steps]
            done = cast(time, self.sequence_length.dtype)
        elif time < len(self._steps[0]):
            inputs = [xs[time] for xs in self._steps]
            done = fill_constant([1], self.sequence_length.dtype, time)
        else:
            raise ArgumentError(f"a sequence_length exceeds the inputs' {time - 1} steps")
        return pack_sequence_as(self.inputs, inputs), less_equal(self.sequence_length, done)

    def initialize(self) -> Any:
        return self._fed(fill_constant([1], "int64", 0) if state.place is None else 0)

    def sample(self, time: Tensor, outputs: Any, states: Any) -> Any:
        return argmax(outputs, -1)

    def next_inputs(self, time: Tensor, outputs: Any, states: Any, sample_ids: Tensor) -> Any:
        inputs, finished = self._fed(time + 1 if time._is_symbolic else int(time) + 1)
        return finished, inputs, states


class GreedyEmbeddingHelper(DecodeHelper):
    """Feeds the embedding of the likeliest token."""

    def __init__(self, embedding_fn: Function, start_tokens: Tensor, end_token: int) -> None:
        self.embedding_fn = embedding_fn
        self.start_tokens = start_tokens
        self.end_token = fill_constant([1], "int64", end_token)

    def initialize(self) -> Any:
        finished = fill_constant_batch_size_like(self.start_tokens, [-1], "bool", 0)
        return self.embedding_fn(self.start_tokens), finished

    def sample(self, time: Tensor, outputs: Any, states: Any) -> Any:
        return argmax(outputs, -1)

    def next_inputs(self, time: Tensor, outputs: Any, states: Any, sample_ids: Tensor) -> Any:
        return equal(sample_ids, self.end_token), self.embedding_fn(sample_ids), states


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """Feeds the embedding of a token that is drawn from the softmax."""

    def __init__(
        self,
        embedding_fn: Function,
        start_tokens: Tensor,
        end_token: int,
        softmax_temperature: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding_fn, start_tokens, end_token)
        self.softmax_temperature = softmax_temperature
        self.seed = seed

    def sample(self, time: Tensor, outputs: Any, states: Any) -> Any:
        if self.softmax_temperature is not None:
            outputs = outputs / self.softmax_temperature
        # A loop of a static graph would draw the same numbers at each step from one seed.
        seed = self.seed + int(time) if self.seed and not time._is_symbolic else 0
        # The largest logit, once each has Gumbel noise, is a draw from their softmax.
        noise = uniform_random(shape_for(outputs), outputs.dtype, 0.0, 1.0, seed)
        return argmax(outputs - log(log(noise) * -1), -1)


class BasicDecoder(Decoder):
    """Runs a cell on the inputs that a `DecodeHelper` chooses."""

    class OutputWrapper(NamedTuple):
        cell_outputs: Any
        sample_ids: Tensor

    def __init__(self, cell: Any, helper: DecodeHelper, output_fn: Function | None = None) -> None:
        self.cell = cell
        self.helper = helper
        self.output_fn = output_fn

    def initialize(self, initial_cell_states: Any) -> tuple[Any, Any, Tensor]:
        inputs, finished = self.helper.initialize()
        return inputs, initial_cell_states, finished

    def step(self, time: Tensor, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, ...]:
        outputs, states = self.cell(inputs, states, **kwargs)
        outputs = _applied(self.output_fn, outputs)
        ids = self.helper.sample(time=time, outputs=outputs, states=states)
        ids.stop_gradient = True
        finished, inputs, states = self.helper.next_inputs(
            time=time, outputs=outputs, states=states, sample_ids=ids
        )
        return self.OutputWrapper(outputs, ids), states, inputs, finished


class _Progress(NamedTuple):
    inputs: Any
    states: Any
    finished: Tensor
    lengths: Tensor


Step = Callable[[Tensor, _Progress], tuple[Any, _Progress]]


def _in_python(step: Step, progress: _Progress, last: int | None) -> tuple[Any, _Progress]:
    steps = []
    for time in itertools.count():
        outputs, progress = step(fill_constant([1], "int64", time), progress)
        steps.append(outputs)
        if (last is not None and time >= last) or reduce_all(progress.finished):
            break
    return joined(steps, 0), progress


def _carried(first: Any) -> Any:
    """A variable for a loop to overwrite, which passes gradients even if `first` does not."""
    var = control.variable_like(current_block(), variable("dynamic_decode: a state", first))
    control.copy_to(var, first)
    if 0 in var.shape:  # a cache, which will grow
        var._reshape([n or -1 for n in var.shape])
    return var


def _in_block(step: Step, first: _Progress, last: Any) -> tuple[Any, _Progress]:
    outer, progress = current_block(), map_structure(_carried, first)
    time, going = fill_constant([1], "int64", 0), _carried(fill_constant([1], "bool", True))
    with While(going).block():
        outputs, new = step(time, progress)
        assert_same_structure(progress, new, check_types=False)
        with switched(block=outer):
            steps = map_structure(lambda x: create_array(x.dtype), outputs)
        map_structure(lambda x, array: array_write(x, time, array), outputs, steps)
        goes_on: Any = logical_not(reduce_all(new.finished))
        if last is not None:
            goes_on = logical_and(goes_on, time < last)
        control.copy_to(going, goes_on)
        control.copy_all_to(flatten(progress), flatten(new))
        increment(time)
    return map_structure(stack, steps), progress


def dynamic_decode(
    decoder: Decoder,
    inits: Any = None,
    max_step_num: int | None = None,
    output_time_major: bool = False,
    impute_finished: bool = False,
    is_test: bool = False,
    return_length: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Step until all is finished, or `max_step_num + 1` times; give the outputs and last states.

    `impute_finished` keeps the states of finished sequences. `is_test` changes no result.
    """
    inputs, states, finished = decoder.initialize(inits)

    def step(time: Tensor, before: _Progress) -> tuple[Any, _Progress]:
        outputs, new, inputs, ended = decoder.step(
            time, *copy_mutable_vars([before.inputs, before.states]), **kwargs
        )
        return outputs, _Progress(
            inputs,
            choose(before.finished, before.states, new) if impute_finished else new,
            logical_or(before.finished, ended),
            before.lengths + cast(logical_not(before.finished), "int64"),
        )

    first = _Progress(inputs, states, finished, cast(zeros_like(finished), "int64"))
    repeat = _in_block if state.place is None else _in_python
    outputs, (_, states, _, lengths) = repeat(step, first, max_step_num)
    with contextlib.suppress(NotImplementedError):
        outputs, states = decoder.finalize(outputs, states, lengths)
    if not output_time_major:
        outputs = map_structure(swapped, outputs)
    return (outputs, states, lengths) if return_length else (outputs, states)
