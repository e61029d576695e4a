"""Makes tensors of the tensors, arrays and shapes that `summary` is given."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT32, numpy_dtype
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.nesting import map_nested
from gpugraph.graph.program import Program, is_feed, on_place


@dataclass
class _Shape:
    lengths: list[Any]


def _marked(nested: Any) -> Any:
    """`nested`, with each list of lengths as one leaf."""
    if isinstance(nested, dict):
        return {key: _marked(item) for key, item in nested.items()}
    if not isinstance(nested, list | tuple):
        return nested
    lengths = [n for n in nested if n is not None]
    if lengths and all(isinstance(n, Integral) and not isinstance(n, bool) for n in lengths):
        return _Shape(list(nested))
    return getattr(nested, "_make", type(nested))(list(map(_marked, nested)))


def _arguments(inputs: Any) -> list[Any]:
    marked = _marked(inputs)
    return list(marked) if isinstance(marked, list | tuple) else [marked]


def _tensor(value: Any, dtype: DType, place: Place) -> Tensor:
    if isinstance(value, _Shape):
        shape = [1 if axis == 0 and n in (None, -1) else n for axis, n in enumerate(value.lengths)]
        if any(n is None or n < 0 for n in shape):
            raise ShapeError(
                f"summary: the input shape {value.lengths} is free beyond the batch, and FLOPs "
                "depend on it; give a shape with those lengths"
            )
        # Zero indexes any table, and one divides anything.
        value = np.full(shape, dtype.kind == "f", dtype)
    # A new tensor, since the model may write to its input.
    given = on_place(value, place)
    return with_lod(wrap(given._value_on(place), place), lod_of(given))


def for_layer(layer: Layer, inputs: Any, place: Place) -> list[Any]:
    """The arguments of `forward`. A shape has the float type of the first parameter."""
    if inputs is None:
        raise ArgumentError("summary of a Layer needs inputs: tensors, arrays or shapes")
    floats = (p._dtype for _, p in layer.named_parameters() if p._dtype.kind == "f")
    dtype = next(floats, FLOAT32)

    def made(value: Any) -> Any:
        return _tensor(value, dtype, place) if is_feed(value) or type(value) is _Shape else value

    return [map_nested(argument, made) for argument in _arguments(inputs)]


def for_program(program: Program, inputs: Any, place: Place) -> list[Tensor]:
    """The feeds in order. Without `inputs`, they have the shapes that the program states."""
    variables = [program.global_block().var(name) for name in program.feed_names]
    if inputs is None:
        given = [_Shape(list(var.shape)) for var in variables]
    else:
        given = program._in_feed_order(_arguments(inputs))
    feeds = [_tensor(x, numpy_dtype(v.dtype), place) for x, v in zip(given, variables, strict=True)]
    program._check_feeds([(x._shape, x._dtype) for x in feeds])
    return feeds
