"""`backward` and `grad`: the tape's walk, carried out in primitives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.layout import Shape
from gpugraph.core import tape
from gpugraph.core.dtypes import FLOAT32, conversion_advice
from gpugraph.core.modes import current_place, recording, state
from gpugraph.core.row_gradient import RowGradient
from gpugraph.core.tape import Edge, Node
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.debug import listeners
from gpugraph.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientError,
    ModeError,
    PlaceError,
    ShapeError,
)
from gpugraph.ops.mixing import converted
from gpugraph.primitives import loss_scaling, table_rows
from gpugraph.primitives.calls import restored
from gpugraph.primitives.slicing import slices_gradient

Tensors = Tensor | Sequence[Tensor]
Walk = Generator[tuple[Node, Any], None, None]


class Hooks:
    """What distributed/overlap.py provides, once a model is trained on several GPUs."""

    #: `(root, walk)` stands for `walk()`, which takes further options of the tape's.
    overlapped: Callable[[Node, Callable[..., Walk]], Walk] | None = None


class BackwardStrategy:
    """Accepted by `backward` and `grad`. Gradients are always summed in a fixed order."""

    sort_sum_gradient = False


def _fit(g: Tensor, shape: Shape) -> Tensor:
    """Sum a gradient over the axes along which its input was broadcast."""
    padded = (1,) * (len(g._shape) - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(padded) if n == 1 and g._shape[i] != 1)
    return P.reshape(P.reduce(g, "sum", axes), shape)


def _carry(node: Node, edge: Edge, g: Tensor) -> Tensor:
    """An input's share of `g`. Off the tape it is never `g` itself, since nodes keep theirs."""
    parent, rule, saved = edge
    share: Tensor = rule(g, *saved) if saved else rule(g)
    if type(share) is RowGradient:
        return share
    if share._data.shape != parent.shape:
        return _fit(share, parent.shape)
    return wrap(g._data, g._place) if share is g and g._node is None else share


def _carry_recording(node: Node, edge: Edge, g: Tensor) -> Tensor:
    return _carry(node, (edge[0], edge[1], restored(edge[2], node)), g)


def _walk(what: str, seeds: dict[Node, Tensor], **options: Any) -> Walk:
    current_place(what)
    if state.tracer is not None and state.tracing:
        raise ModeError(f"{what} cannot be traced: a Program holds forward operators only")
    carry: Callable[..., Tensor] = _carry_recording if state.recording else _carry
    add: Callable[..., Tensor] = table_rows.add
    if state.capture is not None:
        carry = state.capture.carrying(carry)
    for listener in listeners:
        carry, add = listener.gradients(carry, add)
    return tape.walk(seeds, carry, add, tape.Parts(P.slice_gradient, slices_gradient), **options)


def _ones_like(x: Tensor) -> Tensor:
    return P.full(x._place, x._data.shape, 1, x._data.dtype)


def _accumulate(earlier: Any, g: Any) -> Any:
    if earlier is tape.LOST or g is tape.LOST:
        return tape.LOST
    if not isinstance(earlier, Tensor | partial):
        return g
    total = table_rows.add(*(x() if isinstance(x, partial) else x for x in (earlier, g)))
    return table_rows.compacted(total)


def _unscaled(g: Tensor, scale: Tensor) -> Tensor:
    return loss_scaling.unscaled([g], scale)[0]


def _scaled_walk(loss: Tensor, scale: Tensor, retain: bool) -> Walk:
    """The walk from `scale` times the loss, whose gradients are then divided by it again.

    The leaves come last, after one kernel. Any other node gets a function, since few are read.
    """
    assert loss._node is not None
    seed, leaves = P.broadcast_to(P.cast(scale, loss._dtype), loss._shape), []
    for node, g in _walk("backward", {loss._node: seed}, retain=retain):
        if g is tape.LOST:
            yield node, g
        elif node.edges and type(node) is Node:
            yield node, partial(_unscaled, g, scale)
        else:
            leaves.append((node, g))
    plain = loss_scaling.unscaled([g for _, g in leaves], scale)
    yield from zip((node for node, _ in leaves), plain, strict=True)


