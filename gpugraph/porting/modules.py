"""Which module of gpugraph stands for which module of Paddle."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpugraph.fluid._namespace import MISSING, SHARED, explaining, module_for, stand_in
from gpugraph.porting.instances import result_of


def lookup(path: str) -> Any:
    """What a dotted name under `paddle` stands for: MISSING, or None if only a run can tell.

    `()` after a part stands for the result of calling it, as in `paddle.fluid.Executor().run`.
    """
    owner, called, rest = path.rpartition("().")
    name, *parts = rest.split(".")
    found: Any
    if called:
        instance = result_of(lookup(owner))
        found = instance and instance.attribute(name)
    else:
        found = module_for(name)
    for part in parts:
        if found is None or found is MISSING:
            break
        name = f"{name}.{part}"
        holder, found = found, getattr(found, part, MISSING)
        # `layers.rnn` is a function and a module.
        if isinstance(holder, ModuleType) and (found is MISSING or name != path):
            found = module_for(name) or found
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
        # `paddle.batch`, `fluid.data` and `layers.rnn`. It does not if the module counts as loaded.
        for ours, loaded in list(sys.modules.items()):
            root, *parts = ours.split(".")
            if root == "gpugraph" and parts and parts[0] in SHARED:
                sys.modules.setdefault(".".join(["paddle", *parts]), loaded)
                if parts[0] == "reader" and "._" not in ours:
                    explaining(loaded)
        sys.modules.setdefault("paddle.fluid.data", stand_in("paddle.fluid.data"))
