"""Weight decay that shrinks the parameters themselves, as in AdamW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpugraph.core.modes import no_grad
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentTypeError
from gpugraph.fluid import layers
from gpugraph.fluid.optimizer import Optimizer
from gpugraph.static.program import default_main_program, program_guard
from gpugraph.static.variable import Variable

__all__ = ["extend_with_decoupled_weight_decay"]


def extend_with_decoupled_weight_decay(base_optimizer: type[Optimizer]) -> type[Optimizer]:
    """A subclass whose `minimize` takes `weight_decay` times each parameter off it before the step.

    `apply_decay_param_fun`, if given, chooses the parameters by name.
    """
    if not (isinstance(base_optimizer, type) and issubclass(base_optimizer, Optimizer)):
        raise ArgumentTypeError(
            f"extend_with_decoupled_weight_decay takes an optimizer's class, got {base_optimizer!r}"
        )

    class OptimizerWithDecoupledWeightDecay(base_optimizer):  # type: ignore[misc,valid-type]
        def __init__(
            self,
            weight_decay: float | Tensor,
            apply_decay_param_fun: Callable[[str], bool] | None = None,
            **kwargs: Any,
        ) -> None:
            super().__init__(**kwargs)
            self._coeff = self._single("weight_decay", weight_decay)
            self._apply_decay_param_fun = apply_decay_param_fun

        def apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any) -> Any:
            chosen = self._apply_decay_param_fun
            program = loss.block.program if isinstance(loss, Variable) else default_main_program()
            with program_guard(program), program._optimized_guard(), no_grad():
                for p, g in params_grads:
                    if g is not None and (chosen is None or chosen(p.name)):
                        layers.assign(p - p * self._coeff, p)
            return super().apply_optimize(loss, startup_program, params_grads)

    return OptimizerWithDecoupledWeightDecay
