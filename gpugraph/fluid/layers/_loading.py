"""The layer that reads a variable from a file."""

from __future__ import annotations

from gpugraph.errors import ArgumentTypeError
from gpugraph.static import files as files  # it has the operator
from gpugraph.static.program import current_block
from gpugraph.static.variable import Variable

__all__ = ["load"]


def load(out: Variable, file_path: str, load_as_fp16: bool | None = None) -> None:
    """On each run of a static graph, set `out` to the tensor in a file."""
    if not isinstance(out, Variable):
        raise ArgumentTypeError(f"load: out must be a static Variable, got {type(out).__name__}")
    attrs = {"file_path": file_path, "load_as_fp16": bool(load_as_fp16)}
    current_block().append_op("load", {}, {"Out": out}, attrs)
