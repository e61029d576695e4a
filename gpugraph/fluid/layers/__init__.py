"""The functions of `fluid.layers`. Their `name` arguments name nothing in dygraph mode."""

from gpugraph.fluid.layers import (
    detection,
    elementwise,
    image,
    learning_rate_scheduler,
    loss,
    nn,
    reduction,
    tensor,
)
from gpugraph.fluid.layers.detection import *  # noqa: F403
from gpugraph.fluid.layers.elementwise import *  # noqa: F403
from gpugraph.fluid.layers.image import *  # noqa: F403
from gpugraph.fluid.layers.learning_rate_scheduler import *  # noqa: F403
from gpugraph.fluid.layers.loss import *  # noqa: F403
from gpugraph.fluid.layers.nn import *  # noqa: F403
from gpugraph.fluid.layers.reduction import *  # noqa: F403
from gpugraph.fluid.layers.tensor import *  # noqa: F403

__all__: list[str] = []
__all__ += detection.__all__
__all__ += elementwise.__all__
__all__ += image.__all__
__all__ += learning_rate_scheduler.__all__
__all__ += loss.__all__
__all__ += nn.__all__
__all__ += reduction.__all__
__all__ += tensor.__all__
