"""`paddle.fluid.contrib.extend_optimizer`."""

from gpugraph.fluid.contrib.extend_optimizer.extend_optimizer_with_weight_decay import (
    extend_with_decoupled_weight_decay,
)

__all__ = ["extend_with_decoupled_weight_decay"]
