"""A merged model: the length of a ModelConfig, the message, then a record for each parameter."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, DTypeError, FormatError, ShapeError
from gpugraph.formats.files import head, printable, reading
from gpugraph.formats.paddle import importers
from gpugraph.formats.v2 import records
from gpugraph.formats.v2.config import V2, shape_of
from gpugraph.formats.v2.translation import translate
from gpugraph.graph.program import Program

#: A ModelConfig opens with its type: nn, recurrent_nn or multi_nn. v2's C++ merger wraps it in a
#: TrainerConfig, whose first field it is.
_OPENING = re.compile(rb"(\n[\x80-\xff]{0,4}[\x00-\x7f])?\n[\x02-\x20][a-z_]*nn")


def is_merged(path: Path) -> bool:
    return path.is_file() and _OPENING.match(head(path, 64), 8) is not None


def read(path: Path) -> tuple[Any, dict[str, NDArray[Any]]]:
    """The ModelConfig and the parameters."""
    with reading(path) as reader:
        (length,) = reader.unpack("q", "the length of the configuration")
        data = reader.take(length, "the configuration")
        opening = _OPENING.match(data)
        if opening and opening[1]:
            model = V2.parse("TrainerConfig", data, path).model_config
        else:
            model = V2.parse("ModelConfig", data, path)
        # MKL-DNN's own layers may state their weights' shapes either way round.
        plain = not any(layer.type.startswith("mkldnn") for layer in model.layers)
        arrays = {}
        for config in model.parameters:
            if config.name in arrays:
                raise reader.error(f"the parameter {printable(config.name)} comes twice")
            arrays[config.name] = records.read(reader, config.name, shape_of(config, path), plain)
        reader.finish()
    return model, arrays


def write(file: IO[bytes], model: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
    data = model.SerializeToString()
    file.write(struct.pack("<q", len(data)) + data)
    for config in model.parameters:
        records.write(file, arrays[config.name])


def load(path: Path) -> Program | None:
    """The model as a Program, or None if `path` is not a merged model."""
    if not is_merged(path):
        return None
    description, weights = translate(*read(path), path)
    try:
        return importers.build(description, weights)
    except (ArgumentError, DTypeError, ShapeError) as error:
        raise FormatError(f"{path}: {error}") from error
