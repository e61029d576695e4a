"""An Epilogue as epilogue.cuh takes it."""

from __future__ import annotations

from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.geometry import wide
from gpugraph.backends.cuda.launcher import Launcher
from gpugraph.backends.cuda.signature import Setting
from gpugraph.backends.layout import DType, Order

NO_ACTIVATION = "x"
NO_PARAMETERS = (0.0, 0.0, 0.0)


def activation(epilogue: Epilogue) -> str:
    """The C++ expression."""
    if epilogue.activation is None:
        return NO_ACTIVATION
    parameters = "".join(f", a.p{i}" for i in range(len(epilogue.parameters)))
    return f"fn::{epilogue.activation}(x{parameters})"


def settings(dtype: DType, expression: str) -> dict[str, Setting]:
    return {"Value": dtype, "Number": wide(dtype), "ACTIVATION": expression}


def arguments(
    gpu: Launcher, epilogue: Epilogue, order: Order | None
) -> tuple[Array | None, Array | None, tuple[float, ...]]:
    """The bias, the residual in the output's order, and all three parameters."""
    bias, residual, _, parameters = epilogue
    return (
        None if bias is None else gpu.packed(bias),
        None if residual is None else gpu.packed(residual, order),
        (*parameters, *NO_PARAMETERS)[:3],
    )
