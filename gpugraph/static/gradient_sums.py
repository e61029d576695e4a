"""Edits for data parallelism: each share of a batch weights its loss, and gradients are summed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT64
from gpugraph.core.row_gradient import RowGradient, has_rows
from gpugraph.core.tensor import Tensor
from gpugraph.errors import UnsupportedError
from gpugraph.static.block import Block
from gpugraph.static.frame import Frame
from gpugraph.static.operator import Action, Operator
from gpugraph.static.program import Program
from gpugraph.static.schedule import BACKWARD
from gpugraph.static.variable import Variable

#: The types of the operators that sum over the places of a process, and over the ranks of a job.
PLACE_SUM, RANK_SUM = "sum_over_places", "c_allreduce_sum"


def is_training_pass(op: Operator) -> bool:
    """Whether it is a backward pass that `minimize` or `append_backward` added, not `gradients`."""
    return op.type == BACKWARD and "op_role_var" in op.notes


def training_passes(program: Program) -> list[Operator]:
    found = [op for block in program.blocks for op in block.ops if is_training_pass(op)]
    if any(op.block.idx for op in found):
        raise UnsupportedError("a program that trains inside control flow runs on one place only")
    return found


def parameter_gradients(op: Operator) -> dict[str, str]:
    """Of a training pass: the names of its gradients, by those of their parameters."""
    names = op.notes["op_role_var"]
    return dict(zip(names[::2], names[1::2], strict=True))


def _insert(op: Operator, index: int) -> None:
    op.block.ops.insert(index, op)
    op.block.program._changed()


def weigh_losses(program: Program, weight: float | None) -> None:
    """Start each training pass from this gradient of its loss; if None, from a fed one."""
    block = program.global_block()
    for op in training_passes(program):
        loss = block.var(op.input("Target")[0])
        if weight is None:
            seed = block.var(op.output("Grad")[at := op.input("X").index(loss.name)])
            del op.inputs["X"][at], op.outputs["Grad"][at]
            seed.is_data = True
        elif op.input("TargetGrad"):  # it has been weighted for ranks, and now is for places
            (filled,) = (x for x in block.ops if x.output_arg_names == op.input("TargetGrad"))
            filled.attrs["value"] *= weight
            continue
        else:
            seed = Variable(
                block, name=f"{loss.name}@WEIGHT{op.idx}", shape=loss.shape, dtype=loss.dtype
            )
            attrs = {"shape": list(loss.shape), "dtype": int(loss.dtype), "value": weight}
            with program._backward_role_guard():
                _insert(Operator(block, "fill_constant", {}, {"Out": [seed.name]}, attrs), op.idx)
        op.inputs["TargetGrad"], op.attrs["weighted"] = [seed.name], [0]
    program._changed()


def sparse_tables(program: Program) -> set[str]:
    """The parameters whose gradients may come as rows."""
    ops = (op for block in program.blocks for op in block.ops)
    return {name for op in ops if op.attrs.get("is_sparse") for name in op.input_arg_names}


class _Call(Action):
    """Gives the outputs `Out` from the inputs `X`."""

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor]]) -> None:
        self._function = function

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        found = self._function([frame[name] for name in ops[0].input("X")])
        frame.update(zip(ops[0].output("Out"), found, strict=True))


def call(
    block: Block,
    type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    function: Callable[[list[Tensor]], Sequence[Tensor]],
) -> Operator:
    """An operator of the backward pass, not yet in its block."""
    with block.program._backward_role_guard():
        return Operator(block, type, {"X": inputs}, {"Out": outputs}, {}, _Call(function))


def total(xs: Sequence[Tensor]) -> list[Tensor]:
    return [reduce(P.add, xs)]


def ids_and_rows(xs: Sequence[Tensor]) -> Sequence[Tensor]:
    """A table's gradient as plain tensors. If it is dense, the ids are one number."""
    (grad,) = xs
    return grad.merged() if has_rows(grad) else (P.full(grad._place, (), 0, INT64), grad)


def total_of_rows(shape: tuple[int, ...], xs: Sequence[Tensor]) -> list[Tensor]:
    """The sum of what `ids_and_rows` gave on each place."""
    parts = list(zip(xs[::2], xs[1::2], strict=True))
    sparse = [part for part in parts if part[0]._shape]
    dense = [rows for ids, rows in parts if not ids._shape]
    return total([RowGradient(shape, sparse), *dense] if sparse else dense)


def sum_over_ranks(program: Program, summed: Callable[[list[Tensor]], Sequence[Tensor]]) -> None:
    """Follow each training pass with an exchange of its parameters' gradients."""
    for op in training_passes(program):
        names = list(parameter_gradients(op).values())
        _insert(call(op.block, RANK_SUM, names, names, summed), op.idx + 1)


def check_batch_norm(program: Program) -> None:
    """For a program that asks for `sync_batch_norm`, on several places or ranks."""
    for op in (op for block in program.blocks for op in block.ops if op.type == "batch_norm"):
        if not (op.attr("is_test") or op.attr("use_global_stats")):
            raise UnsupportedError(
                "sync_batch_norm=True asks for statistics over all devices, and gpugraph takes "
                "them on each; set it to False, or train on one device"
            )
