"""Finds the names of Paddle in a module's syntax tree, through its imports and aliases."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from gpugraph.fluid._namespace import module_for

#: What each variable stands for: a dotted name of Paddle, or None for anything else.
Names = ChainMap[str, str | None]
_SCOPES = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.Lambda,
    ast.ClassDef,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
)


class Use(NamedTuple):
    line: int
    #: A dotted name that starts with `paddle`, as `lookup` takes it, or the type of an operator.
    path: str
    keywords: tuple[str, ...] = ()
    operator: bool = False


def _is_paddle(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "paddle"


def _dotted(node: ast.AST, names: Names) -> str | None:
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value, names)):
        return f"{owner}.{node.attr}"
    if isinstance(node, ast.Call):
        match node:
            case ast.Call(ast.Name("getattr"), [holder, ast.Constant(str(name))]):
                return (owner := _dotted(holder, names)) and f"{owner}.{name}"
        return (called := _dotted(node.func, names)) and f"{called}()"
    return None


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a scope in order, with the scopes inside it but not their contents."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _own_nodes(child)


def _imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, str]]:
    """Each variable that is bound, what it stands for, and what is imported for it."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            root = alias.name.partition(".")[0]
            yield alias.asname or root, alias.name if alias.asname else root, alias.name
            continue
        module = "." * node.level + (node.module or "")
        if alias.name != "*":
            yield alias.asname or alias.name, f"{module}.{alias.name}", f"{module}.{alias.name}"
        elif _is_paddle(module):
            yield "*", module, module
            for name in getattr(module_for(module), "__all__", ()):
                yield name, f"{module}.{name}", module


def _bindings(nodes: list[ast.AST], outer: Names) -> Names:
    """A variable stands for a name of Paddle only if nothing else is ever assigned to it."""
    own: dict[str, str | None] = {}
    names = outer.new_child(own)
    aliases: dict[ast.AST, str | None] = {}

    def bind(variable: str, path: str | None) -> None:
        own[variable] = path if own.get(variable, path) == path else None

    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for variable, path, _ in _imported(node):
                own[variable] = path if _is_paddle(path) else None
        elif isinstance(node, ast.Assign):
            aliases.update(dict.fromkeys(node.targets, _dotted(node.value, names)))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bind(node.id, aliases.get(node))
        elif isinstance(node, ast.arg):
            bind(node.arg, None)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bind(node.name, None)
    return names


def _operator_type(call: ast.Call) -> str | None:
    if getattr(call.func, "attr", None) not in ("append_op", "trace_op"):
        return None
    given = [keyword.value for keyword in call.keywords if keyword.arg == "type"] + call.args
    text = getattr(given[0], "value", None) if given else None
    return text if isinstance(text, str) else None


def _uses(scope: ast.AST, outer: Names) -> Iterator[Use]:
    nodes = list(_own_nodes(scope))
    names = _bindings(nodes, outer)
    parts = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, _SCOPES):
            # Methods do not see the variables of their class.
            yield from _uses(node, outer if isinstance(scope, ast.ClassDef) else names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (Use(node.lineno, path) for *_, path in _imported(node) if _is_paddle(path))
        elif isinstance(node, ast.Call):
            if type := _operator_type(node):
                yield Use(node.lineno, type, operator=True)
            elif path := _dotted(node.func, names):
                yield Use(node.func.lineno, path, tuple(k.arg for k in node.keywords if k.arg))
            elif path := _dotted(node, names):
                yield Use(node.lineno, path)
        elif isinstance(node, ast.Name | ast.Attribute) and node not in parts:
            # Assigning an attribute needs only its owner.
            read = node if isinstance(node.ctx, ast.Load) else getattr(node, "value", None)
            if read is not None and (path := _dotted(read, names)):
                yield Use(node.lineno, path)


def uses_in(module: ast.Module) -> list[Use]:
    # A program may give an object attributes of its own.
    attributes = (x for x in ast.walk(module) if isinstance(x, ast.Attribute))
    assigned = {x.attr for x in attributes if isinstance(x.ctx, ast.Store)}
    return [
        use
        for use in _uses(module, ChainMap())
        if not use.path.endswith("()")
        and assigned.isdisjoint(use.path.partition("().")[2].replace("()", "").split("."))
    ]
