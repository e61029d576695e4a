"""The argument checks that programs borrow from Paddle for layers of their own."""

from __future__ import annotations

from typing import Any

from gpugraph.backends.precision import name_of
from gpugraph.core.dtypes import array_dtype
from gpugraph.core.modes import in_dygraph_mode
from gpugraph.errors import ArgumentTypeError, DTypeError
from gpugraph.fluid import _namespace
from gpugraph.fluid.framework import Variable

__all__ = ["check_dtype", "check_type", "check_variable_and_dtype", "convert_dtype"]
__getattr__ = _namespace.explain_missing(__name__)


def convert_dtype(dtype: Any) -> str:
    """The name of a VarType or a NumPy type, such as "float32"."""
    return name_of(array_dtype(dtype))


def check_type(
    input: Any, input_name: str, expected_type: Any, op_name: str, extra_message: str = ""
) -> None:
    """Refuse an object of another type. As in Paddle, dygraph mode skips the check."""
    if not in_dygraph_mode() and not isinstance(input, expected_type):
        raise ArgumentTypeError(
            f"{op_name}: {input_name} must be {expected_type}, not {type(input)}. {extra_message}"
        )


def check_dtype(
    input_dtype: Any, input_name: str, expected_dtype: Any, op_name: str, extra_message: str = ""
) -> None:
    """Refuse a dtype that is not listed. As in Paddle, dygraph mode skips the check."""
    if not in_dygraph_mode() and (name := convert_dtype(input_dtype)) not in expected_dtype:
        raise DTypeError(
            f"{op_name}: {input_name} must be one of {expected_dtype}, not {name}. {extra_message}"
        )


def check_variable_and_dtype(
    input: Any, input_name: str, expected_dtype: Any, op_name: str, extra_message: str = ""
) -> None:
    """Both checks, for a tensor."""
    check_type(input, input_name, Variable, op_name, extra_message)
    check_dtype(input.dtype, input_name, expected_dtype, op_name, extra_message)
