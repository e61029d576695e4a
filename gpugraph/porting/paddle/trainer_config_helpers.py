"""The names of `gpugraph.v2`, as the configuration files of Paddle's first trainer spelled them."""

from gpugraph.fluid import _namespace
from gpugraph.v2.activation import *  # noqa: F403
from gpugraph.v2.attr import *  # noqa: F403
from gpugraph.v2.layer import *  # noqa: F403
from gpugraph.v2.networks import *  # noqa: F403
from gpugraph.v2.pooling import *  # noqa: F403

__path__: list[str] = []
__all__ = _namespace.public_names(globals())
__getattr__ = _namespace.explain_missing("trainer_config_helpers")

_namespace.add_views(__name__, "activations attrs layers networks poolings")
