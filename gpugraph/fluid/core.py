"""The names of Paddle's C++ module that programs use."""

import importlib
import sys
from typing import Any

from gpugraph.backends.cpu import set_num_threads
from gpugraph.core.places import CPUPlace, CUDAPinnedPlace, CUDAPlace, Place, is_compiled_with_cuda
from gpugraph.core.places import gpu_count as get_cuda_device_count
from gpugraph.core.tensor import Tensor as VarBase
from gpugraph.errors import EOFException
from gpugraph.errors import Error as EnforceNotMet
from gpugraph.fluid import _core_ops, _namespace
from gpugraph.fluid._scope import Scope
from gpugraph.fluid.lod_tensor import LoDTensor, LoDTensorArray
from gpugraph.ops.autograd import BackwardStrategy
from gpugraph.static.descs import BlockDesc, OpDesc, ProgramDesc, VarDesc, save_op_compatible_info
from gpugraph.static.operator import OpRole as _OpRole

__all__ = [
    "BackwardStrategy",
    "BlockDesc",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "EOFException",
    "EnforceNotMet",
    "LoDTensor",
    "LoDTensorArray",
    "OpDesc",
    "Place",
    "ProgramDesc",
    "Scope",
    "VarBase",
    "VarDesc",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
    "op_proto_and_checker_maker",
    "ops",
    "save_op_compatible_info",
    "set_num_threads",
]
#: These run over `compile`, which lies above this module and is imported at their first use.
_PREDICTORS = (
    *("AnalysisConfig", "AnalysisPredictor", "NativeConfig", "PaddleBuf", "PaddleDType"),
    *("PaddleTensor", "ZeroCopyTensor", "create_paddle_predictor"),
)
__all__ += _PREDICTORS
_missing = _namespace.explain_missing(__name__)


def __getattr__(name: str) -> Any:
    if name in _PREDICTORS:
        return getattr(importlib.import_module("gpugraph.inference"), name)
    return _missing(name)


__path__: list[str] = []

ops = sys.modules[f"{__name__}.ops"] = _core_ops.Operators(f"{__name__}.ops", _core_ops.__doc__)


class op_proto_and_checker_maker:
    """Holds `OpRole`, which says what an operator is for."""

    OpRole = _OpRole

    @staticmethod
    def kOpRoleAttrName() -> str:
        return "op_role"

    @staticmethod
    def kOpRoleVarAttrName() -> str:
        return "op_role_var"
