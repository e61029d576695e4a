"""Has Graphviz lay out a drawing, and writes the picture."""

from __future__ import annotations

import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from gpugraph.cli._paths import require_other
from gpugraph.errors import ArgumentError, Error
from gpugraph.formats.files import as_path, head, writing

_SUFFIXES = (".svg", ".png", ".pdf", ".dot")


class Picture:
    """The file that `--graph` names, checked before any work is done."""

    def __init__(self, given: str, source: str) -> None:
        self._asked = self.path = as_path(given)
        if self.path.suffix.lower() not in _SUFFIXES:
            raise ArgumentError(f"cannot draw {given}: end the name in {', '.join(_SUFFIXES)}")
        self._dot = shutil.which("dot")
        if self._dot is None and self.path.suffix.lower() != ".dot":
            self.path = self.path.with_suffix(".dot")
            if self.path.is_file() and not head(self.path).startswith(b"digraph model {"):
                raise ArgumentError(
                    f"cannot draw {given}: Graphviz's dot was not found, and the text that would "
                    f"be written instead would replace {self.path}"
                )
        require_other(source, str(self.path))

    def _rendered(self, source: bytes) -> bytes:
        kind = self.path.suffix.lower()[1:]
        if kind == "dot" or self._dot is None:
            return source
        done = subprocess.run([self._dot, f"-T{kind}"], input=source, capture_output=True)
        said = done.stderr.decode(errors="replace").strip()[:500]
        if done.returncode or not done.stdout:
            raise Error(
                f"Graphviz could not draw {self.path} ({said or f'status {done.returncode}'}); "
                "a name that ends in .dot needs no layout"
            )
        if "too large" in said:
            warnings.warn(f"{self.path} is scaled down to fit a bitmap; try .svg", stacklevel=1)
        return done.stdout

    @contextmanager
    def saving(self, source: str) -> Iterator[None]:
        """The picture of some DOT text takes its place if the block ends without an error."""
        data = self._rendered(source.encode())
        with writing(self.path) as (file,):
            file.write(data)
            yield
        if self.path != self._asked:
            warnings.warn(
                f"Graphviz's dot was not found, so {self.path} was written in place of "
                f"{self._asked}; install Graphviz, as with `apt install graphviz`",
                stacklevel=1,
            )
