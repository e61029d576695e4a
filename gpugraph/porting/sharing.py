"""Tells a program for `CPUPlace` from one for a GPU, which `--place cpu` makes alike."""

from __future__ import annotations

from typing import Any

from gpugraph.core.exchange import Sharing
from gpugraph.core.places import CUDAPinnedPlace, CUDAPlace


def watch_for_gpus() -> None:
    """The program counts as one for the CPU until it asks for another place."""
    Sharing.cpu_program = True
    for kind in (CUDAPlace, CUDAPinnedPlace):

        def asked(*args: Any, _new: Any = kind.__new__, **options: Any) -> Any:
            Sharing.cpu_program = False
            return _new(*args, **options)

        kind.__new__ = staticmethod(asked)  # type: ignore[method-assign]
