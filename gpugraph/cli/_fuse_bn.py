"""Fold the batch norms of a model, or of a PaddleX weight folder, and check the result.

A model is run before, and again from the new files, on seeded inputs unless --inputs is given. In
weights that come without a program, each scale and offset is rewritten for `affine_channel`, the
mean and variance are dropped, and the new values are compared with float64. If the check fails,
nothing is written.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.cli import _fuse_weights
from gpugraph.cli._drawing import AMBER, GREEN, Mark, dot_source
from gpugraph.cli._paths import WEIGHT_SUFFIXES, Source, merged_file, require_other
from gpugraph.cli._pictures import Picture
from gpugraph.cli._running import GivenShape, outputs_of, read_inputs, seeded_inputs
from gpugraph.cli._terminal import progress, say, table
from gpugraph.core.modes import guard, no_grad
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, OutOfRangeError, ShapeError, WeightsError
from gpugraph.formats.archives import located
from gpugraph.formats.files import suffix_of
from gpugraph.formats.paddle import exporters, layouts
from gpugraph.formats.paddle.programs import ModelFiles
from gpugraph.formats.weights.loading import completed
from gpugraph.graph.control import every_op
from gpugraph.graph.passes.constants import with_constants_stored
from gpugraph.graph.passes.fold import FoldReport, fuse_bn
from gpugraph.graph.program import Op, Program, on_place, run_op
from gpugraph.ops.nn.quantisation import unrounded
from gpugraph.pretrained._affine import EPSILON

EXAMPLES = """\
gpugraph fuse-bn exported/ fused/                       writes __model__ and __params__
gpugraph fuse-bn det_infer.tar fused/det.pdmodel        writes the pair of Paddle 2.x
gpugraph fuse-bn rec_infer/ fused/ --shape 1,3,48,320
gpugraph fuse-bn exported/ fused/ --inputs in.npz --place cuda:0
gpugraph fuse-bn exported/ fused/ --graph folds.svg
gpugraph fuse-bn exported/ backbone/ --fetch relu_48.tmp_0
gpugraph fuse-bn ResNet50_pretrained/ ResNet50_affine/
"""


@dataclass(frozen=True)
class Options:
    place: Place
    inputs: str | None
    shapes: Sequence[GivenShape]
    tolerance: float
    epsilon: float | None


def _change(before: NDArray[Any], after: NDArray[Any]) -> float:
    """The largest difference, over the largest magnitude if that is above 1."""
    before, after = np.atleast_1d(before, after)  # for Paddle 1.8, a scalar is given an axis
    if before.shape != after.shape:
        return math.inf
    if before.dtype.kind != "f":
        return 0.0 if np.array_equal(before, after) else math.inf
    finite = np.isfinite(before)
    if not np.array_equal(before[~finite], after[~finite]) or np.isnan(after).any():
        return math.inf
    wide = before[finite].astype(np.float64)
    return float(np.abs(wide - after[finite]).max(initial=0) / np.abs(wide).max(initial=1))


def _reference(program: Program, inputs: Sequence[Any], options: Options) -> list[NDArray[Any]]:
    try:
        outputs = outputs_of(program, inputs, options.place)
    except (ShapeError, OutOfRangeError, MemoryError) as error:
        if options.inputs:
            raise
        raise ShapeError(
            f"the model does not run on seeded inputs of shape {[list(x.shape) for x in inputs]} "
            f"({error}); give others with --shape or --inputs"
        ) from error
    for name, x in zip(program.fetch_names, outputs, strict=True):
        if np.isnan(x).any():
            raise WeightsError(
                f"nothing was written: output {name} has NaN before folding, so the fold cannot "
                "be checked; give real inputs with --inputs"
            )
    if not any(x.any() for x in outputs):
        advice = "the outputs are empty or zero, so the check shows little; try other --inputs"
        warnings.warn(advice, stacklevel=1)
    return outputs


def _unrounded_changes(
    program: Program, fused: Program, inputs: Sequence[Any], place: Place
) -> list[float]:
    """The changes of a quantised model's outputs if its activations are clipped but not rounded."""

    def step(op: Op, values: dict[str, Tensor]) -> None:
        is_rounding = op.type == "quantize_linear"
        run_op(op, values, unrounded if is_rounding else None)

    with guard(place), no_grad():
        feeds = [on_place(x, place) for x in inputs]
        before, after = (
            [x.numpy() for x in each._run(place, feeds, each._weights_on(place), step)]
            for each in (with_constants_stored(program, place), fused)
        )
    return list(map(_change, before, after))


