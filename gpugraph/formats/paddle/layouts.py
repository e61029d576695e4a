"""The files of a saved model. A save replaces the former model, whatever its layout was."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from gpugraph.errors import ArgumentError, Error
from gpugraph.formats import files
from gpugraph.formats.files import PathLike, as_path, beside, inside, suffix_of
from gpugraph.formats.paddle.exporters import Export
from gpugraph.formats.paddle.programs import ModelFiles, programs_in
from gpugraph.formats.weights import pickles, streams
from gpugraph.formats.weights.loading import JIT_INFO, JIT_VARIABLES

_PROGRAM, _COMBINED = "__model__", "__params__"
#: Published models have their combined file under this name, so a loader looks for it too.
_CUSTOMARY = "params"
#: Is given the drafts of the program and of the parameters, and raises if they will not do.
Check = Callable[[Path, Path], None]


def is_modern(path: PathLike) -> bool:
    return suffix_of(path) == ".pdmodel"


def _variable_files(program: Path) -> set[Path]:
    """The files that a program names, each of which holds one of its weights."""
    with suppress(Error, OSError):
        return set(filter(streams.is_stream, ModelFiles(program).separate_files()))
    return set()


def _parameter_files(program: Path) -> set[Path]:
    """The files that a loader might take a program's weights from."""
    if program.suffix and (paired := beside(program, ".pdiparams")).is_file():
        return {paired}
    found = _variable_files(program)
    with suppress(Error, OSError):
        model = ModelFiles(program)
        if streams.is_stream(model.parameters) and model.tensors():
            found.add(model.parameters)
    return found


def _taken(program: Path, file: Path, owner: str) -> ArgumentError:
    return ArgumentError(
        f"cannot write {program}: {files.printable(file.name)} belongs to {owner} beside it; "
        "choose another name or folder"
    )


def _stale_in_folder(program: Path, written: set[Path], names: list[str]) -> list[Path]:
    """What is left of the folder's former model. A loader might prefer it to the new files."""
    folder = program.parent
    former = _parameter_files(program)
    # A loader settles for any file that fits, but under another name that may be a backup.
    reserved = {folder / name for name in (_COMBINED, JIT_VARIABLES, JIT_INFO)}
    reserved |= former & {folder / _CUSTOMARY}
    stale = {path for path in reserved if path.is_file()} | _variable_files(program)
    stale -= written
    for other in programs_in(folder):
        # A program with the very same weights is a copy of the former one.
        if other == program or (theirs := _parameter_files(other)) == former:
            continue
        stale -= theirs - reserved
        if shared := theirs & (stale | (written - former)):
            raise _taken(program, min(shared), f"the model {files.printable(other.name)}")
    # Paddle looks for a file per weight unless it is told otherwise.
    separate = {folder / name for name in names} - written - stale
    if len(separate) == len(names) and all(map(streams.is_stream, separate)):
        raise _taken(program, min(separate), "other weights, which Paddle would load,")
    return sorted(stale)


def _stale_beside(program: Path, parameters: Path) -> list[Path]:
    for other in programs_in(program.parent, program.stem):
        if suffix_of(other) in (".json", ".pdmodel") and not (
            program.exists() and other.samefile(program)
        ):
            kind = "Paddle 3 model" if suffix_of(other) == ".json" else "model"
            raise _taken(program, parameters, f"the {kind} {other.name}")
    training = beside(program, ".pdparams")
    if program.exists() and not parameters.exists() and training.exists():
        raise ArgumentError(
            f"cannot write {program}: it is the program of the checkpoint {training.name}, whose "
            "weights a loader would take for the new model's; choose another name or folder"
        )
    return [info] if (info := beside(program, ".pdiparams.info")).is_file() else []


def _save(
    exported: Export, program: Path, others: dict[Path, files.Writer], check: Check | None = None
) -> None:
    def stale() -> list[Path]:
        if is_modern(program):
            return _stale_beside(program, *others)
        return _stale_in_folder(program, {*others, program}, exported.description.stored)

    writers = others | {program: exported.write}
    files.save(writers, stale, check and (lambda drafts: check(drafts[-1], drafts[0])))


def _write_combined(exported: Export, file: BinaryIO) -> None:
    for name in exported.description.stored:
        streams.write_tensor(file, exported.arrays[name])


def program_file(path: PathLike) -> Path:
    """Where `save_combined` puts the program."""
    return as_path(path) if is_modern(path) else as_path(path) / _PROGRAM


def save_combined(exported: Export, path: PathLike, check: Check | None = None) -> None:
    """`__model__` and `__params__` in a folder, or a `.pdmodel` and its `.pdiparams`."""
    program = program_file(path)
    combined = beside(program, ".pdiparams") if is_modern(path) else program.with_name(_COMBINED)
    _save(exported, program, {combined: partial(_write_combined, exported)}, check)


def save_separately(exported: Export, folder: Path) -> None:
    """`__model__`, and a file for each stored variable."""
    if _PROGRAM in exported.arrays:
        raise ArgumentError(f"a weight named {_PROGRAM} cannot have a file of its own")
    _save(exported, folder / _PROGRAM, tensor_writers(folder, exported.arrays))


def tensor_writers(folder: Path, arrays: Mapping[str, Any]) -> dict[Path, files.Writer]:
    return {inside(folder, n): partial(streams.write_tensor, array=a) for n, a in arrays.items()}


def save_for_jit(exported: Export, folder: Path, info: Mapping[str, Any]) -> None:
    others: dict[Path, files.Writer] = {
        folder / JIT_VARIABLES: partial(_write_combined, exported),
        folder / JIT_INFO: partial(pickles.dump, info),
    }
    _save(exported, folder / _PROGRAM, others)
