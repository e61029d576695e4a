"""What made static graphs of dygraph code in Paddle. Here the code runs as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gpugraph.core.modes import guard, in_dygraph_mode
from gpugraph.core.tensor import to_variable
from gpugraph.errors import UnsupportedError


def declarative(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that NumPy arguments reach it as tensors. It runs eagerly."""

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not in_dygraph_mode():
            with guard():
                return call(*args, **kwargs)
        tensors = [to_variable(x) if isinstance(x, np.ndarray) else x for x in args]
        return func(*tensors, **kwargs)

    return call


def dygraph_to_static_func(func: Callable[..., Any]) -> Callable[..., Any]:
    """The function itself, which is what Paddle runs in dygraph mode."""
    return func


class ProgramTranslator:
    """Switches translation, which cannot change what `declarative` computes."""

    def enable(self, enable_declarative: bool) -> None:
        self.enable_declarative = enable_declarative

    def get_output(self, dygraph_func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return declarative(dygraph_func)(*args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "ProgramTranslator makes no static graphs here: use TracedLayer.trace or jit.save"
        )

    get_code = get_func = get_program = save_inference_model = _refuse
