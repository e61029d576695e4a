"""Finds a model's program and parameter files by their content, and loads them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gpugraph.core.dtypes import numpy_dtype
from gpugraph.errors import Error, FormatError, MissingFileError, WeightsError
from gpugraph.formats.archives import located
from gpugraph.formats.files import (
    PathLike,
    as_path,
    beside,
    entries,
    existing,
    head,
    inside,
    listed,
    printable,
    reading,
    refuse_foreign,
    refuse_placeholder,
    suffix_of,
    suffixed,
)
from gpugraph.formats.paddle import program_desc
from gpugraph.formats.paddle.description import Description
from gpugraph.formats.paddle.quantised_weights import QuantisedWeights
from gpugraph.formats.weights import checkpoints, streams
from gpugraph.formats.weights.streams import TensorInfo
from gpugraph.graph.fetches import checked_names, require_variables, with_fetches
from gpugraph.graph.program import Program, Var

#: No protobuf message is larger.
_LARGEST_PROGRAM = 2**31
_USUAL_PARAMETER_FILES = ("__params__", "__variables__", "params")


def is_pir(start: bytes) -> bool:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return text.startswith(b"{") and (b'"base_code"' in text or b'"regions"' in text)


def _is_program(path: Path) -> bool:
    start = head(path) if path.is_file() else b""
    # A 1.6 checkpoint starts with 256 stray bytes, which may look like anything.
    return (program_desc.recognises(start) or is_pir(start)) and start[256:260] != b"TNUM"


def _is_named_as_program(path: Path) -> bool:
    named = path.name == "__model__" or suffix_of(path) == ".pdmodel"
    paired = suffix_of(path) == ".json" and beside(path, ".pdiparams").is_file()
    return path.is_file() and (named or paired)


def _is_backup(path: Path, programs: Sequence[Path]) -> bool:
    """Such as `__model__.bak` or `__model__~`, beside `__model__`."""
    named = [p.name for p in programs if _is_named_as_program(p)]
    starts = tuple(name + mark for name in named for mark in ".~")
    return path.name not in named and path.name.startswith(starts)


def _is_pickle(path: Path) -> bool:
    return path.is_file() and head(path, 1) == b"\x80"


def programs_in(folder: Path, stem: str | None = None) -> list[Path]:
    """A damaged file under a program's name counts if there is no other, so that it is reported."""
    files = [path for path in entries(folder) if stem in (None, path.stem)]
    return [p for p in files if _is_program(p)] or [p for p in files if _is_named_as_program(p)]


def mismatch(var: Var, shape: tuple[int, ...], dtype: Any) -> str | None:
    """Why a tensor cannot be the value of a stored variable, if it cannot."""
    name, wanted = printable(var.name), numpy_dtype(var.dtype)
    # Paddle's generations disagree on whether a scalar has an axis.
    scalars = math.prod(shape) == 1 and var.shape in ((), (1,)) and len(shape) < 2
    if not scalars and (
        len(shape) != len(var.shape)
        or any(n not in (-1, m) for n, m in zip(var.shape, shape, strict=True))
    ):
        return f"{name} has shape {list(shape)}, expected {list(var.shape)}"
    if dtype != wanted:
        return f"{name} is {dtype}, expected {wanted}"
    return None


