"""What `import paddle` gives under `gpugraph run`: the top of Paddle 1.8."""

import importlib
from typing import Any

import gpugraph
from gpugraph import fluid
from gpugraph.fluid import _namespace
from gpugraph.porting.paddle import compat, device, version

__all__ = ["compat", "disable_static", "enable_static", "fluid", "version"]
__version__ = version.full_version
# Paddle 2's names, which static programs that run on both generations call.
enable_static, disable_static = fluid.disable_dygraph, fluid.enable_dygraph

# And those that its programs call around a predictor.
CPUPlace, CUDAPlace = fluid.CPUPlace, fluid.CUDAPlace
get_flags, set_flags = fluid.get_flags, fluid.set_flags
get_device, set_device, get_cudnn_version = (
    device.get_device,
    device.set_device,
    device.get_cudnn_version,
)
is_compiled_with_cuda, is_compiled_with_rocm = (
    device.is_compiled_with_cuda,
    device.is_compiled_with_rocm,
)
is_compiled_with_xpu = is_compiled_with_npu = is_compiled_with_mlu = device.is_compiled_with_xpu
is_compiled_with_cinn = is_compiled_with_custom_device = device.is_compiled_with_cinn
# Postprocessing tests whether an output is one, and benchmarks log the commit.
Tensor, __git_commit__ = gpugraph.Tensor, version.commit


def disable_signal_handler() -> None:
    """There is none to disable."""


_missing = _namespace.explain_missing("gpugraph")


def __getattr__(name: str) -> Any:
    if name in ("batch", "dataset", "inference", "io", "reader", "v2"):
        return getattr(gpugraph, name)
    if name in ("distributed", "trainer_config_helpers", "utils"):
        return importlib.import_module(f"{__name__}.{name}")
    return _missing(name)
