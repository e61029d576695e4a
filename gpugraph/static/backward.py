"""Backward passes. One operator stands for a whole pass, and running it walks the tape."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.precision import is_float
from gpugraph.core.modes import recording
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.ops import autograd
from gpugraph.ops.declare import OPERATORS
from gpugraph.static import inference
from gpugraph.static.block import Block, name_of
from gpugraph.static.frame import Frame
from gpugraph.static.operator import Action, Operator, OpRole
from gpugraph.static.schedule import BACKWARD
from gpugraph.static.variable import Parameter, Variable

Flow = Mapping[str, Collection[str]]


class _Backward(Action):
    """`X` has the variable of each output, and `stops` those that gradients do not pass."""

    def narrowed(self, op: Operator, needed: Collection[str]) -> Operator:
        pairs = zip(op.input("X"), op.output("Grad"), strict=True)
        kept = {grad: x for x, grad in pairs if grad in needed}
        made = op._copy_into(op.block)
        made.inputs["X"], made.outputs["Grad"] = list(kept.values()), list(kept)
        return made

    def flow(self, op: Operator) -> Flow:
        return dict.fromkeys(op.output("Grad"), op.input("Target") + op.input("TargetGrad"))

    def infer_shape(self, op: Operator) -> None:
        find = op.block._var_recursive
        for x, grad in zip(op.input("X"), op.output("Grad"), strict=True):
            find(grad)._describe_like(find(x))

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,), passes = ops, frame.schedule.backwards
        later = passes[passes.index(op) + 1 :]
        values = [frame[name] for name in op.input("X")]
        versions = [frame.nodes.get(name, ()) for name in op.input("X")]
        targets = {node for each in versions for node in each}
        barriers = {node for name in op.attrs["stops"] for node in frame.nodes.get(name, ())}
        found: dict[Node, Tensor] = {}
        frame.clips.clear()
        frame.clips.update(op.attrs["clips"])
        with recording(any(not x.attrs["path"].isdisjoint(op.output("Grad")) for x in later)):
            if targets and (seeds := _seeds(op, frame)):
                walk = autograd._walk(
                    BACKWARD,
                    seeds,
                    retain=bool(later),
                    targets=targets,
                    barriers=barriers - targets,
                )
                found = {node: g for node, g in walk if node in targets}
        for name, x, each in zip(op.output("Grad"), values, versions, strict=True):
            g = next((found[node] for node in each if node in found), None)
            frame[name] = P.full(frame.place, x._shape, 0, x._dtype) if g is None else g


def _seeds(op: Operator, frame: Frame) -> dict[Node, Tensor]:
    seeds: dict[Node, Tensor] = {}
    given = dict(zip(op.attrs["weighted"], op.input("TargetGrad"), strict=True))
    for index, name in enumerate(op.input("Target")):
        if (node := (y := frame[name])._node) is not None:
            g = autograd._seed(index, y, frame[given[index]] if index in given else None)
            seeds[node] = P.add(seeds[node], g) if node in seeds else g
    return seeds


_BACKWARD = _Backward()


def _declared_flow(op: Operator) -> Flow:
    declared, inputs = OPERATORS[op.type], op._arguments()
    outputs = [[] if s.name in declared.updates else op.output(s.name) for s in declared.outputs]
    found = inference.flow(declared, inputs, op.attrs)
    if found is None:
        slots = op.inputs if declared.gradient_slots is None else declared.gradient_slots.split()
        reached = [name for slot in slots for name in op.input(slot)]
        return {name: reached for slot in outputs for name in slot}
    return {
        name: [inputs[i][k].name for i, k in found.get((slot, member), ())]
        for slot, names in enumerate(outputs)
        for member, name in enumerate(names)
    }


def _edges(ops: Iterable[Operator], find: Mapping[str, Variable]) -> dict[str, set[str]]:
    """For each variable, those that any of its values passes a gradient to."""
    edges: dict[str, set[str]] = {}
    for outer in ops:
        for op in outer.nested():
            if op.role & OpRole.Optimize or not any(
                name in find and is_float(find[name]._dtype) for name in op.output_arg_names
            ):
                continue
            flow = _declared_flow(op) if op.action is None else op.action.flow(op)
            for name, inputs in flow.items():
                edges.setdefault(name, set()).update(inputs)
    return edges


def _reach(starts: Iterable[str], edges: Mapping[str, Collection[str]]) -> set[str]:
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for name in found:
        found += (fresh := [x for x in edges.get(name, ()) if x not in seen])
        seen.update(fresh)
    return seen


def _names(what: str, given: Any) -> set[str]:
    if not isinstance(given, set | list | tuple | None):
        raise ArgumentTypeError(f"{what} must be a set or list of Variables or names")
    return set(map(name_of, given or ()))


def _append(
    targets: Sequence[Variable],
    weights: Sequence[Variable | None],
    no_grad_set: Any,
    clips: bool = False,
) -> dict[str, Variable]:
    """Append a pass. Returns the gradient of each variable that it reaches, by that one's name."""
    program = targets[0].block.program
    block: Block = program.current_block()
    variables = {var.name: var for var in program.list_vars()}
    stopped = _names("no_grad_set", no_grad_set)
    stopped.update(name for name, var in variables.items() if var.stop_gradient)
    stopped.difference_update(y.name for y in targets)
    edges = _edges((op for outer in block.lineage() for op in outer.ops), variables)
    open_edges = {
        name: [x for x in inputs if x in variables and is_float(variables[x]._dtype)]
        for name, inputs in edges.items()
        if name not in stopped
    }
    touched = _reach((y.name for y in targets), open_edges)
    path = touched - stopped
    visible = [var for outer in block.lineage() for var in outer.vars.values() if var.name in path]

    program._appending_grad_times += 1
    grads: dict[str, Variable] = {}
    for var in visible:
        name = var.grad_name
        if name in variables:
            name = "grad/" * program._appending_grad_times + name
        grads[var.name] = grad = Variable(block, name=name)
        grad._describe_like(var)
    weighted = [i for i, w in enumerate(weights) if w is not None]
    inputs = {
        "Target": [block.own(y).name for y in targets],
        "TargetGrad": [block.own(w).name for w in weights if w is not None],
        "X": list(grads),
    }
    attrs = {
        "weighted": weighted,
        "path": frozenset(path),
        "stops": frozenset(touched & stopped),
        "clips": {x: clip for x in path if clips and (clip := variables[x].error_clip)},
    }
    with program._backward_role_guard():
        outputs = {"Grad": [grad.name for grad in grads.values()]}
        block.add(Operator(block, BACKWARD, inputs, outputs, attrs, _BACKWARD))
    return grads