def backward(
    self: Tensor,
    backward_strategy: BackwardStrategy | None = None,
    retain_graph: bool = False,
    *,
    accumulate: bool = False,
) -> None:
    """Compute the gradient of this tensor's sum for everything it was computed from.

    Earlier gradients are overwritten, or added to if `accumulate`. The graph is freed unless
    `retain_graph`.
    """
    current_place("backward")
    if backward_strategy is not None and not isinstance(backward_strategy, BackwardStrategy):
        raise ArgumentTypeError(
            f"backward: the first argument is a BackwardStrategy, not {type(backward_strategy)}; "
            "to weight the gradient, multiply this tensor or use grad(grad_outputs=...)"
        )
    root = self._node
    if root is None or root.stopped or (root.edges is None and type(root) is not tape.Dropped):
        freed = root is not None and root.edges is None
        why = (
            "an earlier call without retain_graph=True freed this graph"
            if freed
            else "no gradients were recorded for this tensor; check no_grad and stop_gradient"
        )
        warnings.warn(f"backward() did nothing: {why}", stacklevel=2)
        return
    reached: list[Any] = []
    with recording(False):
        if (amp := state.amp) and amp.scaler and (scale := amp.scaler._seed()) is not None:
            walk = _scaled_walk(self, scale, retain_graph)
        else:
            start = partial(_walk, "backward", {root: _ones_like(self)}, retain=retain_graph)
            walk = start() if Hooks.overlapped is None else Hooks.overlapped(root, start)
        with closing(walk):
            for node, g in walk:
                if not node.edges:
                    reached += getattr(node, "owners", ())
                elif not retain_graph:
                    node.owners = reached
                node.grad = _accumulate(node.grad, g) if accumulate else g


def _as_list(name: str, value: Any, *, optional: bool = False) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    for item in items:
        if not (isinstance(item, Tensor) or (optional and item is None)):
            raise ArgumentTypeError(f"grad: {name} must be Tensors, got {type(item).__name__}")
    if not items and not optional:
        raise ArgumentError(f"grad: {name} is empty")
    return items


def _seed(index: int, output: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return _ones_like(output)
    name = f"grad: grad_outputs[{index}]"
    if given._place is not output._place:
        raise PlaceError(f"{name} is on {given._place}, expected {output._place} like its output")
    if given._shape != output._shape:
        raise ShapeError(f"{name} has shape {given.shape}, expected {output.shape} like its output")
    if state.amp is not None and output._dtype in (FLOAT32, state.amp.dtype):
        given = converted(given, output._dtype)
    if given._dtype != output._dtype:
        advice = conversion_advice(given._dtype, output._dtype)
        raise DTypeError(f"{name} is {given._dtype}, expected {output._dtype}; {advice}")
    return P.identity(given)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Tensors | None = None,
    backward_strategy: BackwardStrategy | None = None,
) -> list[Tensor | None]:
    """The gradients of the sum of `outputs` for `inputs`, leaving every `gradient()` as it is.

    With `create_graph` the results can be differentiated in turn.
    """
    ends, starts = _as_list("outputs", outputs), _as_list("inputs", inputs)
    given = [] if grad_outputs is None else _as_list("grad_outputs", grad_outputs, optional=True)
    if given and len(given) != len(ends):
        raise ArgumentError(f"grad: got {len(given)} grad_outputs for {len(ends)} outputs")
    if not only_inputs:
        raise ArgumentError("grad: only_inputs=False is not supported; use backward()")
    for index, x in enumerate(starts):
        if x._node is None:
            raise GradientError(
                f"grad: inputs[{index}] has no gradient; set its stop_gradient to False "
                "before computing the outputs"
            )
    targets = {x._node for x in starts}
    barriers = {
        x._node for x in _as_list("no_grad_vars", no_grad_vars, optional=True) if x is not None
    }
    retain = create_graph if retain_graph is None else retain_graph
    with recording(create_graph):
        seeds: dict[Node, Tensor] = {}
        for index, y in enumerate(ends):
            if y._node is not None:
                g = _seed(index, y, given[index] if given else None)
                seeds[y._node] = P.add(seeds[y._node], g) if y._node in seeds else g
        walk = _walk("grad", seeds, retain=retain, targets=targets, barriers=barriers - targets)
        found = {node: P.identity(g) for node, g in walk if node in targets}
    for index, x in enumerate(starts):
        if x._node not in found and not allow_unused:
            raise GradientError(
                f"grad: the outputs do not depend on inputs[{index}]; "
                "pass allow_unused=True to get None for it"
            )
    return [found.get(x._node) for x in starts]