class ModelFiles:
    """A program file. Its parameters are looked for only when they are asked for."""

    def __init__(self, model: Path, parameters: Path | None = None) -> None:
        self.model, self._given = model, parameters
        with reading(model) as reader:
            self._read_from = os.fstat(reader.file.fileno())
            if reader.size >= _LARGEST_PROGRAM:
                raise reader.error("the file is too large to be a program")
            data = reader.take(reader.size, "the program")
        #: The program as written, and as it runs. They differ for a training program.
        self.description: Description
        self.runnable: Description
        if is_pir(data[:512]) or (
            suffix_of(model) == ".json" and not program_desc.recognises(data)
        ):
            from gpugraph.formats.paddle.importers import pir

            self.description = self.runnable = pir.parse(data, model)
        else:
            self.description = self.runnable = program_desc.parse(data, model)
            if not self.description.fetches:
                self.runnable = program_desc.parse(data, model, forward_only=True)

    @cached_property
    def parameters(self) -> Path:
        """The combined file, `fluid.save`'s pickle, or the folder with a file per variable."""
        folder, names = self.model.parent, self.runnable.stored
        # Paddle writes no such file for a model without weights.
        if self._given is not None and (names or self._given.exists()):
            return existing(self._given)
        if not names:
            return folder
        for suffix in (".pdiparams", ".pdparams") if self.model.suffix else ():
            if (paired := beside(self.model, suffix)).is_file():
                return paired
        present = [name for name in names if self._has_own_file(name)]
        others = [
            p for p in entries(folder) if p.is_file() and p.name not in {*names, self.model.name}
        ]
        usual = [
            p for p in others if p.name in _USUAL_PARAMETER_FILES or suffix_of(p) == ".pdiparams"
        ]
        candidates = [folder] * (present == names) + usual
        candidates = candidates or [p for p in others if streams.is_stream(p)]
        fitting = [path for path in candidates if len(candidates) == 1 or self._fits(path)]
        if len(fitting) > 1:
            raise FormatError(
                f"{folder} holds several sets of parameters for {self.model.name}; choose one with "
                f"params_filename: {listed(repr(str(p.relative_to(folder))) for p in fitting)}"
            )
        if present and present != names and not (usual or (fitting and self._fits(fitting[0]))):
            return folder  # which then names the files that it lacks
        if not candidates:
            for name in names:
                inside(folder, name)
            for path in others:
                if "param" in path.name:
                    refuse_placeholder(path)
            raise MissingFileError(
                f"{folder} holds no parameters for {self.model.name}, which needs {listed(names)}"
            )
        return (fitting or candidates)[0]

    @cached_property
    def _quantised(self) -> QuantisedWeights:
        return QuantisedWeights(self.description)

    def has_separate_files(self) -> bool:
        """Whether a file for each stored variable lies beside the program."""
        return all(map(self._has_own_file, self.runnable.stored))

    def separate_files(self) -> list[Path]:
        """Those of the stored variables' own files that lie beside the program."""
        return [self.model.parent / n for n in self.description.stored if self._has_own_file(n)]

    def _has_own_file(self, name: str) -> bool:
        try:
            return inside(self.model.parent, name).is_file()
        except (FormatError, OSError):
            return False  # in a combined file, any name is harmless

    def _fits(self, path: Path) -> bool:
        try:
            self._checked(path)
        except Error:
            return False
        return True

    def _unpickled(self, path: Path) -> dict[str, NDArray[Any]]:
        held = checkpoints.read(path)
        names = self.runnable.stored
        if missing := [name for name in names if not hasattr(held.get(name), "dtype")]:
            raise WeightsError(f"{path} lacks {listed(missing)}, which {self.model.name} needs")
        return {name: held[name] for name in names}

    def _files(self, folder: Path) -> dict[str, Path]:
        files = {name: inside(folder, name) for name in self.runnable.stored}
        if missing := [name for name in files if not os.path.isfile(files[name])]:
            raise MissingFileError(f"{folder} lacks the parameter files {listed(missing)}")
        return files

    def _checked(self, path: Path) -> dict[str, TensorInfo]:
        found = {}
        if path.is_dir():
            for name, file in self._files(path).items():
                with reading(file) as reader:
                    found[name] = streams.skip_tensor(reader)
                    reader.finish()
        elif _is_pickle(path):
            found = {n: TensorInfo(a.shape, a.dtype) for n, a in self._unpickled(path).items()}
        elif self.description.stored:
            with reading(path) as reader:
                for name in self.description.stored:
                    found[name] = streams.skip_tensor(reader, f"'{printable(name)}'")
                reader.finish()
        variables, stated = self.description.vars, self._quantised.as_stated
        problems = [mismatch(variables[n], *stated(n, t.shape, t.dtype)) for n, t in found.items()]
        if any(problems):
            lines = "\n  ".join(filter(None, problems))
            raise WeightsError(f"{path} does not fit {self.model.name}:\n  {lines}")
        return found

    def tensors(self) -> dict[str, TensorInfo]:
        """The stored tensors, checked against the program. Streams are read without their data."""
        return self._checked(self.parameters)

    def read(self) -> dict[str, NDArray[Any]]:
        arrays = self._arrays()
        then, now = self._read_from, existing(self.model).stat()
        if (then.st_ino, then.st_mtime_ns) != (now.st_ino, now.st_mtime_ns):
            raise FormatError(f"{self.model} was saved anew while it was read; load it again")
        return {name: self._quantised.restored(name, array) for name, array in arrays.items()}

    def _arrays(self) -> dict[str, NDArray[Any]]:
        path = self.parameters
        names = list(self._checked(path))
        if path.is_dir():
            return {name: streams.read_file(file) for name, file in self._files(path).items()}
        if _is_pickle(path):
            return self._unpickled(path)
        return streams.read_combined(path, names) if names else {}

    def program(self, fetch_names: Sequence[str] | None = None) -> Program:
        """Other outputs are chosen first, so what comes after them need not be supported."""
        from gpugraph.formats.paddle import importers

        runnable = self.runnable
        if fetch_names is not None:
            names = checked_names(fetch_names)
            if any(name.endswith(".imported") for name in names):  # ours, and not the file's
                return with_fetches(self.program(), names)
            require_variables(names, runnable.vars)
            runnable = runnable.with_fetches(names)
        if not runnable.fetches:
            raise FormatError(f"{self.model}: the program has no output")
        try:
            program = importers.build(runnable, None)
        except Error as error:
            error.about(self.model)
            raise
        return importers.with_weights(program, self.read(), copy=False)