def _variables(what: str, given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    for x in listed:
        if not isinstance(x, Variable):
            raise ArgumentTypeError(f"{what} must be a static Variable, got {type(x).__name__}")
    return listed


def error_clip_callback(block: Any, context: Any) -> None:
    """Among the `callbacks` of `append_backward`, it has each variable's `error_clip` applied."""


def append_backward(
    loss: Variable,
    parameter_list: Iterable[Variable | str] | None = None,
    no_grad_set: Any = None,
    callbacks: Any = None,
    checkpoints: Any = None,
) -> list[tuple[Variable, Variable]]:
    """Append the gradients of `loss`. Returns each parameter that it reaches, with its gradient."""
    _variables("append_backward: loss", [loss])
    if any(n != 1 for n in loss.shape):
        raise ShapeError(
            f"the loss has shape {list(loss.shape)}, expected [1]; reduce it with layers.mean"
        )
    block = loss.block.program.global_block()
    if parameter_list:
        parameters = [block.var(name) for name in dict.fromkeys(map(name_of, parameter_list))]
    else:
        parameters = [p for p in block.vars.values() if isinstance(p, Parameter) and p.trainable]
    grads = _append([loss], [None], no_grad_set, error_clip_callback in (callbacks or ()))
    if loss.op is not None:
        loss.op._set_attr("op_role", OpRole.Loss | loss.op.role)
    pairs = [(p, grads[p.name]) for p in parameters if p.name in grads]
    # These are the gradients that places and ranks sum.
    added = loss.block.program.current_block()
    added.ops[added._end - 1].notes["op_role_var"] = [x.name for pair in pairs for x in pair]
    return pairs


def gradients(
    targets: Any, inputs: Any, target_gradients: Any = None, no_grad_set: Any = None
) -> list[Variable | None]:
    """The gradients of the sum of `targets` for `inputs`; None for one that they do not reach."""
    ends, starts = (
        _variables("gradients: targets", targets),
        _variables("gradients: inputs", inputs),
    )
    weights = target_gradients if isinstance(target_gradients, list | tuple) else [target_gradients]
    if target_gradients is None:
        weights = [None] * len(ends)
    if len(weights) != len(ends):
        raise ArgumentError(
            f"gradients: got {len(weights)} target_gradients for {len(ends)} targets"
        )
    for y, weight in zip(ends, weights, strict=True):
        if weight is not None and (weight.shape, weight.dtype) != (y.shape, y.dtype):
            raise ShapeError(f"gradients: {weight!r} cannot be the gradient of {y!r}")
    if any(x.block.program is not ends[0].block.program for x in ends + starts):
        raise ArgumentError("gradients: the targets and inputs must belong to one program")
    grads = _append(ends, weights, no_grad_set)
    return [grads.get(x.name) for x in starts]
