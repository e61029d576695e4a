"""The few operations that carry a kernel, a gradient and a shape rule. They check nothing."""

from gpugraph.ops.primitives.arithmetic import *  # noqa: F403
from gpugraph.ops.primitives.movement import *  # noqa: F403
from gpugraph.ops.primitives.products import *  # noqa: F403
from gpugraph.ops.primitives.rows import *  # noqa: F403