def _drawn(program: Program, fused: Program, report: FoldReport) -> str:
    """The original program, with what became of each batch norm."""

    def norms(each: Program) -> dict[Op, tuple[str, str]]:
        """The report names them by scale, but two may share one, so the result tells them apart."""
        ops = (op for op in every_op(each) if op.type == "batch_norm")
        return {op: (op.input("Scale")[0], op.output("Y")[0]) for op in ops}

    kept, left, marks = set(norms(fused).values()), list(report.left), {}
    for op, (scale, result) in norms(program).items():
        found = next((each for each in left if each.batch_norm == scale), None)
        if found and (scale, result) in kept:
            left.remove(found)
            marks[op] = Mark(AMBER, f"left, because {found.reason}")
        else:
            marks[op] = Mark(GREEN, "folded")
    return dot_source(program, report._head(), marks)


def _fuse_model(
    program: Program, destination: str, options: Options, picture: Picture | None
) -> None:
    if options.epsilon is not None:
        raise ArgumentError("--epsilon is for weights alone: a model states its own")
    if suffix_of(destination) in (*WEIGHT_SUFFIXES, ".onnx"):
        raise ArgumentError(f"cannot write a model as {destination}; name a folder or a .pdmodel")
    if options.inputs:
        inputs = read_inputs(options.inputs, program)
    else:
        inputs = seeded_inputs(program, options.shapes, options.place)
    with progress(4) as step:
        step("Running the original")
        before = _reference(program, inputs, options)
        step("Folding")
        with guard(options.place):
            fused, report = fuse_bn(program)
        step("Writing")
        exported = exporters.export(fused, layouts.is_modern(destination))
        changes: list[tuple[str, float]] = []
        notes: list[str] = []

        def check(model: Path, parameters: Path) -> None:
            step("Running what was written")
            after = outputs_of(ModelFiles(model, parameters).program(), inputs, options.place)
            found = list(map(_change, before, after))
            changes.extend(zip(program.fetch_names, found, strict=True))
            if max(found) > options.tolerance and any(
                op.type == "quantize_linear" for op in fused.ops
            ):
                # Another last digit can move a value to the next level, which is no fault.
                found = _unrounded_changes(program, fused, inputs, options.place)
                notes.append(f"Without rounding the activations, the change is {max(found):.1e}.")
            judged = zip(program.fetch_names, found, strict=True)
            if wrong := [f"{name} by {x:.1e}" for name, x in judged if x > options.tolerance]:
                raise WeightsError(
                    f"nothing was written: the outputs differ after folding, {', '.join(wrong)}, "
                    f"where {options.tolerance:g} is allowed"
                )

        with picture.saving(_drawn(program, fused, report)) if picture else nullcontext():
            layouts.save_combined(exported, destination, check)
    say(report._head())
    table(("Folded", "Into", "Weight"), ((f.batch_norm, f.into, f.weight) for f in report.folded))
    table(("Left", "Because"), ((left.batch_norm, left.reason) for left in report.left))
    shapes = zip(program.feed_names, inputs, strict=True)
    origin = options.inputs or "seeded"
    table(("Input", "Shape", "Values"), ((name, list(x.shape), origin) for name, x in shapes))
    table(("Output", "Largest change"), ((name, f"{x:.1e}") for name, x in changes))
    for note in notes:
        say(note)


def run(source: Source, destination: str, options: Options, graph_path: str | None) -> int:
    picture = None if graph_path is None else Picture(graph_path, source.path)
    require_other(source.path, destination)
    path = completed(source.path)
    with located(path) as found:
        files = source.model_files(found)
        # The program that `fluid.save` leaves beside a checkpoint has no outputs to compare.
        if files and (files.description.fetches or source.fetch_names):
            require_other(str(files.model), str(layouts.program_file(destination)))
            program: Program | None = source._replace(path=str(found)).program()
        else:
            program = (
                source._replace(path=str(file)).program() if (file := merged_file(found)) else None
            )
        if program is not None:
            _fuse_model(program, destination, options, picture)
        elif source.fetch_names:
            raise ArgumentError(f"{source.path} has no program whose outputs --fetch could choose")
        elif picture:
            raise ArgumentError(f"{source.path} has no program that --graph could draw")
        elif options.inputs or options.shapes:
            raise ArgumentError(f"{source.path} has no program that --inputs or --shape could feed")
        else:
            epsilon = EPSILON if options.epsilon is None else options.epsilon
            scope = found.relative_to(path) if found.is_relative_to(path) else Path()
            _fuse_weights.run(found, scope, destination, options.place, epsilon, options.tolerance)
    say()
    written = f"{destination} and {picture.path}" if picture else destination
    say(f"Checked on {options.place} within {options.tolerance:g}, and wrote {written}")
    return 0
