"""`fuse-bn` for weights that come without a program: batch norms become scales and offsets."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np

from gpugraph.cli._paths import WEIGHT_SUFFIXES
from gpugraph.cli._terminal import progress, say, table
from gpugraph.core.display import counted
from gpugraph.core.places import Place
from gpugraph.errors import ArgumentError, WeightsError
from gpugraph.formats import files
from gpugraph.formats.files import as_path, suffix_of
from gpugraph.formats.paddle import layouts, programs
from gpugraph.formats.weights import streams
from gpugraph.formats.weights.loading import read_weights, write_weights
from gpugraph.pretrained import _affine
from gpugraph.pretrained._affine import Arrays, Norm
from gpugraph.pretrained._sources import saved_weights


def _norms(arrays: Arrays) -> tuple[list[Norm], dict[str, str]]:
    """The batch norms that can be folded, and why each other one cannot."""
    norms, left = [], {}
    for scale, offset in _affine.pairs_among(list(arrays)):
        norm = _affine.norm_of(scale, offset, arrays)
        if norm is None:
            if scale.endswith("scale"):
                left[scale] = "it has no mean and variance"
        elif reason := _affine.misfit(norm, arrays, arrays[scale].shape):
            left[scale] = reason
        else:
            norms.append(norm)
    return norms, left


def _error(norm: Norm, old: Arrays, new: Arrays, epsilon: float) -> float:
    """The largest difference from float64, relative for values above 1; NaN if any is."""
    scale, offset, mean, variance = (old[name].astype(np.float64) for name in norm)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + epsilon)
        wanted = np.stack([gain, offset - mean * gain])
        found = np.stack([new[norm.scale], new[norm.offset]])
        return float(np.max(np.abs(found - wanted) / np.maximum(np.abs(wanted), 1)))


def _refuse_others(target: Path, written: Collection[Path], saved_model: bool) -> None:
    """A loader would prefer other weights to ours, or fold old statistics a second time."""
    if not target.is_dir():
        return
    others = programs.programs_in(target)
    if not saved_model:
        others += [
            p for p in files.entries(target) if suffix_of(p) in (".pdparams", ".safetensors")
        ]
        others += [
            p for p in files.files_under(target) if p not in written and streams.is_stream(p)
        ]
    if others:
        name = files.printable(str(others[0].relative_to(target)))
        raise ArgumentError(
            f"nothing was written: {target} holds {name} of other weights; name a new folder"
        )


def _write(target: Path, arrays: Arrays, saved_model: bool) -> None:
    if suffix_of(target) in WEIGHT_SUFFIXES:
        write_weights(target, arrays)
    elif target.is_file() or suffix_of(target) in (".pdmodel", ".onnx"):
        raise ArgumentError(
            f"cannot write weights alone as {target}; name a folder, or a file that ends in one "
            f"of {', '.join(WEIGHT_SUFFIXES)}"
        )
    elif saved_model:
        _refuse_others(target, (), saved_model)
        write_weights(saved_weights(target), arrays)
    else:
        writers = layouts.tensor_writers(target, arrays)
        _refuse_others(target, writers, saved_model)
        files.save(writers)


def run(
    source: Path, scope: Path, destination: str, place: Place, epsilon: float, tolerance: float
) -> None:
    """`scope` holds the folders that were found around `source`, and held nothing else."""
    saved_model = saved_weights(source).is_file()
    with progress(2) as step:
        step("Reading")
        arrays = read_weights(saved_weights(source) if saved_model else source)
        step("Folding")
        norms, left = _norms(arrays)
        if not norms:
            raise WeightsError(
                f"nothing was written: {source} has no program, and no batch norm with its scale, "
                "offset, mean and variance"
            )
        new = _affine.affine_form(norms, arrays, epsilon, place)
    errors = {norm.scale: _error(norm, arrays, new, epsilon) for norm in norms}
    if wrong := [f"{name} by {x:.1e}" for name, x in errors.items() if not x <= tolerance]:
        raise WeightsError(
            f"nothing was written: the folded values differ from float64, {', '.join(wrong)}, "
            f"where {tolerance:g} is allowed; nan means a negative variance or a damaged value"
        )
    dropped = [name for norm in norms for name in (norm.mean, norm.variance)]
    kept = {name: new.get(name, x) for name, x in arrays.items() if name not in dropped}
    target = as_path(destination)
    # Where names are paths, those folders may be the start of every name, so they stay.
    if not saved_model and suffix_of(target) not in WEIGHT_SUFFIXES and all("/" in n for n in kept):
        target /= scope
    _write(target, kept, saved_model)
    say(f"{counted(len(norms), 'batch norm')} folded, {len(left)} left")
    table(
        ("Folded", "Channels", "Error"),
        ((name, arrays[name].size, f"{x:.1e}") for name, x in errors.items()),
    )
    table(("Left", "Because"), left.items())
