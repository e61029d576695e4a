"""Gets a program its inputs, from a file or from a seed, and runs it."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.lod import is_valid, lod_of, with_lod
from gpugraph.core.modes import guard, no_grad
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, Error
from gpugraph.formats.weights.loading import read_weights
from gpugraph.graph.program import Program, on_place
from gpugraph.graph.shapes import Inference
from gpugraph.graph.symbolic import is_fixed

#: An input's name, if one was given, and its shape.
GivenShape = tuple[str | None, Shape]
#: A tensor where it has a LoD.
Feed = NDArray[Any] | Tensor

#: For free lengths after the batch. All divide by the strides of usual networks.
_IMAGE_SIDES, _OTHER_LENGTH = (224, 128, 64, 32), 32
#: Attention between pixels grows with the fourth power of the side. A smaller side is taken where
#: one value would have more bytes than this, and than the largest weight.
_MODEST = 256 << 20


def _with_offsets(name: str, array: NDArray[Any], levels: Sequence[NDArray[Any]]) -> Feed:
    if not levels:
        return array
    are_offsets = all(x.ndim == 1 and x.dtype.kind in "iu" for x in levels)
    lod = tuple(tuple(x.tolist()) for x in levels) if are_offsets else ()
    if not (lod and array.ndim and is_valid(lod, len(array))):
        raise ArgumentError(
            f"the LoD of the input {name!r}, of shape {list(array.shape)}, is not valid: each "
            "level must be integer offsets that rise from 0 to the number of rows, or of sequences "
            "in the next level, as [0, 2, 5] for lengths 2 and 3"
        )
    return with_lod(on_place(array, CPUPlace()), lod)


def _input(name: str, arrays: dict[str, NDArray[Any]]) -> Feed:
    """Takes the array out of `arrays`, with the offsets of its sequences."""
    levels: list[NDArray[Any]] = []
    while (key := f"{name}.lod{len(levels)}") in arrays:
        levels.append(arrays.pop(key))
    return _with_offsets(name, arrays.pop(name), levels)


def read_inputs(path: str, program: Program) -> list[Feed]:
    arrays, names = read_weights(path), program.feed_names
    if missing := [name for name in names if name not in arrays]:
        raise ArgumentError(
            f"{path} lacks the inputs {missing}; it holds {list(arrays)}, "
            f"and the model takes {names}"
        )
    feeds = [_input(name, arrays) for name in names]
    if arrays:
        warnings.warn(f"the model has no use for {list(arrays)} of {path}", stacklevel=1)
    return feeds


def _example_shape(shape: Shape, length: int) -> Shape:
    return tuple(n if n >= 0 else length if axis else 1 for axis, n in enumerate(shape))


def _largest_value(program: Program, shapes: Sequence[Shape]) -> int:
    """The bytes of the largest value of a run, as far as they follow from shapes."""
    values = Inference.of(program, dict(zip(program.feed_names, shapes, strict=True))).values
    sizes = (math.prod(x._shape) * x._dtype.itemsize for x in values.values())
    return max(filter(is_fixed, sizes), default=0)


def _memory() -> float:
    """The bytes that this process can have before the system ends it."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(ValueError, OSError):  # a container's share; the text "max" if it has none
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def _seeded_shapes(program: Program, given: Mapping[str, Shape], place: Place) -> list[Shape]:
    variables = [program.global_block().var(name) for name in program.feed_names]
    weights = (math.prod(w._shape) * w._dtype.itemsize for w in program._weights.values())
    modest = max([_MODEST, *weights])
    for side in _IMAGE_SIDES:
        shapes = [
            given.get(
                var.name, _example_shape(var.shape, side if len(var.shape) == 4 else _OTHER_LENGTH)
            )
            for var in variables
        ]
        if (largest := _largest_value(program, shapes)) <= modest:
            return shapes
    # An operator holds its input and its result at once. A GPU says so itself when it is full.
    if isinstance(place, CPUPlace) and 2 * largest > _memory():
        raise ArgumentError(
            f"on inputs of shape {[list(shape) for shape in shapes]} the model makes a value of "
            f"{largest / 2**30:.1f} GiB, which is too much for this machine's memory; give smaller "
            "ones with --shape or --inputs"
        )
    return shapes


def _about_the_image(name: str, size: Shape) -> Shape:
    """What Paddle's detectors take beside an image. With noise there they would find no box."""
    known = {"im_shape": size, "im_size": size, "im_info": (*size, 1), "scale_factor": (1, 1)}
    return known.get(name, ())


def shapes_by_name(program: Program, shapes: Sequence[GivenShape]) -> dict[str, Shape]:
    """The values of `--shape`. Only a model's sole input needs no name."""
    names = program.feed_names
    for name, _ in shapes:
        if name is None and len(names) != 1:
            raise ArgumentError(f"the model takes {names}; say which is meant: --shape NAME=SHAPE")
        if name is not None and name not in names:
            raise ArgumentError(f"--shape names the input {name!r}, but the model takes {names}")
    found = {name or names[0]: shape for name, shape in shapes}
    if len(found) < len(shapes):
        raise ArgumentError("--shape is given twice for one input")
    return found


def seeded_inputs(program: Program, shapes: Sequence[GivenShape], place: Place) -> list[Feed]:
    """Normal floats, and integers of 0 and 1, which index any table. A LoD has one sequence."""
    variables = [program.global_block().var(name) for name in program.feed_names]
    chosen = _seeded_shapes(program, shapes_by_name(program, shapes), place)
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
        ends = [*[1] * var.lod_level, *shape[:1]][1 : var.lod_level + 1]
        levels = [np.array([0, end]) for end in ends]
        inputs.append(_with_offsets(var.name, np.asarray(values, dtype), levels))
    return inputs


def tensors_of(program: Program, inputs: Sequence[Feed], place: Place) -> list[Tensor]:
    with guard(place), no_grad():
        try:
            results = program(*inputs)
        except Error as error:
            for name, x in zip(program.feed_names, inputs, strict=True):
                if (level := len(lod_of(x))) < program.global_block().var(name).lod_level:
                    key = f"{name}.lod{level}"
                    error.args = (f"{error}\nThe inputs have no offsets named {key!r}",)
            raise
        return results if isinstance(results, list) else [results]


def outputs_of(program: Program, inputs: Sequence[Feed], place: Place) -> list[NDArray[Any]]:
    return [x.numpy() for x in tensors_of(program, inputs, place)]
