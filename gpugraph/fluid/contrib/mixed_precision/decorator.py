"""An optimizer that runs its program's products in float16, and scales the loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph import primitives as P
from gpugraph.core.dtypes import FLOAT32, INT32
from gpugraph.core.modes import state
from gpugraph.core.row_gradient import restored, stored
from gpugraph.errors import ArgumentTypeError
from gpugraph.fluid import layers
from gpugraph.fluid.contrib.mixed_precision.fp16_lists import AutoMixedPrecisionLists
from gpugraph.fluid.dygraph.amp import _count, _within
from gpugraph.fluid.optimizer._building import Pairs, require_static
from gpugraph.primitives import loss_scaling, multi_tensor
from gpugraph.primitives.multi_tensor import Term
from gpugraph.static.builder import temporary
from gpugraph.static.frame import Frame
from gpugraph.static.mixing import mix
from gpugraph.static.operator import Action, Operator
from gpugraph.static.program import default_main_program, program_guard

__all__ = ["OptimizerWithMixedPrecision", "decorate"]

_SETTINGS = "incr_ratio", "decr_ratio", "incr_every_n_steps", "decr_every_n_nan_or_inf"


class _Unscale(Action):
    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        grads = loss_scaling.unscaled(
            [frame[g] for g in op.input("X")], frame[op.input("Scale")[0]]
        )
        frame.update(zip(op.output("Out"), grads, strict=True))


def _rescale(*operands: Term) -> Sequence[Term]:
    """In a static graph, the scale shrinks no further than to 1."""
    verdict, (scale, good, bad) = operands[3], loss_scaling.rescale(*operands)
    return verdict.above(-1, scale, bad.above(0, scale, scale.above(1, scale, 1))), good, bad


def _unless_overflow(grad: Term, verdict: Term) -> tuple[Term]:
    return (verdict.above(-1, grad, 0),)


class _UpdateScale(Action):
    """Moves the scale and its two counts on. After an overflow, all gradients become zero."""

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        grads = [frame[name] for name in op.input("X")]
        values = stored(grads)
        # The caller may have made the gradients infinite since they were unscaled.
        verdict = P.multiply(loss_scaling.verdict_on(values), 0)
        own = [frame[name] for name in op.input("State")]
        row = [P.cast(P.reshape(x, ()), FLOAT32) for x in (*own, verdict)]
        (moved,) = multi_tensor.apply_to_tensors(_rescale, [[*row, *map(op.attr, _SETTINGS)]])
        for name, x, dtype in zip(op.output("State"), moved, (FLOAT32, INT32, INT32), strict=True):
            frame[name] = P.reshape(P.cast(x, dtype), (1,))
        rows = list(zip(values, multi_tensor.each(verdict, values), strict=True))
        kept = multi_tensor.apply_to_tensors(_unless_overflow, rows)
        for name, g, (x,) in zip(op.output("Out"), grads, kept, strict=True):
            frame[name] = restored(g, x)


_UNSCALE, _UPDATE_SCALE = _Unscale(), _UpdateScale()


def _state(name: str, value: float, dtype: str) -> Any:
    return layers.create_global_var([1], value, dtype, True, name=state.names(name))


class OptimizerWithMixedPrecision:
    """What `decorate` returns."""

    def __init__(
        self,
        optimizer: Any,
        amp_lists: AutoMixedPrecisionLists,
        init_loss_scaling: float,
        use_dynamic_loss_scaling: bool,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int,
        incr_ratio: float,
        decr_ratio: float,
    ) -> None:
        require_static(self, "use fluid.dygraph.amp_guard and AmpScaler")
        if not hasattr(optimizer, "apply_gradients"):
            raise ArgumentTypeError(f"decorate takes an optimizer first, got {optimizer!r}")
        if not isinstance(amp_lists, AutoMixedPrecisionLists):
            raise ArgumentTypeError("decorate: amp_lists must be an AutoMixedPrecisionLists")
        self._optimizer, self._amp_lists = optimizer, amp_lists
        self._scaled_loss: Any = None
        scale = _within("decorate: init_loss_scaling", init_loss_scaling, 0)
        self._loss_scaling = _state("loss_scaling", scale, "float32")
        self._use_dynamic_loss_scaling = use_dynamic_loss_scaling
        if use_dynamic_loss_scaling:
            settings = (
                _within("decorate: incr_ratio", incr_ratio, 0),
                _within("decorate: decr_ratio", decr_ratio, 0),
                float(_count("decorate: incr_every_n_steps", incr_every_n_steps, 0)),
                float(_count("decorate: decr_every_n_nan_or_inf", decr_every_n_nan_or_inf, 0)),
            )
            self._settings = dict(zip(_SETTINGS, settings, strict=True))
            self._num_good_steps = _state("num_good_steps", 0, "int32")
            self._num_bad_steps = _state("num_bad_steps", 0, "int32")
        if isinstance(getattr(optimizer, "_learning_rate", None), float):
            optimizer._create_global_learning_rate()  # programs ask for it before `minimize`

    def get_loss_scaling(self) -> Any:
        """The variable of the scale."""
        return self._loss_scaling

    def get_scaled_loss(self) -> Any:
        """The variable of the loss times the scale; None before `backward`."""
        return self._scaled_loss

    def backward(
        self,
        loss: Any,
        startup_program: Any = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> list[Any]:
        """Mix the operators so far. Returns each parameter with its gradient, unscaled again."""
        program, lists = loss.block.program, self._amp_lists
        block = program.global_block()
        mix(block, lists._mode(), lists.black_varnames or ())
        scale = block.own(self._loss_scaling)
        self._scaled_loss = loss * scale
        given = startup_program, parameter_list, no_grad_set, callbacks
        pairs = self._optimizer.backward(self._scaled_loss, *given)
        grads = [temporary(block, g.shape, g.dtype) for _, g in pairs]
        if pairs:
            inputs = {"X": [g.name for _, g in pairs], "Scale": [scale.name]}
            outputs = {"Out": [g.name for g in grads]}
            with program._optimized_guard():
                block.add(Operator(block, "unscale_gradients", inputs, outputs, {}, _UNSCALE))
        return [[p, g] for (p, _), g in zip(pairs, grads, strict=True)]

    def apply_gradients(self, scaled_params_grads: Pairs) -> Any:
        """Append the scale's update, and then the optimizer's."""
        grads = [g.name for _, g in scaled_params_grads if g is not None]
        if self._use_dynamic_loss_scaling and grads:
            block = default_main_program().global_block()
            counted = self._loss_scaling, self._num_good_steps, self._num_bad_steps
            own = {"State": [block.own(x).name for x in counted]}
            slots = own | {"X": grads}, own | {"Out": grads}
            with block.program._optimized_guard():
                block.add(
                    Operator(block, "update_loss_scaling", *slots, self._settings, _UPDATE_SCALE)
                )
        return self._optimizer.apply_gradients(scaled_params_grads)

    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[Any, list[Any]]:
        """`backward`, then `apply_gradients`. Returns the results of the second and the first."""
        pairs = self.backward(loss, startup_program, parameter_list, no_grad_set)
        with program_guard(loss.block.program, startup_program):
            return self.apply_gradients(pairs), pairs


def decorate(
    optimizer: Any,
    amp_lists: AutoMixedPrecisionLists | None = None,
    init_loss_scaling: float = 2**15,
    incr_every_n_steps: int = 1000,
    decr_every_n_nan_or_inf: int = 2,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.8,
    use_dynamic_loss_scaling: bool = True,
) -> OptimizerWithMixedPrecision:
    """`optimizer` with mixed precision, which takes effect on a place where float16 pays."""
    return OptimizerWithMixedPrecision(
        optimizer,
        AutoMixedPrecisionLists() if amp_lists is None else amp_lists,
        init_loss_scaling,
        use_dynamic_loss_scaling,
        incr_every_n_steps,
        decr_every_n_nan_or_inf,
        incr_ratio,
        decr_ratio,
    )
