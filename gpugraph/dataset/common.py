"""The cache of data sets, which is Paddle's own."""

from __future__ import annotations

import glob
import hashlib
import http.client
import os
import pickle
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from gpugraph.errors import ArgumentTypeError, DatasetError
from gpugraph.formats.files import PathLike, writing
from gpugraph.formats.weights import pickles
from gpugraph.reader._threads import Reader

__all__ = ["DATA_HOME", "cluster_files_reader", "download", "md5file", "split"]

DATA_HOME = os.path.expanduser("~/.cache/paddle/dataset")

#: Seconds that a server may stay silent.
_TIMEOUT = 20.0
_ATTEMPTS = 3
_CHUNK = 1 << 20


def md5file(fname: PathLike) -> str:
    """The MD5 checksum of a file, in hexadecimal."""
    digest = hashlib.md5(usedforsecurity=False)
    with open(fname, "rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _fetch(url: str, path: str, md5sum: str) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=_TIMEOUT) as response, writing(path) as (file,):
        size, name = getattr(response, "length", None), os.path.basename(path)
        with tqdm(desc=name, total=size, unit="B", unit_scale=True, disable=None) as bar:
            while chunk := response.read(_CHUNK):
                file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
        if digest.hexdigest() != md5sum:
            raise ValueError(f"what arrived has the checksum {digest.hexdigest()}")


def download(url: str, module_name: str, md5sum: str, save_name: str | None = None) -> str:
    """The path of a file in the cache, which is fetched unless it is there with this checksum."""
    path = os.path.join(DATA_HOME, module_name, save_name or url.rpartition("/")[2])
    found = md5file(path) if os.path.isfile(path) else None
    if found is not None and found == md5sum:
        return path
    for _ in range(_ATTEMPTS):
        try:
            _fetch(url, path, md5sum)
            return path
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if type(error) is urllib.error.URLError else error
        if isinstance(cause, TimeoutError):
            break
    present = f" The file that is there now has the checksum {found}." if found else ""
    raise DatasetError(
        f"cannot download {url} ({cause}). Fetch it some other way and save it as {path}; "
        f"its MD5 checksum must be {md5sum}.{present}"
    )


def _dump(samples: list[Any], file: Any) -> None:
    pickle.dump(samples, file, 4)


def _load(file: Any) -> Any:
    return pickles.loads(file.read(), file.name)


def split(
    reader: Reader, line_count: int, suffix: str = "%05d.pickle", dumper: Callable[..., Any] = _dump
) -> None:
    """Write the samples to numbered files of `line_count`; as in Paddle the first has one more."""
    if not callable(dumper):
        raise ArgumentTypeError("dumper must be a function of (samples, file)")

    def parts() -> Iterator[list[Any]]:
        held = []
        for position, sample in enumerate(reader()):
            held.append(sample)
            if position and position % line_count == 0:
                yield held
                held = []
        if held:
            yield held

    for number, part in enumerate(parts()):
        with open(suffix % number, "wb" if dumper in (_dump, pickle.dump) else "w") as file:
            dumper(part, file)


def cluster_files_reader(
    files_pattern: str, trainer_count: int, trainer_id: int, loader: Callable[..., Any] = _load
) -> Reader:
    """A reader of one trainer's share of the files of `split`. By default it loads only data."""
    if not callable(loader):
        raise ArgumentTypeError("loader must be a function of a file")

    def reader() -> Iterator[Any]:
        for path in sorted(glob.glob(files_pattern))[trainer_id::trainer_count]:
            with open(path, "rb" if loader in (_load, pickle.load) else "r") as file:
                yield from loader(file)

    return reader
