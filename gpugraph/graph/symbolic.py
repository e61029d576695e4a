"""Lengths that are known only when the model runs, as polynomials that formulas compute with.

A Length cannot become a Python number, so nothing can bake it in. Comparing one picks an answer
and records it, and the model checks each recorded answer whenever it runs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from gpugraph.backends.layout import FreeLength

#: Pairs of a product of atoms, by their numbers, and its coefficient.
Terms = tuple[tuple[tuple[int, ...], int], ...]
#: An int or a Length.
Extent = Any
#: Comparisons are first answered as if every free length were this, which much divides.
_TYPICAL = 720720


class Atom(NamedTuple):
    """An "axis" of a named value, an "item" of one, or the "quotient" of two Terms."""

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
                wanted = self.forced.get(claim, self.holds(self.typical(n.terms), equality))
            self.assumed[claim] = wanted, self.asker
        return self.assumed[claim][0]


class Length(FreeLength):
    """It has no `__index__` and no hash, on purpose."""

    __array_ufunc__ = None

    def __init__(self, scope: Lengths, terms: Terms) -> None:
        self.scope, self.terms = scope, terms

    def __repr__(self) -> str:
        return "?"

    def __add__(self, other: Extent) -> Extent:
        return self.scope.total(self.terms + terms_of(other))

    def __mul__(self, other: Extent) -> Extent:
        return self.scope.total((a + b, c * d) for a, c in self.terms for b, d in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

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
