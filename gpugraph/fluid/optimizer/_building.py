"""An optimizer's work in a static graph: its variables, and the operators of its step."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, cast

from gpugraph import primitives as P
from gpugraph.core import tensor
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.debug import profiler
from gpugraph.errors import ArgumentError, ArgumentTypeError, ModeError, ShapeError
from gpugraph.fluid.clip import append_gradient_clip_ops
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.layer_helper import LayerHelper
from gpugraph.fluid.regularizer import append_regularization_ops
from gpugraph.graph.recorder import RecordingPlace
from gpugraph.ops.math import unary
from gpugraph.static.block import Block
from gpugraph.static.builder import persistent
from gpugraph.static.frame import Frame, twin
from gpugraph.static.operator import Action, Operator
from gpugraph.static.program import default_main_program, program_guard
from gpugraph.static.variable import Variable

Pairs = list[tuple[Any, Any]]
#: The settings that may be variables, by their input slots.
_SETTINGS = {"Beta1Tensor": "_beta1", "Beta2Tensor": "_beta2"}
#: By operator type, the attributes that are settings too. `a=b` is the setting `_b`.
_ATTRIBUTES = {
    "adadelta": "epsilon rho",
    "adagrad": "epsilon",
    "adam": "beta1 beta2 epsilon lazy_mode",
    "adamax": "beta1 beta2 epsilon",
    "decayed_adagrad": "decay epsilon",
    "dpsgd": "batch_size clip sigma",
    "ftrl": "l1 lr_power",
    "lamb": "beta1 beta2 epsilon weight_decay",
    "lars_momentum": "lars_coeff lars_weight_decay mu=momentum",
    "momentum": "mu=momentum use_nesterov",
    "rmsprop": "centered decay=rho epsilon momentum",
}


def _settings(type: str) -> dict[str, str]:
    words = (word.split("=") for word in _ATTRIBUTES.get(type, "").split())
    return {word[0]: f"_{word[-1]}" for word in words}


def require_static(owner: object, advice: str = "Paddle refuses it in dygraph mode too") -> None:
    if state.place is not None:
        raise ModeError(f"{type(owner).__name__} is for static graphs, outside a guard; {advice}")


def _slot_name(accumulator: str) -> str:
    return accumulator.title().replace("_", "").removesuffix("Acc")


class _Update(Action):
    """Steps parameters by the rule of dygraph mode, on an optimizer that lasts for one run."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = copy.copy(optimizer)

    def joins(self, ops: Sequence[Operator], op: Operator) -> bool:
        rate, parameter = op.inputs["LearningRate"], op.inputs["Param"]
        return (
            rate == ops[0].inputs["LearningRate"]
            and all(op.attrs.get(name) == ops[0].attrs.get(name) for name in _settings(op.type))
            and all(parameter != other.inputs["Param"] for other in ops)
        )

    def _for_run(self, op: Operator, frame: Frame) -> Any:
        own = copy.copy(self._optimizer)
        own._accumulators, own._parameter_keys, own._numbers_read = {}, {}, {}
        own._latest_rates = {default_main_program(): frame[op.inputs["LearningRate"][0]]}
        own._has_device_powers, own.regularization = own._steps_powers, None
        own._undo = None if isinstance(frame.place, RecordingPlace) else frame.undo
        for name, setting in _settings(op.type).items():
            if name in op.attrs:
                setattr(own, setting, op.attrs[name])
        for slot, setting in _SETTINGS.items():
            if slot in op.inputs:
                setattr(own, setting, frame[op.inputs[slot][0]])
        if excluded := getattr(own, "_exclude_from_weight_decay_fn", None):
            own._exclude_from_weight_decay_fn = lambda p: excluded(op.block._var_recursive(p.name))
        return own

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        own, pairs = self._for_run(ops[0], frame), []
        kinds = own._slots + own._power_slots if own._steps_powers else own._slots
        columns = [(kind, _slot_name(kind), own._slot_table(kind)) for kind in kinds]
        for op in ops:
            name, grad = op.inputs["Param"][0], frame[op.inputs["Grad"][0]]
            p: Any = twin(frame[name], tensor.Parameter)
            p._name, p.regularizer, p.optimize_attr = name, None, op.attrs["optimize_attr"]
            if (grad._shape, grad._dtype) != (p._shape, p._dtype):
                grad = tensor.wrap(p._fitting(grad, f"the gradient of {name}"), frame.place)
            pairs.append((p, grad))
            own._parameter_keys[p] = name
            for kind, slot, table in columns:
                table[name] = held = twin(frame[op.inputs[slot][0]])
                if kind in own._power_slots:
                    table[name] = P.reshape(held, ())
                elif held._shape != p._shape:
                    raise ShapeError(f"{op.inputs[slot][0]} does not have the shape of {name}")
        with profiler.span(own._class_name, "optimizer"):
            own._apply_rule(pairs, False)
        for op, (p, _) in zip(ops, pairs, strict=True):
            frame.update_in_place(op.outputs["ParamOut"][0], twin(p))
            for kind, slot, table in columns:
                held = (
                    P.reshape(table[p._name], (1,)) if kind in own._power_slots else table[p._name]
                )
                frame.update_in_place(op.outputs[f"{slot}Out"][0], held)


