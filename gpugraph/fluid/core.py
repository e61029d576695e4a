"""The names of Paddle's C++ module that programs use."""

from gpugraph.core.dtypes import VarType as _VarType
from gpugraph.core.places import CPUPlace, CUDAPinnedPlace, CUDAPlace
from gpugraph.core.places import gpu_count as get_cuda_device_count
from gpugraph.core.tensor import Tensor as VarBase
from gpugraph.fluid.executor import LoDTensor, Scope
from gpugraph.ops.autograd import BackwardStrategy

__all__ = [
    "BackwardStrategy",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "LoDTensor",
    "Scope",
    "VarBase",
    "VarDesc",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
]


class VarDesc:
    """Holds `VarType`, the enumeration of element types."""

    VarType = _VarType


def is_compiled_with_cuda() -> bool:
    """Whether `CUDAPlace(0)` works, which is what scripts ask this for."""
    return get_cuda_device_count() > 0
