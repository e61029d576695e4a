"""Formulas with several results, and a way to write them as ordinary arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from gpugraph.backends.formula import Formula, Scalar, Step


class Term:
    """A value in an update: an operand, or a function of terms and numbers.

    Every function needs an array among its arguments, so arithmetic on scalars is the caller's.
    """

    #: It stands for one element.
    shape = ()

    def __init__(self, function: str = "", *args: Term | Scalar) -> None:
        self.function, self.args = function, args

    def __add__(self, other: Term | Scalar) -> Term:
        if self.function == "multiply":
            return Term("multiply_add", *self.args, other)
        return Term("add", self, other)

    def __sub__(self, other: Term | Scalar) -> Term:
        return Term("subtract", self, other)

    def __mul__(self, other: Term | Scalar) -> Term:
        return Term("multiply", self, other)

    def __truediv__(self, other: Term | Scalar) -> Term:
        return Term("divide", self, other)

    def __pow__(self, other: Term | Scalar) -> Term:
        return Term("power", self, other)

    def __abs__(self) -> Term:
        return Term("abs", self)

    def sqrt(self) -> Term:
        return Term("sqrt", self)

    def sign(self) -> Term:
        return Term("sign", self)

    def above(self, limit: Term | Scalar, then: Term | Scalar, otherwise: Term | Scalar) -> Term:
        return Term("where", Term("greater", self, limit), then, otherwise)


class Update:
    """What `rule` computes from `arity` terms. Callers keep it, since backends know it by identity.

    The formula's operands are the rule's, and then `literals`: the numbers written in the rule.
    """

    def __init__(self, rule: Callable[..., Sequence[Term]], arity: int) -> None:
        operands = [Term() for _ in range(arity)]
        outputs = rule(*operands)
        steps: dict[Term, None] = {}
        literals: dict[Scalar, None] = {}

        def visit(term: Term | Scalar) -> None:
            if not isinstance(term, Term):
                literals[term] = None
            elif term.function and term not in steps:
                for arg in term.args:
                    visit(arg)
                steps[term] = None

        for output in outputs:
            visit(output)
        number = {value: i for i, value in enumerate([*operands, *literals, *steps])}
        self.literals = tuple(literals)
        self.formula = Formula(
            arity + len(literals),
            tuple(Step(t.function, tuple(number[arg] for arg in t.args)) for t in steps),
        )
        #: The value that each result is. All are steps, and the last step is among them.
        self.results = tuple(number[output] for output in outputs)

    @cached_property
    def stages(self) -> list[tuple[int, Formula, list[int]]]:
        """Each result with a formula of its own, and the operands and earlier results it takes."""
        arity, steps = self.formula
        stages = []
        for result in sorted(self.results):
            needed, own = {result}, list[int]()
            for value in range(result, arity - 1, -1):
                if value in needed and (value == result or value not in self.results):
                    own.insert(0, value)
                    needed.update(steps[value - arity].args)
            inputs = sorted(needed.difference(own))
            number = {value: i for i, value in enumerate(inputs + own)}
            chain = tuple(
                Step(function, tuple(number[arg] for arg in args))
                for function, args in (steps[value - arity] for value in own)
            )
            stages.append((result, Formula(len(inputs), chain), inputs))
        return stages

    def in_stages(self, fused: Callable[..., Any], job: Sequence[Any]) -> list[Any]:
        """One job's results, by a call of the kernel `fused` for each."""
        values = dict(enumerate((*job, *self.literals)))
        for result, formula, inputs in self.stages:
            values[result] = fused([values[i] for i in inputs], formula)
        return [values[result] for result in self.results]
