"""The blocks of a static graph that step through sequences, and the one that parts a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.core.modes import switched
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.fluid.layers._blocks import needs_static_mode, variable
from gpugraph.fluid.layers._creation import fill_constant_batch_size_like
from gpugraph.formats.paddle.recurrence import INNER
from gpugraph.graph import ranking
from gpugraph.static import builder, control
from gpugraph.static.block import Block
from gpugraph.static.operator import Operator
from gpugraph.static.program import current_block
from gpugraph.static.recurrence import RECURRENCE
from gpugraph.static.variable import Variable

__all__ = ["DynamicRNN", "IfElse", "StaticRNN", "reorder_lod_tensor_by_rank"]


def _typed(x: Any, kind: VarType) -> Variable:
    x.type = kind
    return x  # type: ignore[no-any-return]


def lod_rank_table(x: Variable, level: int = 0) -> Variable:
    """The sequences at that level of the LoD of `x`, ranked longest first."""
    needs_static_mode("lod_rank_table", "layers.rnn on a padded batch")
    table = _typed(ranking.lod_rank_table(x, level=level), VarType.LOD_RANK_TABLE)
    table.stop_gradient = True
    return table


def max_sequence_len(rank_table: Variable) -> Tensor:
    """The length of the longest sequence."""
    return ranking.max_sequence_len(rank_table)


def lod_tensor_to_array(x: Variable, table: Variable) -> Variable:
    """For each step, that of every sequence which has it, by rank."""
    return _typed(ranking.lod_tensor_to_array(x, table), VarType.LOD_TENSOR_ARRAY)


def array_to_lod_tensor(x: Variable, table: Variable) -> Tensor:
    """What `lod_tensor_to_array` would make the array from."""
    return ranking.array_to_lod_tensor(x, table)


def shrink_memory(x: Variable, i: Variable, table: Variable) -> Tensor:
    """The first rows or sequences of `x`: one for each ranked sequence that has step `i`."""
    return ranking.shrink_rnn_memory(x, table, i)


def reorder_lod_tensor_by_rank(x: Variable, rank_table: Variable) -> Tensor:
    """The sequences of `x`, or without LoD its rows, in the order of the table."""
    return ranking.reorder_lod_tensor_by_rank(x, rank_table)


def split_lod_tensor(input: Tensor, mask: Tensor, level: int = 0) -> tuple[Tensor, Tensor]:
    """The rows or sequences for which `mask` holds, and the others."""
    return ranking.split_lod_tensor(input, mask, level=level)


def merge_lod_tensor(
    in_true: Tensor, in_false: Tensor, x: Tensor, mask: Tensor, level: int = 0
) -> Tensor:
    """Puts back together what `split_lod_tensor` has made of something like `x`."""
    return ranking.merge_lod_tensor(x, mask, in_true, in_false, level=level)


#: Paddle has these in `layers.control_flow` only.
UNLISTED = (
    *(lod_rank_table, max_sequence_len, lod_tensor_to_array, array_to_lod_tensor, shrink_memory),
    *(split_lod_tensor, merge_lod_tensor),
)


class _Steps:
    """Gathers what a `recurrent` operator needs, while its sub-block is built."""

    _parent: Block

    def __init__(self, name: str | None = None) -> None:
        self._kind = type(self).__name__
        needs_static_mode(self._kind, "layers.rnn with a cell, or Python's `for`")
        self._body: Block | None = None
        self._table: Variable | None = None
        #: For each slot, the sub-block's variables with those outside.
        self._slots: dict[str, list[tuple[Variable, Variable]]] = {slot: [] for slot in INNER}
        self._updates: dict[str, str] = {}
        self._is_complete = False

    @contextmanager
    def _block(self) -> Iterator[None]:
        if self._body is not None:
            raise ArgumentError(f"a {self._kind} has only one block")
        self._parent = current_block()
        with control.sub_block() as self._body:
            yield
        self._complete()

    def _inside(self, method: str) -> Block:
        if self._body is None or self._is_complete:
            raise ArgumentError(f"{self._kind}.{method} belongs inside its `with` block")
        return self._body

    def _outside(self, method: str, x: Any) -> Variable:
        body = self._inside(method)
        if variable(f"{self._kind}.{method}: the input", x).name in body.vars:
            raise ArgumentError(f"{self._kind}.{method} takes a variable from outside the block")
        return self._parent.own(x)

    def _enter(self, slot: str, outer: Any, shape: Sequence[int] | None = None) -> Variable:
        inner = control.variable_like(self._inside(slot), outer)
        if shape is not None:
            inner._reshape(shape)
        self._slots[slot].append((inner, outer))
        return inner

    def _own(self, method: str, x: Any) -> Variable:
        """`x`, or its copy in the sub-block."""
        body = self._inside(method)
        if variable(f"{self._kind}.{method}: the value", x).name in body.vars:
            return body.vars[x.name]
        control.copy_to(copy := control.variable_like(body, x), x)
        return copy

    def _leave(self, slot: str, inner: Variable, shape: Sequence[int]) -> Variable:
        outer = builder.temporary(self._parent, shape if inner._has_shape else None, inner.dtype)
        self._slots[slot].append((inner, outer))
        return outer

    def _update(self, memory: Any, value: Any) -> None:
        new = self._own("update_memory", value)
        if not any(memory is inner for inner, _ in self._slots["initial_states"]):
            raise ArgumentError(f"{self._kind}.update_memory takes what its `memory` has given")
        self._updates[memory.name] = new.name

    def _complete(self) -> None:
        if not self._slots["inputs"]:
            raise ArgumentError(f"a {self._kind} needs a step_input, to tell its number of steps")
        attrs: dict[str, Any] = {
            INNER[slot]: [inner.name for inner, _ in pairs] for slot, pairs in self._slots.items()
        }
        attrs["states"] = [self._updates.get(name, name) for name in attrs["ex_states"]]
        inputs = {slot: [x.name for _, x in pairs] for slot, pairs in self._slots.items()}
        outputs = {slot: inputs.pop(slot) for slot in ("outputs", "last_states")}
        inputs["RankTable"] = [] if self._table is None else [self._table.name]
        attrs["sub_block"] = self._body
        self._parent.add(Operator(self._parent, "recurrent", inputs, outputs, attrs, RECURRENCE))
        self._is_complete = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The output, or a list of several."""
        if not self._is_complete:
            raise ArgumentError(f"the outputs of a {self._kind} exist only after its block")
        if not (outputs := [outer for _, outer in self._slots["outputs"]]):
            raise ArgumentError(f"this {self._kind} has no output")
        return outputs[0] if len(outputs) == 1 else outputs


