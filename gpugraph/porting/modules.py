"""Which module of gpugraph stands for which module of Paddle."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpugraph.fluid import _namespace

#: Paddle's packages that gpugraph has under the same name. The rest are in `porting.paddle`.
_SHARED = ("batch", "dataset", "fluid", "io", "reader", "v2")
#: Modules whose names gpugraph keeps in another.
_MOVED = {
    "paddle.fluid.core_avx": "paddle.fluid.core",
    "paddle.fluid.dygraph.backward_strategy": "paddle.fluid.dygraph",
    "paddle.fluid.dygraph.layer_object_helper": "paddle.fluid.layer_helper",
    "paddle.fluid.layer_helper_base": "paddle.fluid.layer_helper",
}
MISSING = object()


def _ours(name: str) -> str:
    _, *parts = _MOVED.get(name, name).split(".")
    root = ["gpugraph"] if parts and parts[0] in _SHARED else ["gpugraph.porting.paddle"]
    return ".".join(root + parts)


def module_for(name: str) -> ModuleType | None:
    """What `import <name>` gives, for `paddle` or a module of it; None if there is none."""
    ours = _ours(name)
    try:
        return importlib.import_module(ours)
    except ModuleNotFoundError as error:
        if not f"{ours}.".startswith(f"{error.name}."):
            raise
    return _namespace.left_out_module(name.partition(".")[2])


def lookup(path: str) -> Any:
    """What a dotted name under `paddle` stands for: MISSING, or None if only a run can tell."""
    name, *parts = path.split(".")
    found: Any = module_for(name)
    for part in parts:
        name = f"{name}.{part}"
        if not isinstance(found, ModuleType | type):
            return None
        owner, found = found, getattr(found, part, MISSING)
        # `layers.rnn` is a function and a module.
        if isinstance(owner, ModuleType) and (found is MISSING or name != path):
            found = module_for(name) or found
        if found is MISSING:
            break
    return found


class PaddleFinder:
    """Gives the very modules of gpugraph, so that a patch to one is seen under both names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "paddle":
            return None
        if (module := module_for(name)) is None:
            # Another finder would load our files a second time, under Paddle's name.
            raise ModuleNotFoundError(
                f"No module named {name!r} in gpugraph, which follows Paddle 1.8", name=name
            )
        return ModuleSpec(name, self, is_package=hasattr(module, "__path__"))  # type: ignore[arg-type]

    def get_code(self, name: str) -> Any:
        """For `python -m`."""
        ours: Any = module_for(name)
        return ours.__loader__.get_code(ours.__name__)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        module = module_for(placeholder.__name__)
        assert module is not None
        sys.modules[placeholder.__name__] = module
        # An import binds a module to its name in the parent, which would hide the functions
        # `paddle.batch` and `layers.rnn`. It does not if the module counts as loaded.
        for ours, loaded in list(sys.modules.items()):
            root, *parts = ours.split(".")
            if root == "gpugraph" and parts and parts[0] in _SHARED:
                sys.modules.setdefault(".".join(["paddle", *parts]), loaded)
