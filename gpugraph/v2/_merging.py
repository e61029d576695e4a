"""Joins a network and its parameters into one file, and loads such a file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, FormatError, WeightsError
from gpugraph.formats import archives, files
from gpugraph.formats.files import PathLike, printable
from gpugraph.formats.v2 import containers, merged
from gpugraph.formats.v2.config import shape_of
from gpugraph.graph.program import Program
from gpugraph.v2._output import several
from gpugraph.v2.parameters import Parameters
from gpugraph.v2.topology import Layers, Topology


def _arrays(path: Path) -> tuple[dict[str, NDArray[Any]], set[str]]:
    """The parameters in a tar or a trainer's folder, and the names of those with a stated shape."""
    if path.is_dir():
        with archives.located(path) as folder:
            bare = [] if containers.unpacked_tar(folder) else containers.record_files(folder)
            if bare:
                return {file.name: containers.read_record(file) for file in bare}, set()
    stored = Parameters.from_tar(path)._stored
    shaped = {name for name, (config, _) in stored.items() if config.dims}
    return {name: values for name, (_, values) in stored.items()}, shaped


def _fitting(configs: Sequence[Any], path: Path) -> dict[str, NDArray[Any]]:
    arrays, shaped = _arrays(path)
    problems = []
    for config in configs:
        name, shape = config.name, shape_of(config, "the network")
        if name not in arrays:
            problems.append(f"{name}: missing")
            continue
        found = arrays[name]
        # Only a matrix can be the wrong way round; a row is as good as a column.
        matrix = name in shaped and config.dims and (min(shape) > 1 or min(found.shape) > 1)
        if found.size != config.size or (matrix and found.shape != shape):
            problems.append(f"{name}: is {list(found.shape)}, but the network needs {list(shape)}")
    if problems:
        unused = sorted(set(arrays) - {config.name for config in configs})
        if unused and any(config.name not in arrays for config in configs):
            problems.append(
                f"it also has {', '.join(unused)}; if the numbers in these names differ, "
                "call reset_parser() before describing the network"
            )
        lines = "".join(f"\n  {printable(problem)}" for problem in problems)
        raise WeightsError(f"{path} does not fit the network:{lines}")
    return arrays


def merge_v2_model(net: Layers, param_file: PathLike, output_file: PathLike) -> None:
    """Write the network that ends in `net`, and the parameters that it needs, to one file.

    `param_file` is a parameter tar, compressed or not, or a folder of records. If anything fails,
    an earlier `output_file` is left as it was.
    """
    model = Topology(several("net", net)).proto()
    source, target = files.existing(param_file), files.as_path(output_file)
    if target.exists() and target.samefile(source):
        raise ArgumentError(f"the merged model would replace its parameters, {source}")
    arrays = _fitting(model.parameters, source)
    with files.writing(target) as (file,):
        merged.write(file, model, arrays)
    print(f"Generate {output_file} success!")


def load_merged_model(path: PathLike) -> Program:
    """A merged model as a Program. Its feeds and fetches are matrices, named after their layers."""
    with archives.located(path) as found:
        candidates = files.entries(found) if found.is_dir() else [found]
        models = [file for file in candidates if merged.is_merged(file)]
        program = merged.load(models[0]) if len(models) == 1 else None
        if program is not None:
            return program
        if found.is_dir():
            raise FormatError(f"{found} holds {len(models)} merged v2 models, expected one")
        files.refuse_placeholder(found)
        raise FormatError(f"{found} is not a merged v2 model")
