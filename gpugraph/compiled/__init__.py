"""`compile` and `compile_step`: inference and training as fused and planned callables."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from gpugraph.backends import precision
from gpugraph.backends.layout import DType
from gpugraph.compiled.layer import CompiledLayer
from gpugraph.compiled.model import CompiledModel, CompiledProgram
from gpugraph.compiled.step import CompiledStep
from gpugraph.core.dtypes import FLOAT16, FLOAT32, numpy_dtype
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.dygraph.layers import Layer, _home
from gpugraph.graph.passes.fold import fuse_bn
from gpugraph.graph.program import Program, frozen


def _allowed_dtype(caller: str, dtype: Any) -> DType:
    # By its name, which also covers the bfloat16 types of other packages.
    if getattr(dtype, "__name__", str(dtype)) == "bfloat16":
        return precision.BFLOAT16
    with suppress(TypeError):
        if (known := numpy_dtype(dtype)) in (FLOAT16, FLOAT32):
            return known
    raise ArgumentError(
        f"{caller}: dtype is {dtype!r}, but must be 'float32', 'float16' or 'bfloat16'"
    )


def compile(layer_or_program: Layer | Program, dtype: Any = "float32") -> CompiledModel:
    """An inference callable for the guard's place, specialised to each input shape at first use.

    A Layer runs as in `eval()`, whatever its mode, and always with its present weights. Outside a
    guard, the place is that of a Layer's parameters, or the CPU. A `dtype` of "float16" or
    "bfloat16" allows 16-bit weights and activations inside; sums, inputs and outputs keep theirs.
    """
    allowed = _allowed_dtype("compile", dtype)
    layer_or_program = frozen(layer_or_program)
    if isinstance(layer_or_program, Program):
        return CompiledProgram(fuse_bn(layer_or_program)[0], state.place or CPUPlace(), allowed)
    if isinstance(layer_or_program, Layer):
        return CompiledLayer(
            layer_or_program, state.place or _home(layer_or_program) or CPUPlace(), allowed
        )
    raise ArgumentTypeError(
        f"compile takes a Layer or a Program, got {type(layer_or_program).__name__}"
    )


def compile_step(function: Callable[..., Any] | None = None, dtype: Any = "float32") -> Any:
    """A whole training step as one plan: forward, `backward`, `minimize` and `clear_gradients`.

    The result is called like `function`, and gives what it gives. A `dtype` of "float16" or
    "bfloat16" trains in mixed precision. It also serves as a decorator, with or without a `dtype`.
    """
    allowed = _allowed_dtype("compile_step", dtype)
    if function is None:
        return partial(compile_step, dtype=dtype)
    if not callable(function):
        raise ArgumentTypeError(f"compile_step takes a function, got {type(function).__name__}")
    return CompiledStep(function, allowed)
