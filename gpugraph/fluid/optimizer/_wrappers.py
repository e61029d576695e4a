"""Optimizers for static graphs that leave the update itself to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.backends.precision import is_float
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid import layers
from gpugraph.fluid.optimizer._base import Clip, Decay, Optimizer, Pairs, Parameters
from gpugraph.fluid.optimizer._building import require_static
from gpugraph.fluid.optimizer._rate import Rate
from gpugraph.fluid.optimizer._rules import MomentumOptimizer
from gpugraph.static.program import default_startup_program, program_guard


def _inner(owner: object, optimizer: Any) -> Any:
    require_static(owner)
    if not hasattr(optimizer, "minimize"):
        raise ArgumentTypeError(f"{type(owner).__name__} takes an optimizer, got {optimizer!r}")
    return optimizer


class LookaheadOptimizer:
    """Every `k` steps, slow weights move `alpha` of the way to the parameters, and replace them."""

    type = "lookahead"

    def __init__(self, inner_optimizer: Any, alpha: float = 0.5, k: int = 5) -> None:
        self.inner_optimizer, self.alpha, self.k = _inner(self, inner_optimizer), alpha, k
        if not 0 <= alpha <= 1:
            raise ArgumentError(f"LookaheadOptimizer: alpha is {alpha}, expected [0, 1]")
        if not isinstance(k, int) or k < 1:
            raise ArgumentError(f"LookaheadOptimizer: k is {k!r}, expected a positive integer")

    def minimize(self, loss: Any, startup_program: Any = None) -> Any:
        """The inner optimizer's `minimize`, and then the slow step."""
        done = self.inner_optimizer.minimize(loss, startup_program=startup_program)
        program = loss.block.program
        with program_guard(program, startup_program), program._optimized_guard():
            k, alpha, step = (
                layers.create_global_var([1], value, dtype, True, name=f"lookahead_{name}")
                for name, value, dtype in (
                    ("k", self.k, "int32"),
                    ("alpha", self.alpha, "float32"),
                    ("step", 0, "int32"),
                )
            )
            # A factor of 0 or 1 chooses, so that no step has to read a value.
            phase: Any = layers.elementwise_mod(layers.increment(step), k)
            due: Any = layers.cast(phase == 0, "float32")
            gain, idle = alpha * due, 1 - due
            keep = 1 - gain
            startup = default_startup_program().global_block()
            for p in [p for p in program.all_parameters() if is_float(p._dtype)]:
                slow = program.global_block().create_var(
                    name=f"{p.name}@SLOW", shape=p.shape, dtype=p.dtype, persistable=True
                )
                with startup.building():
                    layers.assign(startup.own(p), startup.own(slow))
                layers.assign(p * gain + slow * keep, slow)
                layers.assign(slow * due + p * idle, p)
        return done


class RecomputeOptimizer(Optimizer):
    """Takes the steps of `optimizer`. It keeps all activations, and so saves no memory."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = _inner(self, optimizer)
        super().__init__(getattr(optimizer, "_learning_rate", 0.0))
        self._latest_rates = getattr(optimizer, "_latest_rates", {})
        self._checkpoints: Sequence[Any] | None = None

    def _set_checkpoints(self, checkpoints: Sequence[Any]) -> None:
        self._checkpoints = checkpoints

    def backward(self, loss: Any, *args: Any, **kwargs: Any) -> Pairs:
        return self._optimizer.backward(loss, *args, **kwargs)  # type: ignore[no-any-return]

    def apply_optimize(self, loss: Any, startup_program: Any, params_grads: Pairs) -> list[Any]:
        own = getattr(self._optimizer, "apply_optimize", super().apply_optimize)
        return own(loss, startup_program, params_grads)

    def apply_gradients(self, params_grads: Pairs) -> list[Any]:
        return self._optimizer.apply_gradients(params_grads)  # type: ignore[no-any-return]


class DGCMomentumOptimizer(MomentumOptimizer):
    """Momentum. Gradients are exchanged whole, so the settings of compression have no effect."""

    _slots = ("_dgc_u_",)

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float,
        rampup_begin_step: int,
        rampup_step: int = 1,
        sparsity: Sequence[float] = (0.999,),
        parameter_list: Parameters = None,
        use_nesterov: bool = False,
        num_trainers: int | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        require_static(self)
        super().__init__(
            learning_rate, momentum, parameter_list, use_nesterov, regularization, grad_clip, name
        )
