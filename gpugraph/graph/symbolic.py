"""Lengths that are known only when a model runs, as polynomials that formulas compute with.

A Length cannot become a Python number, so nothing can bake it in. Comparing one picks an answer
and records it as a claim. An exported model checks each claim whenever it runs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

from gpugraph.backends.layout import FreeLength, Shape
from gpugraph.errors import ArgumentError, OutOfRangeError, ShapeError

T = TypeVar("T")

#: Pairs of a product of atoms, by their numbers, and its coefficient.
Terms = tuple[tuple[tuple[int, ...], int], ...]
#: An int or a Length.
Extent = Any
#: Comparisons are first answered as if every free length were this, which much divides.
_TYPICAL = 720720
#: Paddle writes a number from here on for a slice that runs to the end.
_ENDLESS = 10**7
#: How often a formula is run with other answers to its comparisons.
_ATTEMPTS = 64


class Atom(NamedTuple):
    """An "axis" of a named value, an "item" of one, or the "quotient" or "least" of two Terms."""

    kind: str
    source: Any
    part: Any
    signed: bool = False
    typical: int = _TYPICAL


class Claim(NamedTuple):
    """That a polynomial is zero or, if not `equality`, at least zero."""

    terms: Terms
    equality: bool


def terms_of(n: Extent) -> Terms:
    if isinstance(n, Length):
        return n.terms
    if not isinstance(n, Integral):
        raise TypeError(f"a free length meets a {type(n).__name__}")
    return (((), int(n)),) if n else ()


def is_fixed(*lengths: Extent) -> bool:
    return not any(isinstance(n, Length) for n in lengths)


def same(first: Iterable[Extent], second: Iterable[Extent]) -> bool:
    """Whether two shapes are provably equal. It assumes nothing."""
    return list(map(terms_of, first)) == list(map(terms_of, second))


class Lengths:
    """The atoms of one model, and what it assumes about them."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self._numbers: dict[Atom, int] = {}
        #: Each claim's answer, and who asked.
        self.assumed: dict[Claim, tuple[bool, str]] = {}
        #: Answers to give in place of the typical ones.
        self.forced: dict[Claim, bool] = {}
        self.asker = ""
        #: While set, a free length is said to equal any other but 0, and that is not recorded.
        self.lenient = False

    def atom(self, atom: Atom) -> Length:
        if atom not in self._numbers:
            self._numbers[atom] = len(self.atoms)
            self.atoms.append(atom)
        return Length(self, (((self._numbers[atom],), 1),))

    def total(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> Extent:
        sums: Counter[tuple[int, ...]] = Counter()
        for atoms, coefficient in terms:
            sums[tuple(sorted(atoms))] += coefficient
        kept = tuple(sorted(term for term in sums.items() if term[1]))
        return Length(self, kept) if any(atoms for atoms, _ in kept) else sums[()]

    def typical(self, terms: Terms) -> int:
        return sum(c * math.prod(self.atoms[a].typical for a in atoms) for atoms, c in terms)

    def never_negative(self, n: Extent) -> bool:
        return all(
            c > 0 and not any(self.atoms[a].signed for a in atoms) for atoms, c in terms_of(n)
        )

    def quotient(self, top: Extent, bottom: Extent) -> Extent:
        divisor, whole, rest = terms_of(bottom), [], list(terms_of(top))
        if len(divisor) == 1:
            factors, scale = Counter(divisor[0][0]), divisor[0][1]
            for atoms, c in terms_of(top):
                if c % scale == 0 and factors <= Counter(atoms):
                    whole.append((tuple((Counter(atoms) - factors).elements()), c // scale))
                    rest.remove((atoms, c))
        left = self.total(rest)
        if not rest or is_fixed(left, bottom):
            return self.total(whole) + (left // bottom if rest else 0)
        signed = not (self.never_negative(left) and self.never_negative(bottom))
        typical = self.typical(terms_of(left)) // (self.typical(divisor) or 1)
        atom = Atom("quotient", terms_of(left), divisor, signed, typical)
        return self.total(whole) + self.atom(atom)

    def least(self, a: Extent, b: Extent) -> Extent:
        for low, high in ((a, b), (b, a)):
            if self.never_negative(high - low):
                return low
            if (is_fixed(high) and high >= _ENDLESS) or (is_fixed(low) and low <= -_ENDLESS):
                return low
        # `greatest` asks for the least of two negatives, which is kept as the negative of an atom.
        sign = -1 if self.never_negative(-a) or self.never_negative(-b) else 1
        first, second = sorted((terms_of(a), terms_of(b)))
        signed = sign > 0 and not (self.never_negative(a) and self.never_negative(b))
        typical = sign * min(self.typical(first), self.typical(second))
        kind = "least" if sign > 0 else "-least"
        return sign * self.atom(Atom(kind, first, second, signed, typical))

    def evaluate(self, n: Extent, axes: Mapping[str, Shape]) -> int:
        """`n` where the named values have these shapes. A KeyError if it depends on others."""

        def value(atom: Atom) -> int:
            if atom.kind == "axis":
                return int(axes[atom.source][atom.part])
            if atom.kind == "item":
                raise KeyError(atom.source)
            a, b = (self.evaluate(self.total(t), axes) for t in (atom.source, atom.part))
            if atom.kind == "quotient":
                return a // b
            return min(a, b) if atom.kind == "least" else -min(a, b)

        return sum(c * math.prod(value(self.atoms[a]) for a in atoms) for atoms, c in terms_of(n))

    def fraction(self) -> Length:
        """The result of arithmetic that leaves the integers."""
        raise TypeError("a free length meets a fraction")

    def first_answer(self, claim: Claim) -> bool:
        typical = self.typical(claim.terms)
        return typical == 0 if claim.equality else typical >= 0

    def search(self, attempt: Callable[[], T]) -> T:
        """Run `attempt`. While it refuses its inputs, answer its last comparisons the other way."""
        before, first, self.forced = self.assumed, None, {}
        for _ in range(_ATTEMPTS):
            self.assumed = dict(before)
            try:
                return attempt()
            except (ShapeError, ArgumentError, OutOfRangeError) as error:
                first = first or error
            asked = [claim for claim in self.assumed if claim not in before]
            while asked and asked[-1] in self.forced:
                self.forced.pop(asked.pop(), None)
            if not asked:
                break
            self.forced[asked[-1]] = not self.assumed[asked[-1]][0]
        self.assumed, self.forced = before, {}
        assert first is not None
        raise first

    def may_be_zero(self, n: Length) -> bool:
        return self.holds(n, True, wanted=True)

    def holds(self, n: Extent, equality: bool, wanted: bool | None = None) -> bool:
        """Whether `n == 0`, or `n >= 0`. If that is open, it is assumed to be as `wanted`."""
        if is_fixed(n):
            return bool(n == 0 if equality else n >= 0)
        if self.never_negative(-n - 1) or (equality and self.never_negative(n - 1)):
            return False
        if not equality and self.never_negative(n):
            return True
        claim = Claim(max(n.terms, (-n).terms) if equality else n.terms, equality)
        if claim not in self.assumed:
            if wanted is None:
                wanted = self.forced[claim] if claim in self.forced else self.first_answer(claim)
            self.assumed[claim] = wanted, self.asker
        return self.assumed[claim][0]


class Length(FreeLength):
    """It has no `__index__` and no hash, on purpose."""

    __array_ufunc__ = None

    def __init__(self, scope: Lengths, terms: Terms) -> None:
        self.scope, self.terms = scope, terms

    def __repr__(self) -> str:
        return "?"

    def least(self, other: Extent) -> Extent:
        return self.scope.least(self, other)

    def may_be_zero(self) -> bool:
        return self.scope.may_be_zero(self)

    def __add__(self, other: Extent) -> Extent:
        if isinstance(other, float):
            return self.scope.fraction()
        return self.scope.total(self.terms + terms_of(other))

    def __mul__(self, other: Extent) -> Extent:
        if isinstance(other, float):
            return self.scope.fraction()
        return self.scope.total((a + b, c * d) for a, c in self.terms for b, d in terms_of(other))

    def __truediv__(self, other: Any) -> Extent:
        return self.scope.fraction()

    __radd__, __rmul__, __rtruediv__, __pow__ = __add__, __mul__, __truediv__, __truediv__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return self.scope.quotient(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return self.scope.quotient(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def __eq__(self, other: Extent) -> bool:
        if self.scope.lenient and terms_of(other):
            return True
        return other is not None and self.scope.holds(self - other, True)

    def __bool__(self) -> bool:
        return not self.scope.holds(self, True)

    def __ge__(self, other: Extent) -> bool:
        return self.scope.holds(self - other, False)

    def __le__(self, other: Extent) -> bool:
        return self.scope.holds(other - self, False)

    def __gt__(self, other: Extent) -> bool:
        return not self <= other

    def __lt__(self, other: Extent) -> bool:
        return not self >= other
