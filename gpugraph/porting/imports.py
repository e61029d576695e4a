"""Finds the files of a project that a script imports, directly or through others."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class Imports(NamedTuple):
    """What one file asks for."""

    #: Each module's number of leading dots, and its dotted name. Some may be no modules.
    modules: tuple[tuple[int, str], ...] = ()
    #: The folders that it may add to `sys.path`.
    folders: tuple[Path, ...] = ()
    #: Whether it tests `__name__ == "__main__"`.
    is_script: bool = False


def _texts(node: ast.AST) -> list[str]:
    constants = (x for x in ast.walk(node) if isinstance(x, ast.Constant))
    ordered = sorted(constants, key=lambda x: (x.lineno, x.col_offset))
    return [x.value for x in ordered if isinstance(x.value, str) and "\0" not in x.value]


def imports_in(tree: ast.Module, file: Path) -> Imports:
    modules, folders, is_script = [], [], False
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
        elif isinstance(node, ast.Compare) and getattr(node.left, "id", "") == "__name__":
            is_script = True
        elif isinstance(node, ast.Call) and node.args:
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__"):
                modules += [(0, text) for text in _texts(node.args[0])[:1]]
            elif called in ("append", "insert") and ast.unparse(node.func).startswith("sys.path."):
                # A computed folder is nearly always one of those above.
                parts = [text.lstrip("/") for text in _texts(node)]
                above = file.parents[1:3] if not isinstance(node.args[-1], ast.Constant) else ()
                folders += [file.parent.joinpath(*parts), *above]
    return Imports(tuple(modules), tuple(folders), is_script)


def _files_of(folder: Path, module: str) -> tuple[Path, ...]:
    """The packages on the way to a module, and the module, as far as they exist."""
    found = []
    for part in filter(None, module.split(".")):
        folder /= part
        candidates = folder / "__init__.py", Path(f"{folder}.py")
        found += [file for file in candidates if os.path.isfile(file)][:1]
        if not os.path.isdir(folder):
            break
    return tuple(file.resolve() for file in found)


def _search_path(script: Path) -> Iterator[Path]:
    """Its folder, and those from which `python -m` could run it."""
    yield (folder := script.parent)
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        yield (folder := folder.parent)
    if Path.cwd() in script.parents:
        yield Path.cwd()


def reached_from(script: Path, imports_of: Callable[[Path], Imports]) -> list[Path]:
    """A script and the files that it may import, in any branch. All paths are resolved."""
    search, files = list(_search_path(script)), {script: None}
    waiting = [script]
    while waiting:
        asked = imports_of(file := waiting.pop())
        search += [folder for folder in asked.folders if folder not in search]
        for level, module in asked.modules:
            if level:
                package = file.parents[min(level, len(file.parents)) - 1]
                found = _files_of(package, "__init__") + _files_of(package, module)
            elif module.partition(".")[0] == "paddle":
                continue
            else:
                found = next(filter(None, (_files_of(folder, module) for folder in search)), ())
            waiting += [path for path in found if path not in files]
            files.update(dict.fromkeys(found))
    return list(files)
