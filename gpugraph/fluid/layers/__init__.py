"""The functions of `fluid.layers`. Their `name` arguments name nothing in dygraph mode."""

from gpugraph.fluid import _namespace, core  # noqa: F401 (programs write `layers.core.VarDesc`)
from gpugraph.fluid.framework import Variable as _Variable
from gpugraph.fluid.layers import collective as collective
from gpugraph.fluid.layers import utils as utils
from gpugraph.fluid.layers._blocks import *  # noqa: F403
from gpugraph.fluid.layers._callbacks import *  # noqa: F403
from gpugraph.fluid.layers._class_losses import *  # noqa: F403
from gpugraph.fluid.layers._control_flow import *  # noqa: F403
from gpugraph.fluid.layers._creation import *  # noqa: F403
from gpugraph.fluid.layers._data import *  # noqa: F403
from gpugraph.fluid.layers._decoding import *  # noqa: F403
from gpugraph.fluid.layers._detection import *  # noqa: F403
from gpugraph.fluid.layers._elementwise import *  # noqa: F403
from gpugraph.fluid.layers._identifiers import *  # noqa: F403
from gpugraph.fluid.layers._image import *  # noqa: F403
from gpugraph.fluid.layers._loading import *  # noqa: F403
from gpugraph.fluid.layers._lod_recurrent import *  # noqa: F403
from gpugraph.fluid.layers._lod_sequences import *  # noqa: F403
from gpugraph.fluid.layers._loss import *  # noqa: F403
from gpugraph.fluid.layers._math import *  # noqa: F403
from gpugraph.fluid.layers._metrics import *  # noqa: F403
from gpugraph.fluid.layers._nn import *  # noqa: F403
from gpugraph.fluid.layers._norms import *  # noqa: F403
from gpugraph.fluid.layers._random import *  # noqa: F403
from gpugraph.fluid.layers._readers import *  # noqa: F403
from gpugraph.fluid.layers._recurrent import *  # noqa: F403
from gpugraph.fluid.layers._reduction import *  # noqa: F403
from gpugraph.fluid.layers._regions import *  # noqa: F403
from gpugraph.fluid.layers._selection import *  # noqa: F403
from gpugraph.fluid.layers._sequence import *  # noqa: F403
from gpugraph.fluid.layers._ssd import *  # noqa: F403
from gpugraph.fluid.layers._stepping import *  # noqa: F403
from gpugraph.fluid.layers._stepping import UNLISTED as _UNLISTED
from gpugraph.fluid.layers._tensor import *  # noqa: F403
from gpugraph.fluid.layers._weighted import *  # noqa: F403
from gpugraph.fluid.layers.distributions import *  # noqa: F403
from gpugraph.fluid.layers.learning_rate_scheduler import *  # noqa: F403

__all__ = _namespace.public_names(globals())
__getattr__ = _namespace.explain_missing(__name__)

# Paddle spreads the functions over these modules, and programs import from them.
_namespace.add_views(
    __name__,
    "control_flow detection io loss metric_op nn ops rnn sequence_lod tensor",
    metric_op="Normal",
    nn="Normal",
    rnn="flatten",
)
globals()["Variable"] = _Variable  # programs test `isinstance(x, layers.Variable)`
__all__.remove("detection_map")  # only `layers.detection` has it in Paddle
vars(globals()["control_flow"]).update({function.__name__: function for function in _UNLISTED})
