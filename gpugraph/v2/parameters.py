"""`paddle.v2.parameters`: a network's weights by name, and the tar that holds them."""

from __future__ import annotations

import gzip
import io
import os
from collections.abc import Collection, Iterator
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.core import random
from gpugraph.errors import ArgumentTypeError, Error, FormatError, ShapeError, WeightsError
from gpugraph.formats import archives, files
from gpugraph.formats.files import PathLike, printable
from gpugraph.formats.v2 import containers, records, tars
from gpugraph.formats.v2.config import shape_of
from gpugraph.v2.topology import Layers, Topology

__all__ = ["Parameters", "create"]

File = IO[bytes] | PathLike


class _UnknownName(Error, KeyError, ValueError):
    """v2 raises ValueError for a parameter that it lacks, and a dict KeyError."""

    __str__ = Exception.__str__


def _binary(file: IO[bytes], method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise ArgumentTypeError(f"expected a file opened in binary mode, got {type(file).__name__}")
    return file


def _name(file: IO[bytes]) -> object:
    return getattr(file, "name", None) or "the file"


def _stored_in(f: File) -> dict[str, tars.Stored]:
    if not isinstance(f, str | os.PathLike):
        return tars.read(_binary(f, "read"), _name(f))
    path = files.existing(f)
    if path.is_file() and files.head(path, 4) != b"PK\x03\x04":
        with files.reading(path) as reader:
            return tars.read(reader.file, path)
    with archives.located(path) as found:
        if not (found.is_dir() and (stored := containers.unpacked_tar(found))):
            raise FormatError(f"{path} holds no v2 parameters with their {tars.SUFFIX} files")
        return stored


class Parameters:
    """Float32 matrices by name. `create` and `from_tar` make one."""

    def __init__(self) -> None:
        self._stored: dict[str, tars.Stored] = {}

    def _entry(self, name: str) -> tars.Stored:
        if name not in self._stored:
            raise _UnknownName(f"there is no parameter {name!r}")
        return self._stored[name]

    def keys(self) -> list[str]:
        """The names, in order."""
        return list(self._stored)

    names = keys

    def has_key(self, key: str) -> bool:
        """Whether there is a parameter of this name."""
        return key in self._stored

    __contains__ = has_key

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def get_shape(self, key: str) -> tuple[int, ...]:
        """A convolution's filter and a batch norm's scale count as one row."""
        return self._entry(key).values.shape

    def get(self, parameter_name: str) -> NDArray[Any]:
        """The array itself, not a copy."""
        return self._entry(parameter_name).values

    __getitem__ = get

    def set(self, parameter_name: str, value: NDArray[Any]) -> None:
        """Replace the values by a copy of an array of the same shape."""
        config, old = self._entry(parameter_name)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
            raise ArgumentTypeError(f"{parameter_name}: expected a NumPy array of real numbers")
        if value.shape != old.shape:
            raise ShapeError(
                f"{parameter_name}: expected shape {list(old.shape)}, got {list(value.shape)}"
            )
        self._stored[parameter_name] = tars.Stored(config, value.astype(np.float32))

    __setitem__ = set

    def serialize(self, name: str, f: IO[bytes]) -> None:
        """Write one parameter's record to a binary file."""
        records.write(_binary(f, "write"), self.get(name))

    def deserialize(self, name: str, f: IO[bytes]) -> None:
        """Set one parameter from a binary file that holds its record."""
        reader = files.Reader(io.BytesIO(_binary(f, "read").read()), _name(f))
        values = records.read(reader, name, self.get_shape(name))
        reader.finish()
        self.set(name, values)

    def to_tar(self, f: File) -> None:
        """Write to a binary file, or to a path, which is compressed if it ends in `gz`."""
        if not isinstance(f, str | os.PathLike):
            tars.write(_binary(f, "write"), self._stored.values())
            return
        with files.writing(f) as (file,):
            if os.fspath(f).lower().endswith((".gz", ".tgz")):
                with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed:
                    tars.write(cast(IO[bytes], packed), self._stored.values())
            else:
                tars.write(file, self._stored.values())

    @staticmethod
    def from_tar(f: File) -> Parameters:
        """Read a tar, compressed or not, from a binary file or a path."""
        parameters = Parameters()
        for name, (config, values) in _stored_in(f).items():
            parameters._stored[name] = tars.Stored(config, values.astype(np.float32, copy=False))
        return parameters

    def init_from_tar(self, f: File, exclude_params: Collection[str] = ()) -> None:
        """Take the parameters that a tar has too, except those named. A misfit changes nothing."""
        other = Parameters.from_tar(f)
        if other and not any(name in self for name in other):
            raise WeightsError(
                f"the tar has none of these parameters, only {files.listed(other)}; if the numbers "
                "in the names differ, call reset_parser() before describing the network"
            )
        shared = [name for name in other if name in self and name not in exclude_params]
        if problems := [
            f"\n  {printable(n)}: is {list(other.get_shape(n))}, expected {list(self.get_shape(n))}"
            for n in shared
            if other.get_shape(n) != self.get_shape(n)
        ]:
            raise WeightsError("the tar does not fit these parameters:" + "".join(problems))
        for name in shared:
            self.set(name, other[name])


def create(layers: Layers) -> Parameters:
    """The parameters of a network, with the initial values that its attributes ask for."""
    topology, parameters = Topology(layers), Parameters()
    for config in topology.proto().parameters:
        rng, shape = np.random.default_rng(random.next_key(None)), shape_of(config, "the network")
        draws = rng.uniform(-1, 1, shape) if config.initial_strategy else rng.standard_normal(shape)
        values = config.initial_mean + config.initial_std * draws
        parameters._stored[config.name] = tars.Stored(config, values.astype(np.float32))
    for layer in topology._used.values():
        for name, initializer in layer._initializers.items():
            parameters.set(name, initializer(name))
    return parameters
