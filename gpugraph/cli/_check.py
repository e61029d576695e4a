"""List each name of Paddle that a project uses and gpugraph lacks. Nothing is run."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpugraph.cli._terminal import say
from gpugraph.core.display import counted
from gpugraph.errors import MissingFileError
from gpugraph.fluid import _namespace
from gpugraph.formats.paddle.importers.node import ADAPTERS
from gpugraph.ops.declare import OPERATORS
from gpugraph.porting.modules import MISSING, lookup
from gpugraph.porting.uses import Use, uses_in
from gpugraph.static.operator import ACTIONS

EXAMPLES = """\
gpugraph check my_project/
gpugraph check train.py model.ipynb
"""

_SUFFIXES = (".py", ".ipynb")
#: A shell command or magic, with its continuation lines. IPython takes some without a sign.
_COMMAND = re.compile(
    r"^([ \t]*)(?:(?:\w+ *= *)?(?:!(?!=)|%%?[a-z])|(?:cd|cp|ls|mkdir|mv|pip|rm) +[^ =(])"
    r"(?:.*\\\n)*.*",
    re.MULTILINE,
)


def _files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise MissingFileError(f"{path} does not exist")
    if not path.is_dir():
        yield path
    for folder, children, names in os.walk(path):
        # Hidden folders and virtual environments are not the project's code.
        children[:] = sorted(
            c for c in children if c[0] != "." and not Path(folder, c, "pyvenv.cfg").exists()
        )
        yield from (Path(folder, n) for n in sorted(names) if n.lower().endswith(_SUFFIXES))


def _python_of(cell: str) -> str:
    """A cell without IPython's commands, line for line."""
    with contextlib.suppress(SyntaxError):
        ast.parse(cell)
        return cell

    def blanked(command: re.Match[str]) -> str:
        return command[1] + "pass" + "\n" * command[0].count("\n")

    return _COMMAND.sub(blanked, cell)


def _notebook(data: bytes) -> tuple[ast.Module, list[str], list[str]]:
    """The code cells as one module, where each of its lines came from, and the cells left out."""
    lines, places, skipped = [], [], []
    for number, cell in enumerate(json.loads(data)["cells"], 1):
        source = "".join(cell["source"])
        if cell["cell_type"] != "code" or re.match(r"%%(?!time|capture)", source):
            continue
        source = _python_of(source)
        try:
            ast.parse(source)
        except SyntaxError as error:
            skipped.append(f"cell {number}:{_not_python(error)}")
            continue
        for row, line in enumerate(source.split("\n"), 1):
            lines.append(line)
            places.append(f"cell {number}:{row}")
    return ast.parse("\n".join(lines)), places, skipped


def _not_python(error: SyntaxError) -> str:
    return f"{error.lineno or 1}: not checked, since it is not Python 3: {error.msg}"


def _problems(use: Use) -> Iterator[str]:
    if use.operator:
        if not any(use.path in known for known in (OPERATORS, ADAPTERS, ACTIONS)):
            yield f"the operator {use.path} is not in gpugraph"
        return
    found = lookup(use.path)
    if found is MISSING:
        yield f"{use.path} is not in gpugraph"
    elif why := _namespace.reason_for(found):
        yield f"{use.path} {why}"
    elif use.keywords and callable(found):
        for keyword in use.keywords:
            if not _namespace.takes(found, keyword):
                yield f"{use.path} has no argument {keyword!r}"


def _report(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            notebook = path.suffix.lower() == ".ipynb"
            tree, places, skipped = _notebook(data) if notebook else (ast.parse(data), [], [])
            uses = uses_in(tree)
    except SyntaxError as error:
        return [f"{path}:{_not_python(error)}"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        return [f"{path}:1: not checked, since it cannot be read: {error!r}"]
    found = sorted({(use.line, problem) for use in uses for problem in _problems(use)})
    lines = [f"{places[line - 1] if places else line}: {text}" for line, text in found]
    return [f"{path}:{line}" for line in skipped + lines]


def run(paths: Sequence[str]) -> int:
    files = [file for path in paths for file in _files(Path(path))]
    if not files:
        raise MissingFileError(f"there is no Python file or notebook in {', '.join(paths)}")
    lines = [line for file in files for line in _report(file)]
    for line in lines:
        say(line)
    say(f"{counted(len(lines), 'problem')} in {counted(len(files), 'file')}")
    return 1 if lines else 0