class StaticRNN(_Steps):
    """Repeats the operators of `step()` along axis 0 of its inputs."""

    seq_len: int | None = None

    def step(self) -> AbstractContextManager[None]:
        return self._block()

    def step_input(self, x: Variable) -> Variable:
        """The present step of `x`."""
        steps, *shape = (outer := self._outside("step_input", x)).shape or (-1,)
        if self.seq_len in (None, -1):
            self.seq_len = steps
        elif steps not in (-1, self.seq_len):
            raise ShapeError(f"StaticRNN: {x.name} has {steps} steps, expected {self.seq_len}")
        inner = self._enter("inputs", outer, (shape or [1]) if outer._has_shape else None)
        inner.lod_level = 0
        return inner

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        batch_ref: Variable | None = None,
        init_value: float = 0.0,
        init_batch_dim_idx: int = 0,
        ref_batch_dim_idx: int = 1,
    ) -> Variable:
        """A state that starts as `init`, or else full of `init_value` for the batch of `batch_ref`.

        If that is a step's input, `ref_batch_dim_idx` counts the axes of the whole input.
        """
        if init is not None:
            return self._enter("initial_states", self._outside("memory", init))
        if shape is None or batch_ref is None:
            raise ArgumentError("StaticRNN.memory needs init, or else both shape and batch_ref")
        whole = next((x for inner, x in self._slots["inputs"] if inner is batch_ref), batch_ref)
        like = self._outside("memory", whole)
        with switched(block=self._parent):
            first = fill_constant_batch_size_like(
                like, shape, like.dtype, init_value, ref_batch_dim_idx, init_batch_dim_idx
            )
        return self._enter("initial_states", first)

    def update_memory(self, mem: Variable, var: Variable) -> None:
        """Make `var` the value of `mem` at the next step."""
        self._update(mem, var)

    def step_output(self, o: Variable) -> None:
        """Stack the values that `o` has at each step."""
        inner = self._own("step_output", o)
        self._leave("outputs", inner, (self.seq_len or -1, *inner.shape))

    def output(self, *outputs: Variable) -> None:
        for x in outputs:
            self.step_output(x)

    def _last(self, x: Variable) -> Variable:
        """A variable for after the block, with the value that `x` has at the last step."""
        inner = self._own("step_output", x)
        return self._leave("last_states", inner, inner.shape)


