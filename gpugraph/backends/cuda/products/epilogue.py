"""An Epilogue as epilogue.cuh takes it."""

from __future__ import annotations

from typing import NamedTuple

from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.launch.geometry import wide
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import Setting
from gpugraph.backends.layout import DType, Order

NO_PARAMETERS = (0.0, 0.0, 0.0)


class Form(NamedTuple):
    """The part of an epilogue that is compiled into a kernel."""

    bias: DType
    residual: DType
    result: DType
    activation: str | None = None
    parameters: int = 0

    @staticmethod
    def plain(dtype: DType) -> Form:
        return Form(dtype, dtype, dtype)

    def settings(self, factors: DType) -> dict[str, Setting]:
        parameters = "".join(f", a.p{i}" for i in range(self.parameters))
        return {
            "Value": factors,
            "Number": wide(factors),
            "Bias": self.bias,
            "Residual": self.residual,
            "Result": self.result,
            "ACTIVATION": f"fn::{self.activation}(x{parameters})" if self.activation else "x",
        }


def form(epilogue: Epilogue, out: Array) -> Form:
    bias, residual, activation, parameters, _ = epilogue
    result = out.dtype
    return Form(
        result if bias is None else bias.dtype,
        result if residual is None else residual.dtype,
        result,
        activation,
        len(parameters),
    )


def does_nothing(epilogue: Epilogue) -> bool:
    return epilogue.bias is None and epilogue.residual is None and epilogue.activation is None


def arguments(
    gpu: Launcher, epilogue: Epilogue, order: Order | None
) -> tuple[Array | None, Array | None, tuple[float, ...]]:
    """The bias, the residual in the output's order, and all three parameters."""
    bias, residual, _, parameters, _ = epilogue
    return (
        None if bias is None else gpu.packed(bias),
        None if residual is None else gpu.packed(residual, order),
        (*parameters, *NO_PARAMETERS)[:3],
    )