def _owner(parameters: Path) -> ModelFiles | None:
    """The model beside a combined file, which alone knows the names of its tensors."""
    if suffix_of(parameters) != ".pdiparams" and not streams.is_stream(parameters):
        return None
    models = programs_in(parameters.parent)
    if suffix_of(parameters) == ".pdiparams" or parameters.name in _USUAL_PARAMETER_FILES:
        chosen = [p for p in models if p.stem == parameters.stem] or models
        if len(chosen) == 1 or (chosen and chosen[0].stem == parameters.stem):
            return ModelFiles(chosen[0], parameters)
    for model in models:
        with suppress(Error):
            files = ModelFiles(model, parameters)
            if parameters.name not in files.description.stored and files.tensors():
                return files
    return None


def find(
    path: PathLike, model_filename: PathLike | None = None, params_filename: PathLike | None = None
) -> ModelFiles | None:
    """The model that a folder, a program file or a combined parameter file belongs to."""
    found = existing(path)
    folder = found if found.is_dir() else found.parent
    parameters = None if params_filename is None else folder / as_path(params_filename)
    if model_filename is not None:
        return ModelFiles(existing(folder / as_path(model_filename)), parameters)
    if not found.is_dir():
        is_model = _is_program(found) or _is_named_as_program(found)
        return ModelFiles(found, parameters) if is_model else _owner(found)
    models = programs_in(folder)
    models = [p for p in models if not _is_backup(p, models)]
    if parameters is not None:
        models = [p for p in models if p.stem == parameters.stem] or models
    if len(models) > 1:
        raise FormatError(
            f"{folder} holds several programs: {listed(p.name for p in models)}; give the path "
            "of one, or model_filename"
        )
    return ModelFiles(models[0], parameters) if models else None


@contextmanager
def opened(path: PathLike) -> Iterator[Path]:
    """As `archives.located`, but also takes the prefix that Paddle 2 and 3 call a model's path."""
    given = as_path(path)
    names = [given, *(suffixed(given, suffix) for suffix in (".pdmodel", ".json"))]
    with located(next((name for name in names if name.exists()), given)) as found:
        yield found


def no_program(path: Path) -> FormatError:
    for file in entries(path) if path.is_dir() else [path]:
        if file.is_file() and (file == path or file.name.strip("_") == "model"):
            refuse_placeholder(file)
        elif file.is_file() and suffix_of(file) in (".nb", ".onnx"):
            refuse_foreign(file)
    verb = "holds no" if path.is_dir() else "is no"
    return FormatError(
        f"{path} {verb} Paddle program (__model__, .pdmodel or .json); weights alone can be read "
        "with read_weights"
    )


def load_program(
    path: PathLike,
    model_filename: PathLike | None = None,
    params_filename: PathLike | None = None,
    *,
    fetch_names: Sequence[str] | None = None,
) -> Program:
    """Load an inference model of any Paddle generation, from a folder, a file or an archive.

    Its files are recognised by content. Name them only where the folder holds several models.
    `fetch_names` chooses any of its variables as the outputs.
    """
    with opened(path) as found:
        files = find(found, model_filename, params_filename)
        if files is not None:
            return files.program(fetch_names)
        from gpugraph.formats.v2 import merged

        inner = entries(found) if found.is_dir() else [found]
        program = merged.load(inner[0]) if len(inner) == 1 and inner[0].is_file() else None
        if program is None:
            raise no_program(found)
        return with_fetches(program, fetch_names)


def _save(self: Program, path: PathLike) -> None:
    """Write Paddle 1.8's `__model__` and `__params__` into the folder `path`, making it if need be.

    A path that ends in `.pdmodel` gets Paddle 2's program, with a `.pdiparams` beside it.
    The model that was there is replaced whole, whatever its layout.
    Whatever the target cannot compute is listed in an error, and then nothing is written.
    """
    from gpugraph.formats.paddle import exporters, layouts

    layouts.save_combined(exporters.export(self, layouts.is_modern(path)), path)


Program.save = _save
