"""The few operations that carry a kernel, a gradient and a shape rule. They check nothing."""

from gpugraph.primitives.arithmetic import *  # noqa: F403
from gpugraph.primitives.epilogues import *  # noqa: F403
from gpugraph.primitives.lengths import *  # noqa: F403
from gpugraph.primitives.movement import *  # noqa: F403
from gpugraph.primitives.products import *  # noqa: F403
from gpugraph.primitives.rows import *  # noqa: F403
