"""Rewrites the syntax tree of a function so that its control flow and its calls go through `_gg`.

That is the module `_runtime`, which acts as Python would unless it meets a tensor. A branch or the
body of a loop becomes an inner function that shares the outer one's variables by `nonlocal`.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

RUNTIME = "_gg"
#: The variables that stand in for `return`.
RETURNED, RESULT = "_gg_returned", "_gg_result"
_LIFTED = "_gg_do_"
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda


def _own(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those below them in the same scope."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _own([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from _own(ast.iter_child_nodes(node))


def _has(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in _own(nodes))


def _bound(body: Sequence[ast.stmt]) -> set[str]:
    names = set()
    for node in _own(body):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", getattr(node, "rest", None)), str):
            names.add(name)
    return {name for name in names if not name.startswith(_LIFTED)}


def _jumps(node: ast.AST, in_loop: bool = False) -> set[type]:
    """The kinds of jump that may leave a statement."""
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
        return {type(node)}
    inner = node.body if isinstance(node, ast.For | ast.While) else ()
    children = () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
    return {kind for child in children for kind in _jumps(child, in_loop or child in inner)}


def _never_ends(last: ast.stmt) -> bool:
    if isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and last.test.value:
        return not any(ast.Break in _jumps(node) for node in last.body)
    return isinstance(last, ast.Return | ast.Raise)


def _code(at: ast.AST, template: str, **parts: ast.AST) -> Any:
    """A statement at the line of `at`, with `parts` in place of those names."""

    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return parts.get(node.id, node)

    (tree,) = ast.parse(template).body
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=vars(at)["lineno"], end_lineno=vars(at)["lineno"])
            vars(node).update(col_offset=0, end_col_offset=0)
    return Filling().visit(tree)


def _value(at: ast.AST, template: str, **parts: ast.AST) -> Any:
    return _code(at, template, **parts).value


class _Expressions(ast.NodeTransformer):
    """Within one scope. `receiver` is the first argument of the method, for `super()`."""

    def __init__(self, receiver: str | None) -> None:
        self._receiver = receiver

    def test(self, node: ast.expr) -> Any:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp):
            return self.visit_BoolOp(node, self.test)
        visited = self.visit(node)
        return _value(node, "_gg.truth(X)", X=visited)

    def visit_BoolOp(self, node: ast.BoolOp, visit: Any = None) -> Any:
        if _has(node.values[1:], ast.NamedExpr):  # a lambda would keep the name to itself
            return self.generic_visit(node)
        *values, result = map(visit or self.visit, node.values)
        name = type(node.op).__name__.lower()
        for value in reversed(values):
            result = _value(node, f"_gg.{name}_(A, lambda: B)", A=value, B=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _value(node, "_gg.not_(X)", X=self.test(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _has([node.body, node.orelse], ast.NamedExpr):
            return self.generic_visit(node)
        parts = {"C": self.test(node.test), "A": self.visit(node.body)}
        return _value(node, "_gg.if_(C, lambda: A, lambda: B)", B=self.visit(node.orelse), **parts)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if isinstance(node.comparators[0], ast.List) and isinstance(
            node.ops[0], ast.Eq | ast.NotEq
        ):
            self.generic_visit(node)
            node.left = _value(node, "_gg.fixed(X)", X=node.left)
            return node
        if len(node.ops) == 1 or _has([node], ast.NamedExpr):
            return self.generic_visit(node)
        left, middle = _value(node, "_gg_left"), _value(node, "_gg_middle")
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [middle]), node)
        rest = ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node)
        template = "(lambda _gg_left, _gg_middle: _gg.and_(A, lambda: B))(X, Y)"
        operands = {"X": self.visit(node.left), "Y": self.visit(node.comparators[0])}
        return _value(node, template, A=first, B=self.visit(rest), **operands)

    def visit_Call(self, node: ast.Call) -> Any:
        if getattr(node.func, "id", None) == "super" and not node.args and self._receiver:
            return _value(node, f"super(__class__, {self._receiver})")
        self.generic_visit(node)
        # The call itself is made from the user's frame, which errors and `globals()` look at.
        node.func, node.args = _value(node, "_gg.bound"), [node.func, *node.args]
        return _value(node, "F()", F=node)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        name = "indexed" if isinstance(node.ctx, ast.Load) else "changed"
        node.value = _value(node, f"_gg.{name}(X)", X=node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _value(node, "_gg.changed(X)", X=node.value)
        return node

    def visit_For(self, node: ast.For) -> Any:
        is_named = isinstance(node.iter, ast.Name | ast.Attribute | ast.Subscript)
        self.generic_visit(node)
        node.iter = _value(node, "_gg.unspent(X)", X=node.iter) if is_named else node.iter
        return node

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        self.generic_visit(node)
        if not _has([node.iter], ast.NamedExpr):
            node.iter = _value(node.iter, "_gg.iterable(X)", X=node.iter)
        return node

    def visit_If(self, node: ast.If | ast.While | ast.Assert) -> Any:
        test, node.test = self.test(node.test), _value(node, "None")
        self.generic_visit(node)
        is_assert = isinstance(node, ast.Assert)
        node.test = _value(node, "_gg.asserted(X)", X=test) if is_assert else test
        return node

    visit_While = visit_Assert = visit_If

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, _code(node, "_gg.handling()"))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        """A name that is `nonlocal` cannot be annotated."""
        if node.value is None:
            return _code(node, "pass")
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return rewritten(node) if can_rewrite(node) else node

    def visit_ClassDef(self, node: ast.AST) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef


class _Loop(NamedTuple):
    """The flags that say whether the rest of the loop, and of its present turn, is left out."""

    stop: str
    skip: str


class _Statements:
    """A jump sets flags, and what follows it runs unless they are set."""

    def __init__(self, global_names: set[str]) -> None:
        self._globals, self._numbers = global_names, itertools.count()
        #: The variables that inner functions assign to.
        self.shared: set[str] = set()

    def _lifted(
        self, at: ast.stmt, role: str, body: list[ast.stmt], argument: str = ""
    ) -> tuple[str, ast.stmt]:
        name, names = f"{_LIFTED}{role}_{next(self._numbers)}", _bound(body)
        self.shared |= names
        function = _code(at, f"def {name}({argument}): pass")
        function.body = [*self.declarations(at, names), *body] or function.body
        return name, function

    def declarations(self, at: ast.stmt, names: set[str]) -> list[ast.stmt]:
        kinds = {"global": names & self._globals, "nonlocal": names - self._globals}
        return [_code(at, f"{kind} {', '.join(sorted(x))}") for kind, x in kinds.items() if x]

    def _branch(
        self, at: ast.stmt, test: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt]
    ) -> list[ast.stmt]:
        (a, first), (b, second) = (
            self._lifted(at, "then", then),
            self._lifted(at, "else", otherwise),
        )
        return [first, second, _code(at, f"_gg.if_(C, {a}, {b})", C=test)]

    def _unless(self, at: ast.stmt, flag: str, body: list[ast.stmt]) -> list[ast.stmt]:
        # Each side knows the flag, so if both end with it set, it is a Python value again.
        taken, clear = _code(at, f"{flag} = True"), _code(at, f"{flag} = False")
        return self._branch(at, _value(at, flag), [taken], [clear, *body])

    def block(self, body: Sequence[ast.stmt], loops: Sequence[_Loop]) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for index, node in enumerate(body):
            jumps, rest = _jumps(node), body[index + 1 :]
            made += self._statement(node, loops)
            if isinstance(node, ast.Return | ast.Break | ast.Continue):
                break
            if jumps and rest:
                flag = loops[-1].skip if loops else RETURNED
                return made + self._unless(node, flag, self.block(rest, loops))
        return made

    def _statement(self, node: ast.stmt, loops: Sequence[_Loop]) -> list[ast.stmt]:
        if isinstance(node, ast.Return):
            flags = " = ".join([RETURNED, *(flag for loop in loops for flag in loop)])
            result = _code(node, f"{RESULT} = X", X=node.value or _value(node, "None"))
            return [result, _code(node, f"{flags} = True")]
        if isinstance(node, ast.Break | ast.Continue):
            flags = " = ".join(loops[-1][isinstance(node, ast.Continue) :])
            return [_code(node, f"{flags} = True")]
        if isinstance(node, ast.Global | ast.Nonlocal):
            return [_code(node, "pass")]
        if isinstance(node, ast.If):
            sides = self.block(node.body, loops), self.block(node.orelse, loops)
            return self._branch(node, node.test, *sides)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, loops)
        if not isinstance(node, _SCOPES):  # `with`, `try` and `match`
            may_leave = any(map(_jumps, getattr(node, "body", ())))
            for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in ("body", "orelse", "finalbody"):
                    if inner := getattr(part, field, None):
                        inner = self.block(inner, loops)
                        if field == "orelse" and may_leave:
                            inner = self._unless(node, loops[-1].skip if loops else RETURNED, inner)
                        setattr(part, field, inner)
        return [node]

    def _loop(self, node: ast.For | ast.While, loops: Sequence[_Loop]) -> list[ast.stmt]:
        number = next(self._numbers)
        own = _Loop(f"_gg_stop_{number}", f"_gg_skip_{number}")
        jumps = {kind for inner in node.body for kind in _jumps(inner)}
        stops = bool(jumps - {ast.Continue})
        clear = [_code(node, f"{own.stop} = {own.skip} = False")] if jumps else []
        body = clear + self.block(node.body, [*loops, own])
        stopped = f"lambda: {own.stop if stops else False}"
        if isinstance(node, ast.For):
            body.insert(0, _code(node, "T = _gg_item", T=node.target))
            name, function = self._lifted(node, "body", body, "_gg_item")
            made = [function, _code(node, f"_gg.for_(X, {name}, {stopped})", X=node.iter)]
        else:
            name, function = self._lifted(node, "body", body)
            test, testing = self._lifted(node, "test", [_code(node, "return X", X=node.test)])
            made = [testing, function, _code(node, f"_gg.while_({test}, {name}, {stopped})")]
        if orelse := self.block(node.orelse, loops):
            made += self._unless(node, own.stop, orelse) if stops else orelse
        return clear + made


def can_rewrite(node: ast.FunctionDef | ast.Lambda) -> bool:
    """Not a generator, nor a function that looks up its variables by name."""
    body = node.body if isinstance(node, ast.FunctionDef) else [node.body]
    names = {x.id for x in _own(body) if isinstance(x, ast.Name)}
    return not _has(body, ast.Yield, ast.YieldFrom) and names.isdisjoint(("locals", "eval", "exec"))


def rewritten(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    """It changes the nodes that it is given."""
    if isinstance(node, ast.Lambda):
        function: ast.FunctionDef = _code(node, "def _gg_lambda(): return X", X=node.body)
        function.args = node.args
    else:
        function = node
    declared: dict[type, set[str]] = {ast.Global: set(), ast.Nonlocal: set()}
    for inner in _own(function.body):
        if isinstance(inner, ast.Global | ast.Nonlocal):
            declared[type(inner)].update(inner.names)
    arguments = [x.arg for x in (*function.args.posonlyargs, *function.args.args)]
    expressions = _Expressions(arguments[0] if arguments else None)
    is_endless = _never_ends(function.body[-1])
    body, last = list(map(expressions.visit, function.body)), function.body[-1]
    statements = _Statements(declared[ast.Global])
    if isinstance(last, ast.Return) and not any(map(_jumps, body[:-1])):
        body = [*statements.block(body[:-1], []), last]
    else:
        end = [] if is_endless else [_code(last, "return")]
        body = [_code(node, f"{RETURNED} = False"), *statements.block(body + end, [])]
        body.append(_code(last, f"return {RESULT}"))
    # An annotation makes a variable local, as `nonlocal` needs, without giving it a value.
    outer = declared[ast.Global] | declared[ast.Nonlocal]
    local = [_code(node, f"{name}: object") for name in sorted(statements.shared - outer)]
    function.body = [*statements.declarations(function, outer), *local, *body]
    return function
