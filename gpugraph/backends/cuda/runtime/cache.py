"""Compiled kernels on disk. The cache only ever saves time: any trouble with it means a rebuild."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

_FORMAT = "kernels-1"
_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path | None:
    """None for a user without a home folder."""
    if chosen := os.environ.get("GPUGRAPH_CACHE_DIR"):
        return Path(chosen) / _FORMAT
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpugraph", _FORMAT)
    except RuntimeError:
        return None


def _path(name: str, inputs: Sequence[str]) -> Path:
    if (root := folder()) is None:
        raise FileNotFoundError
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:32]
    return root / f"{name}-{key}"


def read(name: str, inputs: Sequence[str]) -> bytes:
    """What was written, or a KeyError. `inputs` is everything that it depends on."""
    with suppress(OSError):
        stored = _path(name, inputs).read_bytes()
        if hashlib.sha256(content := stored[_DIGEST_SIZE:]).digest() == stored[:_DIGEST_SIZE]:
            return content
    raise KeyError(name)


def write(name: str, inputs: Sequence[str], content: bytes) -> None:
    with suppress(OSError):
        _write_atomically(_path(name, inputs), hashlib.sha256(content).digest() + content)


def fetch(name: str, inputs: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """`build()`, or what it returned earlier."""
    with suppress(KeyError):
        return read(name, inputs)
    write(name, inputs, content := build())
    return content


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)
