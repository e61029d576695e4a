"""What `import paddle` gives under `gpugraph run`: the top of Paddle 1.8."""

import importlib
from typing import Any

import gpugraph
from gpugraph import fluid
from gpugraph.fluid import _namespace
from gpugraph.porting.paddle import compat, version

__all__ = ["compat", "disable_static", "enable_static", "fluid", "version"]
__version__ = version.full_version
# Paddle 2's names, which static programs that run on both generations call.
enable_static, disable_static = fluid.disable_dygraph, fluid.enable_dygraph

_missing = _namespace.explain_missing("gpugraph")


def __getattr__(name: str) -> Any:
    if name in ("batch", "dataset", "io", "reader", "v2"):
        return getattr(gpugraph, name)
    if name in ("distributed", "trainer_config_helpers", "utils"):
        return importlib.import_module(f"{__name__}.{name}")
    return _missing(name)
