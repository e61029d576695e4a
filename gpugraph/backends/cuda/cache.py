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


def fetch(
    name: str, inputs: Sequence[str], build: Callable[[], bytes], afresh: bool = False
) -> bytes:
    """`build()`, or what it returned earlier. `inputs` is everything that the result depends on."""
    if (root := folder()) is None:
        return build()
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:32]
    path = root / f"{name}-{key}"
    with suppress(OSError):
        stored = b"" if afresh else path.read_bytes()
        if hashlib.sha256(content := stored[_DIGEST_SIZE:]).digest() == stored[:_DIGEST_SIZE]:
            return content
    content = build()
    with suppress(OSError):
        _write_atomically(path, hashlib.sha256(content).digest() + content)
    return content


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)
