"""Folds batch norms into the convolution or dense layer before them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpugraph import primitives as P
from gpugraph.backends.base import Array, Fold
from gpugraph.backends.layout import Shape
from gpugraph.core.display import bounded, counted, html_table, printable
from gpugraph.core.dtypes import FLOAT16
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentTypeError
from gpugraph.graph.fetches import with_fetches
from gpugraph.graph.passes.constants import with_constants_stored
from gpugraph.graph.passes.fold_matching import Match, Matcher, Recipe, Unfoldable, is_move
from gpugraph.graph.passes.inner_weights import rewritten_inside, unused_name
from gpugraph.graph.program import Op, Program, Var, frozen
from gpugraph.primitives.upcasting import upcast

#: The smallest float16 that has all its digits.
_SMALLEST_HALF = 2.0**-14


@dataclass(frozen=True)
class Folded:
    """A batch norm, named by its scale, that went into `weight` of an operator of type `into`."""

    batch_norm: str
    into: str
    weight: str
    #: The name of the folded weight: a new constant where the old one has other readers.
    new_weight: str

    def __str__(self) -> str:
        text = f"{self.batch_norm}: folded into {self.into} {self.weight}"
        if self.new_weight == self.weight:
            return text
        return f"{text}, which is shared, as the new constant {self.new_weight}"


@dataclass(frozen=True)
class Left:
    """A batch norm, named by its scale, that stays in the program."""

    batch_norm: str
    reason: str

    def __str__(self) -> str:
        return f"{self.batch_norm}: left, because {self.reason}"


@dataclass(frozen=True, repr=False)
class FoldReport:
    """What `fuse_bn` did with each batch norm."""

    folded: list[Folded] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    def _head(self) -> str:
        return f"{counted(len(self.folded), 'batch norm')} folded, {len(self.left)} left"

    def __str__(self) -> str:
        lines = (printable(str(each)) for each in (*self.folded, *self.left))
        return "\n  ".join([self._head(), *lines])

    def __repr__(self) -> str:
        return bounded(self._head(), [*map(str, self.left), *map(str, self.folded)])

    def _repr_html_(self) -> str:
        rows = [(left.batch_norm, "left", left.reason) for left in self.left]
        rows += [(f.batch_norm, "folded", f"into {f.into} {f.weight}") for f in self.folded]
        return html_table(self._head(), ("Batch norm", "Outcome", "Detail"), rows)


def _fold_of(recipe: Recipe, arrays: Mapping[str, Array], place: Place) -> Fold:
    scale, offset, mean, variance = map(arrays.__getitem__, recipe.statistics)
    total, weight = None, upcast(wrap(arrays[recipe.weight], place))
    for name, divisor in recipe.terms:
        term = upcast(wrap(arrays[name], place))
        term = P.broadcast_to(P.reshape(term, (math.prod(term._shape),)), scale.shape)
        if divisor is None:
            total = term if total is None else P.add(total, term)
            continue
        term, (groups, _, share, _) = P.divide(term, divisor), recipe.split
        total = None if total is None else P.multiply(total, term)
        scaled = P.multiply(P.reshape(weight, recipe.split), P.reshape(term, (groups, 1, share, 1)))
        weight = P.reshape(scaled, weight._shape)
    added = None if total is None else total._data
    return Fold(weight._data, recipe.split, added, scale, offset, mean, variance, recipe.epsilon)


def _compute(
    matches: list[Match], arrays: Mapping[str, Array], place: Place
) -> dict[Recipe, tuple[Tensor, Tensor]]:
    """The folded weight and bias for each recipe whose values fit their dtype."""
    recipes = dict.fromkeys([match.recipe for match in matches])
    results = place._backend.fold_batch_norms([_fold_of(r, arrays, place) for r in recipes])
    computed = {}
    for recipe, (folded, shift) in zip(recipes, results, strict=True):
        weight, bias = wrap(folded, place), wrap(shift, place)
        if arrays[recipe.weight].dtype == FLOAT16:
            weight, bias = P.cast(weight, FLOAT16), P.cast(bias, FLOAT16)
            old, variance = (wrap(arrays[n], place) for n in (recipe.weight, recipe.statistics[3]))
            # Divided by a large deviation, the weights would be subnormal and lose their digits.
            faint = 0 < _largest(old) ** 2 < _largest(variance) * _SMALLEST_HALF**2
            if faint or not math.isfinite(_largest(weight) + _largest(bias)):
                continue
        computed[recipe] = weight, bias
    return computed


def _largest(x: Tensor) -> float:
    return float(P.reduce(P.abs(x), "max", tuple(range(len(x._shape))))._host().item())


def _bypassed(
    match: Match, bias: str, variables: dict[str, Var], aliases: dict[str, str]
) -> dict[Op, list[Op]]:
    """What replaces the operators after the product: one addition, and then the moves alone.

    `aliases` gets, for each value that drops out, one of the same shape.
    """
    (raw,), (out,) = match.product.output_arg_names, match.norm.output("Y")

    def biased(name: str) -> Op:
        return Op(
            "elementwise_add", {"X": [raw], "Y": [bias]}, {"Out": [name]}, {"axis": match.axis}
        )

    replacements: dict[Op, list[Op]] = {}
    latest = raw
    for op, source in match.between:
        if not is_move(op):
            replacements[op], aliases[op.output_arg_names[0]] = [], latest
            continue
        replacements[op] = []
        if latest == raw:
            latest = unused_name(raw, variables)
            variables[latest] = replace(variables[raw], name=latest)
            replacements[op].append(biased(latest))
        replacements[op].append(op._renamed({source: latest}))
        latest = op.output_arg_names[0]
    last = biased(out) if latest == raw else Op("assign", {"X": [latest]}, {"Out": [out]})
    return replacements | {match.norm: [last]}


def _rewrite(
    program: Program,
    matches: list[Match],
    computed: Mapping[Recipe, tuple[Tensor, Tensor]],
    matcher: Matcher,
    place: Place,
) -> tuple[Program, list[Folded]]:
    variables = dict(program.global_block().vars)
    weights: dict[str, Tensor] = {}
    replacements: dict[Op, list[Op]] = {}
    aliases: dict[str, str] = {}
    stored: dict[tuple[Recipe, Shape], tuple[str, str]] = {}
    folded = []

    def store(stem: str, tensor: Tensor) -> str:
        name = unused_name(stem, variables)
        variables[name], weights[name] = Var(name, tensor._shape, tensor.dtype, True), tensor
        return name

    for match in matches:
        product, recipe, key = match.product, match.recipe, (match.recipe, match.weight.shape)
        scale, offset, _, _ = recipe.statistics
        if key not in stored:
            name, (weight, bias) = recipe.weight, computed[recipe]
            if matcher.is_private(match.weight):
                weights[name] = weight
            else:
                name = store(name, P.reshape(weight, match.weight.shape))
            stored[key] = name, store(offset, bias)
        new_weight, new_bias = stored[key]
        if new_weight != recipe.weight:
            inputs = {**product.inputs, match.weight_slot: [new_weight]}
            replacements[product] = [replace(product, inputs=inputs)]
        replacements |= _bypassed(match, new_bias, variables, aliases)
        folded.append(Folded(scale, product.type, recipe.weight, new_weight))
    for name in aliases.keys() & matcher.measurers.keys():
        replacements |= {op: [op._renamed(aliases)] for op in matcher.measurers[name]}

    rewritten = Program._assemble(
        [new for op in program.ops for new in replacements.get(op, (op,))],
        variables.values(),
        program._weights | weights,
        program._feeds,
        program._fetches,
        [assumption.renamed(aliases) for assumption in program._assumptions],
    )
    # The weights that stay were copied to the place along with the rest.
    arrays = program._weights_on(place)
    for name in rewritten._weights.keys() - weights.keys():
        rewritten._weights[name] = wrap(arrays[name], place)
    return rewritten, folded


def _of_type(program: Program, type: str) -> list[Op]:
    return [op for op in program.ops if op.type == type]


def fuse_bn(
    program: Program, *, fetch_names: Sequence[str] | None = None
) -> tuple[Program, FoldReport]:
    """A program that gives the same results with fewer batch norms, and a report on each.

    Quantised weights are dequantised too. The arithmetic runs on the guard's place, or else the
    CPU. `program` is not changed. `fetch_names` chooses other variables as the outputs.
    """
    program = frozen(program)
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"fuse_bn takes a Program, got {type(program).__name__}; make one with trace"
        )
    program, place = with_fetches(program, fetch_names), state.place or CPUPlace()
    folded: list[Folded] = []
    left_inside: list[Left] = []

    def fold_inner(inner: Program) -> Program:
        inner, report = fuse_bn(inner)
        folded.extend(report.folded)
        left_inside.extend(report.left)
        return inner

    program = with_constants_stored(rewritten_inside(program, fold_inner), place)
    # A second round is needed only where one batch norm follows another.
    while norms := _of_type(program, "batch_norm"):
        matcher, matches, left = Matcher(program), [], []
        for op in norms:
            try:
                matches.append(matcher.match(op))
            except Unfoldable as reason:
                left.append(Left(op.input("Scale")[0], str(reason)))
        computed = _compute(matches, program._weights_on(place), place) if matches else {}
        if not computed:
            too_large = [match.norm.input("Scale")[0] for match in matches]
            left += [Left(name, "float16 cannot hold the fold") for name in too_large]
            return program, FoldReport(folded, left + left_inside)
        matches = [match for match in matches if match.recipe in computed]
        program, more = _rewrite(program, matches, computed, matcher, place)
        folded += more
    return program, FoldReport(folded, left_inside)