def create_rate(optimizer: Any) -> None:
    """A number becomes a persistable variable, once for each program."""
    given, program = optimizer._learning_rate, default_main_program()
    if isinstance(optimizer._latest_rates.get(program), Variable):
        return
    if isinstance(given, LearningRateDecay) or (
        isinstance(given, Tensor) and not given._is_symbolic
    ):
        raise ArgumentTypeError(
            f"{optimizer._class_name}: in a static graph, learning_rate must be a number or a "
            "Variable, such as a schedule of fluid.layers gives"
        )
    if not isinstance(given, Variable):
        name = state.names("learning_rate")
        given = persistent(name, [1], optimizer._dtype or "float32", Constant(float(given)))
    optimizer._latest_rates[program] = given


def add_accumulator(
    optimizer: Any, name: str, parameter: Any, dtype: Any, value: float, shape: Any
) -> Variable:
    table = optimizer._slot_table(name)
    known = table.get(parameter.name)
    if known is None or known.block.program is not default_main_program():
        stem = "_".join(filter(None, (parameter.name, optimizer._name, name)))
        # In a second program the same state goes on.
        known = table[parameter.name] = persistent(
            state.names(stem) if known is None else known.name,
            parameter.shape if shape is None else shape,
            parameter.dtype if dtype is None else dtype,
            Constant(float(value)),
            belong_to_optimizer=True,
        )
    return cast(Variable, known)


def create_accumulators(optimizer: Any, parameters: Sequence[Any]) -> None:
    for p in parameters:
        for slot in optimizer._slots + optimizer._power_slots:
            shape = [1] if slot in optimizer._power_slots else None
            optimizer._add_accumulator(
                slot, p, fill_value=optimizer._first_value(slot), shape=shape
            )


def parameter_rate(optimizer: Any, parameter: Any) -> Any:
    share, rate = parameter.optimize_attr["learning_rate"], optimizer._global_learning_rate()
    if isinstance(share, Variable) or share == 1:
        return share if isinstance(share, Variable) else rate
    with default_main_program()._lr_schedule_guard(is_with_opt=True):
        return unary.scale(rate, scale=float(share))


def append_update(optimizer: Any, block: Block, pair: tuple[Any, Any], own_rate: bool) -> Operator:
    """Unless a subclass has its `own_rate`, a parameter's share stays a number, so updates join."""
    parameter, grad = pair
    share = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
    if own_rate or isinstance(share, Variable):
        rate, share = optimizer._create_param_lr(pair), 1.0
    else:
        rate = optimizer._global_learning_rate()
    inputs = {"Param": parameter, "Grad": grad, "LearningRate": rate}
    outputs = {"ParamOut": parameter}
    for kind in optimizer._slots + optimizer._power_slots:
        slot = _slot_name(kind)
        inputs[slot] = outputs[f"{slot}Out"] = optimizer._get_accumulator(kind, parameter)
    for slot, setting in _SETTINGS.items():
        if isinstance(value := getattr(optimizer, setting, None), Variable):
            inputs[slot] = value
    if optimizer._update is None:
        optimizer._update = _Update(optimizer)
    names = [{slot: [block.own(x).name] for slot, x in side.items()} for side in (inputs, outputs)]
    attrs: dict[str, Any] = {"optimize_attr": {"learning_rate": float(share)}}
    for name, setting in _settings(optimizer.type).items():
        if isinstance(value := getattr(optimizer, setting, None), int | float):
            attrs[name] = value
    return block.add(Operator(block, optimizer.type, names[0], names[1], attrs, optimizer._update))


def optimization_pass(optimizer: Any, pairs: Pairs) -> list[Operator]:
    """Calls a subclass's hooks in Paddle's order, and returns the operators that they add."""
    program = default_main_program()
    block = program.current_block()
    start, optimizer._update = len(block.ops), None
    optimizer.helper = LayerHelper(type(optimizer).__name__)  # for the hooks
    trained = [(p, g) for p, g in pairs if getattr(p, "trainable", True)]
    optimizer._create_accumulators(block, [p for p, _ in trained])
    optimizer._create_global_learning_rate()
    for pair in trained:
        if pair[1] is not None:
            with program._optimized_guard(pair):
                optimizer._append_optimize_op(block, pair)
    optimizer._finish_update(block, pairs)
    return block.ops[start:]


def apply_gradients(optimizer: Any, params_grads: Pairs) -> list[Any]:
    if not all(isinstance(p, Variable) and isinstance(g, Variable | None) for p, g in params_grads):
        raise ArgumentError("apply_gradients: outside a guard, it takes pairs of static Variables")
    pairs = sorted(params_grads, key=lambda pair: pair[0].name)
    with program_guard(pairs[0][0].block.program if pairs else default_main_program()):
        clip = optimizer._grad_clip or append_gradient_clip_ops
        pairs = append_regularization_ops(clip(pairs), optimizer.regularization)
        return list(optimizer._create_optimization_pass(pairs))
