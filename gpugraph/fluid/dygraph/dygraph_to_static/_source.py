"""Finds the source of a function, and compiles its rewritten form over the same closure."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from gpugraph.fluid.dygraph.dygraph_to_static._rewriting import RUNTIME, can_rewrite, rewritten

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_ours(module: str) -> bool:
    """Whether it is a part of gpugraph that knows static graphs. Models are written as users'."""
    return module.startswith("gpugraph.") and not module.startswith("gpugraph.models.")


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether the module with these globals is neither gpugraph, NumPy nor Python's own."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__") or ""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (is_ours(name) or is_standard or name.partition(".")[0] in ("numpy", "builtins"))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """It and those of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _fingerprint(code: CodeType) -> list[Any]:
    """What an edit of the source would change, and the way of compiling it would not."""
    kinds = "BINARY", "COMPARE", "INPLACE", "UNARY", "LOAD_CONST", "LOAD_SMALL", "LOAD_FAST"
    steps = [step for x in codes_in(code) for step in dis.get_instructions(x)]
    return [(x.co_names, x.co_varnames) for x in codes_in(code)] + [
        (step.opname, step.argrepr)
        for step in steps
        if step.opname.startswith(kinds) and not re.search("<(code|locals)", step.argrepr)
    ]


@functools.lru_cache(maxsize=8)
def _definitions(source: str) -> dict[int, list[tuple[Any, str]]]:
    """By their first lines, the functions and the names of the classes around them."""
    found: dict[int, list[tuple[Any, str]]] = {}

    def visit(node: ast.AST, owner: str) -> None:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append((node, owner))
        for child in ast.iter_child_nodes(node):
            visit(child, node.name if isinstance(node, ast.ClassDef) else owner)

    try:
        visit(ast.parse(source), "_")
    except SyntaxError:
        return {}
    return found


def _compiled(node: ast.FunctionDef | ast.Lambda, owner: str, like: CodeType) -> CodeType:
    """Inside a class, which mangles private names, and a function that has its free variables."""
    free = ", ".join(sorted({*like.co_freevars, RUNTIME} - {"__class__"}))
    tree: Any = ast.parse(f"def outer({free}):\n class {owner}: pass")
    if owner not in like.co_freevars:  # or the function would find this class by that name
        tree.body[0].body.insert(0, ast.Global([owner]))
    tree.body[0].body[-1].body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.fix_missing_locations(tree), like.co_filename, "exec", flags, True)
    name = getattr(node, "name", "<lambda>")
    return next(x for x in list(codes_in(module))[3:] if x.co_name == name)


@functools.lru_cache(maxsize=1024)
def _conversion(code: CodeType, file: str) -> tuple[ast.FunctionDef, CodeType] | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # those of the compiler were given at import
        linecache.checkcache(file)
        source = "".join(linecache.getlines(file))
        for found, owner in _definitions(source).get(code.co_firstlineno, ()):
            node = copy.deepcopy(found)
            node.decorator_list = node.args.defaults = []
            node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
            # This tells the lambdas of one line apart, and notices a file edited since its import.
            if can_rewrite(node) and _fingerprint(_compiled(node, owner, code)) == _fingerprint(
                code
            ):
                tree = rewritten(node)
                return tree, _compiled(tree, owner, code).replace(co_name=code.co_name)
    return None


def rewritten_source(function: FunctionType) -> str | None:
    found = _conversion(function.__code__, function.__code__.co_filename)
    return found and ast.unparse(found[0])


def rebuilt(function: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    """`function` with other code, or with other cells for some of its free variables."""
    own = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(
        map(({"__class__": CellType()} | dict(own) | cells).__getitem__, code.co_freevars)
    )
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def converted(function: FunctionType, runtime: ModuleType) -> FunctionType:
    """The function itself if it cannot be rewritten, and then a tensor as a condition raises."""
    code = function.__code__
    if RUNTIME in code.co_freevars or (found := _conversion(code, code.co_filename)) is None:
        return function
    return rebuilt(function, found[1], {RUNTIME: CellType(runtime)})
