"""List each name of Paddle that a project uses and gpugraph lacks. Nothing is run."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpugraph.cli._terminal import say, table
from gpugraph.core.display import counted
from gpugraph.errors import MissingFileError
from gpugraph.fluid import _namespace
from gpugraph.formats.files import listed
from gpugraph.formats.paddle.importers.node import ADAPTERS
from gpugraph.ops.declare import OPERATORS
from gpugraph.porting.imports import Imports, imports_in, reached_from
from gpugraph.porting.modules import lookup
from gpugraph.porting.uses import Use, uses_in
from gpugraph.static.operator import ACTIONS

EXAMPLES = """\
gpugraph check my_project/
gpugraph check train.py model.ipynb

A script is checked with the files that it imports.
"""

_PADDLE_2 = "belongs to Paddle 2"
#: The packages of Paddle 2 and 3, and the names at their top that most programs use.
_PADDLE_2_NAMES = """
    DataParallel Model ParamAttr Tensor amp arange argmax audio autograd base callbacks cast concat
    create_parameter device distribution fft float32 framework full get_default_dtype hub int64 io
    jit linalg load matmul mean metric nn no_grad ones onnx optimizer rand randn regularizer reshape
    save seed shape signal sparse split squeeze stack static sum summary tensor text to_tensor
    transpose unsqueeze vision zeros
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


class _Problem(NamedTuple):
    #: The line, or the cell and its line.
    where: str
    text: str
    cause: str
    #: What the summary lists under the cause.
    name: str


class _Report(NamedTuple):
    problems: list[_Problem]
    imports: Imports = Imports()
    uses_of_fluid: int = 0


def _findings(use: Use) -> Iterator[tuple[str, str, str]]:
    """The text, cause and name of each problem."""
    name = use.path
    if use.operator:
        if not any(name in known for known in (OPERATORS, ADAPTERS, ACTIONS)):
            yield f"the operator {name} is not in gpugraph", "is an unknown operator", name
        return
    found = lookup(name)
    if found is _namespace.MISSING:
        is_later = name.split(".")[1] in _PADDLE_2_NAMES.split()
        yield f"{name} is not in gpugraph", _PADDLE_2 if is_later else "is not in gpugraph", name
    elif why := _namespace.reason_for(found):
        yield f"{name} {why}", re.split(r", which|:", why)[0], name
    elif use.keywords and callable(found):
        for keyword in use.keywords:
            if not _namespace.takes(found, keyword):
                text = f"{name} has no argument {keyword!r}"
                yield text, "is an unknown argument", f"{name}({keyword}=)"


def _unchecked(path: Path, finding: str) -> _Problem:
    where, _, text = finding.partition(": ")
    return _Problem(where, text, "was not checked", path.name)


def _report(path: Path) -> _Report:
    try:
        data = path.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            notebook = path.suffix.lower() == ".ipynb"
            tree, places, skipped = _notebook(data) if notebook else (ast.parse(data), [], [])
            uses, imports = uses_in(tree), imports_in(tree, path)
    except SyntaxError as error:
        return _Report([_unchecked(path, _not_python(error))])
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        return _Report([_unchecked(path, f"1: not checked, since it cannot be read: {error!r}")])
    found = sorted({(use.line, finding) for use in uses for finding in _findings(use)})
    problems = [_unchecked(path, text) for text in skipped]
    problems += [_Problem(places[n - 1] if places else str(n), *finding) for n, finding in found]
    lines = {use.line for use in uses if use.path.startswith("paddle.fluid")}
    return _Report(problems, imports._replace(is_script=imports.is_script or notebook), len(lines))


def _paddle_2_verdict(reports: Sequence[_Report]) -> str | None:
    """One line, for code that uses Paddle 2's names more than fluid's."""
    names = [p.name for report in reports for p in report.problems if p.cause == _PADDLE_2]
    if len(names) <= sum(report.uses_of_fluid for report in reports):
        return None
    commonest = Counter(".".join(name.split(".")[:2]) for name in names).most_common(3)
    return (
        f"This code is written for Paddle 2 ({', '.join(name for name, _ in commonest)}): gpugraph "
        "runs Paddle 1.x code, and the models that Paddle 2 exports; --all lists each use"
    )


def _summarize(problems: Sequence[_Problem]) -> None:
    """Each cause, the commonest first, with its commonest names."""
    for cause, count in Counter(problem.cause for problem in problems).most_common():
        names = Counter(p.name.removeprefix("paddle.") for p in problems if p.cause == cause)
        say(f"{count:6}  {cause}: {listed((name for name, _ in names.most_common()), 3)}")


def run(paths: Sequence[str], everything: bool) -> int:
    shown = {file.resolve(): file for path in paths for file in _files(Path(path))}
    if not shown:
        raise MissingFileError(f"there is no Python file or notebook in {', '.join(paths)}")
    report = functools.cache(_report)
    named = [Path(path).resolve() for path in paths if not Path(path).is_dir()]
    scripts = named or [file for file in shown if report(file).imports.is_script]
    reached = {file: reached_from(file, lambda x: report(x).imports) for file in scripts}
    imported = dict.fromkeys(file for files in reached.values() for file in files)
    shown |= {file: Path(os.path.relpath(file)) for file in imported if file not in shown}
    if not everything and (verdict := _paddle_2_verdict(list(map(report, shown)))):
        say(verdict)
        return 1

    def problems_in(files: Iterable[Path]) -> list[_Problem]:
        return [problem for file in files for problem in report(file).problems]

    spare = [file for file in shown if scripts and file not in imported]
    for file in [file for file in shown if not scripts or file in imported] + spare:
        for problem in report(file).problems:
            note = " (no script imports this file)" if scripts and file not in imported else ""
            say(f"{shown[file]}:{problem.where}: {problem.text}{note}")
    problems = problems_in(shown)
    if problems and scripts and len(shown) > 1:
        rows = [(str(shown[s]), len(used), len(problems_in(used))) for s, used in reached.items()]
        rows += [("(never imported)", len(spare), len(problems_in(spare)))] if spare else []
        table(("Script, with what it imports", "Files", "Problems"), rows)
    if problems:
        say()
    say(f"{counted(len(problems), 'problem')} in {counted(len(shown), 'file')}")
    _summarize(problems)
    return 1 if problems else 0
