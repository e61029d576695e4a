"""Gets a program its inputs, from a file or from a seed, and runs it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.modes import guard, no_grad
from gpugraph.core.places import Place
from gpugraph.errors import ArgumentError
from gpugraph.formats.weights import read_weights
from gpugraph.graph.program import Program, Var

#: An input's name, if one was given, and its shape.
GivenShape = tuple[str | None, Shape]

#: For free lengths after the batch. Both divide by the strides of usual networks.
_IMAGE_SIDE, _OTHER_LENGTH = 224, 32


def read_inputs(path: str, program: Program) -> list[NDArray[Any]]:
    arrays, names = read_weights(path), program.feed_names
    if missing := [name for name in names if name not in arrays]:
        raise ArgumentError(
            f"{path} lacks the inputs {missing}; it holds {list(arrays)}, "
            f"and the model takes {names}"
        )
    if extra := [name for name in arrays if name not in names]:
        warnings.warn(f"the model has no use for {extra} of {path}", stacklevel=1)
    return [arrays[name] for name in names]


def _default_shape(var: Var) -> Shape:
    free = _IMAGE_SIDE if len(var.shape) == 4 else _OTHER_LENGTH
    return tuple(n if n >= 0 else free if axis else 1 for axis, n in enumerate(var.shape))


def _about_the_image(name: str, size: Shape) -> Shape:
    """What Paddle's detectors take beside an image. With noise there they would find no box."""
    known = {"im_shape": size, "im_size": size, "im_info": (*size, 1), "scale_factor": (1, 1)}
    return known.get(name, ())


def seeded_inputs(program: Program, shapes: Sequence[GivenShape]) -> list[NDArray[Any]]:
    """Normal floats, and integers of 0 and 1, which index any table."""
    names = program.feed_names
    given = {}
    for name, shape in shapes:
        if name is None and len(names) != 1:
            raise ArgumentError(f"the model takes {names}; say which is meant: --shape NAME=SHAPE")
        if name is not None and name not in names:
            raise ArgumentError(f"--shape names the input {name!r}, but the model takes {names}")
        given[name or names[0]] = shape
    variables = [program.global_block().var(name) for name in names]
    chosen = [given.get(var.name, _default_shape(var)) for var in variables]
    image = next((shape[2:] for shape in chosen if len(shape) == 4), ())
    numbers = np.random.default_rng(0)
    inputs = []
    for var, shape in zip(variables, chosen, strict=True):
        dtype, known = numpy_dtype(var.dtype), _about_the_image(var.name, image)
        if image and shape[1:] == (len(known),):
            values = np.tile(known, (shape[0], 1))
        elif dtype.kind == "f":
            values = numbers.normal(size=shape)
        else:
            values = numbers.integers(2, size=shape)
        inputs.append(np.asarray(values, dtype))
    return inputs


def outputs_of(
    program: Program, inputs: Sequence[NDArray[Any]], place: Place
) -> list[NDArray[Any]]:
    with guard(place), no_grad():
        results = program(*inputs)
        return [x.numpy() for x in (results if isinstance(results, list) else [results])]