class DynamicRNN(_Steps):
    """Repeats the operators of `block()` along the sequences of a LoD, sorted longest first."""

    def block(self) -> AbstractContextManager[None]:
        return self._block()

    def _enter_rows(self, slot: str, outer: Any) -> Variable:
        return self._enter(slot, outer, (-1, *outer.shape[1:]) if outer._has_shape else None)

    def _ranked(self, method: str) -> Variable:
        self._inside(method)
        if self._table is None:
            raise ArgumentError(f"DynamicRNN.{method} needs a step_input before it")
        return self._table

    def _reordered(self, method: str, x: Variable) -> Tensor:
        with switched(block=self._parent):
            return reorder_lod_tensor_by_rank(self._outside(method, x), self._ranked(method))

    def step_input(self, x: Variable, level: int = 0) -> Variable:
        """The present step of each sequence of `x` that is still running."""
        outer = self._outside("step_input", x)
        if self._table is None:
            with switched(block=self._parent):
                self._table, self._level = lod_rank_table(outer, level), level
        inner = self._enter_rows("inputs", outer)
        inner.lod_level = max(outer.lod_level - self._level - 1, 0)
        return inner

    def static_input(self, x: Variable) -> Variable:
        """The whole sequence, or the row, of `x` for each sequence that is still running."""
        return self._enter_rows("static_inputs", self._reordered("static_input", x))

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        value: float = 0.0,
        need_reorder: bool = False,
        dtype: Any = "float32",
    ) -> Variable:
        """A state that starts as `init`, sorted only if `need_reorder`, or else full of `value`."""
        self._ranked("memory")
        first: Tensor
        if init is not None:
            first = (self._reordered if need_reorder else self._outside)("memory", init)
        elif shape is None:
            raise ArgumentError("DynamicRNN.memory needs init or shape")
        else:
            rows = self._slots["inputs"][0][1]  # the first step takes as many as it needs
            with switched(block=self._parent):
                first = fill_constant_batch_size_like(rows, [-1, *shape], dtype, value)
        return self._enter_rows("initial_states", first)

    def update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        """Make `new_mem` the value of `ex_mem` at the next step."""
        self._update(ex_mem, new_mem)

    def output(self, *outputs: Variable) -> None:
        """Gather the values of each into sequences like those of the input."""
        self._ranked("output")
        for x in outputs:
            inner = self._own("output", x)
            outer = self._leave("outputs", inner, (-1, *inner.shape[1:]))
            outer.lod_level = inner.lod_level + self._level + 1


class IfElse:
    """Sends each row through `true_block()` or `false_block()`, by a column of conditions."""

    def __init__(self, cond: Variable, name: str | None = None) -> None:
        needs_static_mode("IfElse", "layers.where, or gather and scatter")
        self.cond = variable("IfElse: cond", cond)
        self._parts: dict[str, tuple[Tensor, Tensor]] = {}
        self._outputs: tuple[list[Variable], list[Variable]] = [], []
        self._side: int | None = None

    @contextmanager
    def _block(self, side: int) -> Iterator[None]:
        """Both always run, if need be on no rows, so they need no sub-blocks."""
        if self._side is not None:
            raise ArgumentError("the blocks of one IfElse cannot lie inside each other")
        self._side = side
        try:
            yield
        finally:
            self._side = None
        if not self._outputs[side]:
            raise ArgumentError("a block of an IfElse needs an output")

    def true_block(self) -> AbstractContextManager[None]:
        return self._block(0)

    def false_block(self) -> AbstractContextManager[None]:
        return self._block(1)

    def _inside(self, method: str) -> int:
        if self._side is None:
            raise ArgumentError(f"IfElse.{method} belongs inside true_block or false_block")
        return self._side

    def input(self, x: Variable) -> Tensor:
        """The rows of `x` that are this block's."""
        side = self._inside("input")
        if variable("IfElse.input: x", x).name not in self._parts:
            self._parts[x.name] = split_lod_tensor(x, self.cond)
        return self._parts[x.name][side]

    def output(self, *outs: Variable) -> None:
        self._outputs[self._inside("output")].extend(variable("IfElse.output", x) for x in outs)

    def __call__(self) -> list[Any]:
        """The outputs of both blocks, with their rows in the first order; or those of the one."""
        true, false = self._outputs
        if self._side is not None or not (true or false):
            raise ArgumentError("the outputs of an IfElse exist only after its blocks")
        if not (true and false):
            return list(true or false)
        if len(true) != len(false):
            raise ArgumentError(f"IfElse: the blocks give {len(true)} and {len(false)} outputs")
        pairs = zip(true, false, strict=True)
        return [merge_lod_tensor(x, y, self.cond, self.cond) for x, y in pairs]
