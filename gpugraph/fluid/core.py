"""The names of Paddle's C++ module that programs use."""

import sys

from gpugraph.backends.cpu import set_num_threads
from gpugraph.core.dtypes import VarType as _VarType
from gpugraph.core.places import CPUPlace, CUDAPinnedPlace, CUDAPlace, Place, is_compiled_with_cuda
from gpugraph.core.places import gpu_count as get_cuda_device_count
from gpugraph.core.tensor import Tensor as VarBase
from gpugraph.errors import EOFException
from gpugraph.errors import Error as EnforceNotMet
from gpugraph.fluid import _core_ops, _namespace
from gpugraph.fluid._scope import Scope
from gpugraph.fluid.lod_tensor import LoDTensor
from gpugraph.ops.autograd import BackwardStrategy
from gpugraph.static.operator import OpRole as _OpRole

__all__ = [
    "BackwardStrategy",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "EOFException",
    "EnforceNotMet",
    "LoDTensor",
    "Place",
    "Scope",
    "VarBase",
    "VarDesc",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
    "op_proto_and_checker_maker",
    "ops",
    "set_num_threads",
]
__getattr__ = _namespace.explain_missing(__name__)
__path__: list[str] = []

ops = sys.modules[f"{__name__}.ops"] = _core_ops.Operators(f"{__name__}.ops", _core_ops.__doc__)


class VarDesc:
    """Holds `VarType`, the enumeration of element types."""

    VarType = _VarType


class op_proto_and_checker_maker:
    """Holds `OpRole`, which says what an operator is for."""

    OpRole = _OpRole

    @staticmethod
    def kOpRoleAttrName() -> str:
        return "op_role"

    @staticmethod
    def kOpRoleVarAttrName() -> str:
        return "op_role_var"
