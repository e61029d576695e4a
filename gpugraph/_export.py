"""`export_onnx`, which loads the exporter and the onnx package on demand."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral

from gpugraph.errors import (
    ArgumentError,
    ArgumentTypeError,
    ShapeError,
    TraceWarning,
    UnsupportedError,
)
from gpugraph.formats.files import PathLike, as_path
from gpugraph.formats.paddle.exporters.layers import warn_of_training
from gpugraph.graph.fetches import with_fetches
from gpugraph.graph.program import Program, frozen

Shapes = Mapping[str, Sequence[int | None]]


def _feed_shapes(program: Program, given: Shapes) -> dict[str, tuple[int, ...]]:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"input_shapes is {given!r}, expected a dict of shapes by name")
    shapes = {name: program.global_block().vars[name].shape for name in program.feed_names}
    for name, shape in given.items():
        if name not in shapes:
            raise ArgumentError(f"the program has no input {name!r}, only {program.feed_names}")
        if (
            not isinstance(shape, Sequence)
            or len(shape) != len(shapes[name])
            or not all(n is None or (isinstance(n, Integral) and int(n) >= -1) for n in shape)
        ):
            raise ShapeError(
                f"the shape of input {name!r} is {shape!r}, expected {len(shapes[name])} lengths "
                f"like {list(shapes[name])}, with -1 for a free one"
            )
        shapes[name] = tuple(-1 if n is None else int(n) for n in shape)
    return shapes


def export_onnx(
    program: Program,
    path: PathLike,
    *,
    input_shapes: Shapes | None = None,
    fetch_names: Sequence[str] | None = None,
) -> None:
    """Write `program` as an ONNX model.

    `input_shapes` replaces the shapes of some feeds, and `fetch_names` chooses other outputs.
    """
    program = frozen(program)
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"export_onnx takes a Program, got {type(program).__name__}; get one from "
            "gpugraph.trace or gpugraph.load_program"
        )
    program = with_fetches(program, fetch_names)
    if not program.fetch_names:
        raise ArgumentError("cannot export a program that has no outputs")
    target, shapes = as_path(path), _feed_shapes(program, input_shapes or {})
    if importlib.util.find_spec("onnx") is None:
        raise UnsupportedError("ONNX export needs the onnx package: pip install onnx")
    from gpugraph.formats.onnx.model import write
    from gpugraph.formats.onnx.translation import Translation

    translation = Translation(program, shapes)
    write(translation, target)
    if translation.pinning:
        warnings.warn(
            f"a free length is baked in at {', '.join(map(str, translation.pinning))}, so the "
            "model fails on other sizes than the traced ones",
            TraceWarning,
            stacklevel=2,
        )
    warn_of_training(program, "exported", stacklevel=2)
