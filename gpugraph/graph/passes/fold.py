"""Folds batch norms into the convolution or dense layer before them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from gpugraph import primitives as P
from gpugraph.backends.base import Array, Fold
from gpugraph.backends.layout import Shape
from gpugraph.core.display import bounded, counted, html_table, printable
from gpugraph.core.dtypes import FLOAT16
from gpugraph.core.modes import state, switched
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentTypeError
from gpugraph.graph.passes.inner_weights import rewritten_inside, unused_name
from gpugraph.graph.program import Op, Program, Var, frozen, run_op
from gpugraph.graph.recorder import RecordingPlace
from gpugraph.ops.declare import OPERATORS
from gpugraph.ops.math.binary import aligned_shape
from gpugraph.ops.nn.norms import channel_axis, uses_batch_statistics
from gpugraph.primitives.upcasting import upcast

_DENSE = ("matmul", "mul")
_RESHAPES = ("reshape2", "unsqueeze2", "squeeze2", "assign")
_STATISTICS = ("Scale", "Bias", "Mean", "Variance")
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


class _Unfoldable(Exception):
    """Carries the reason, worded to follow "left, because"."""


class _Recipe(NamedTuple):
    """What decides a folded weight and bias. The turns of an unrolled loop share one."""

    weight: str
    split: tuple[int, int, int, int]
    biases: tuple[str, ...]
    #: The scale, offset, mean and variance.
    statistics: tuple[str, ...]
    epsilon: float


class _Match(NamedTuple):
    """`norm(product(x, weight) + biases)`, where nothing else sees the values in between."""

    norm: Op
    product: Op
    adds: list[Op]
    weight_slot: str
    axis: int
    recipe: _Recipe


class _Matcher:
    """Holds every condition under which a fold leaves the results as they are."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.vars = program.global_block().vars
        self.fetches = set(program._fetches)
        self.readers = Counter(chain.from_iterable([op.input_arg_names for op in program.ops]))
        self.producers = {name: op for op in program.ops for name in op.output_arg_names}
        self.constants = program._weights.keys() - self.producers.keys()

    def _reshaped_constant(self, name: str) -> tuple[str, Shape] | None:
        """The weight whose values `name` holds, and their shape. Paddle 2 reshapes its biases."""
        place, steps = RecordingPlace(), []
        while name not in self.constants:
            op = self.producers.get(name)
            if op is None or op.type not in _RESHAPES or len(op.input_arg_names) != 1:
                return None
            steps.append(op)
            (name,) = op.input_arg_names
        weight = self.program._weights[name]
        values = {name: wrap(place.given(weight._shape, weight._dtype), place)}
        with switched(place=place, tracer=None, amp=None):
            for op in reversed(steps):
                run_op(op, values)
        return name, [*values.values()][-1]._shape

    def _private_producer(self, name: str) -> Op:
        if name not in self.producers:
            raise _Unfoldable(f"its input {name} does not come from a convolution or dense layer")
        if name in self.fetches:
            raise _Unfoldable(f"the value {name} before it is also fetched as an output")
        if self.readers[name] > 1:
            raise _Unfoldable(f"the value {name} before it has a second reader")
        return self.producers[name]

    def _addends(self, add: Op) -> tuple[str, Shape, str]:
        """The weight that a sum adds, the shape that it has there, and the other input."""
        (x,), (y,) = add.input("X"), add.input("Y")
        for name, other in ((y, x), (x, y)):
            if found := self._reshaped_constant(name):
                if len(self.vars[other].shape) != len(self.vars[add.output("Out")[0]].shape):
                    raise _Unfoldable(f"adding {found[0]} before it changes the shape")
                return *found, other
        raise _Unfoldable("it follows a sum of two computed values")

    def _weight_of(self, product: Op, rank: int) -> tuple[str, tuple[int, int, int, int], int]:
        """The weight's slot, its split around the channels, and the output's channel axis."""
        if product.type not in ("conv2d", "conv2d_transpose", *_DENSE):
            raise _Unfoldable(f"it follows {product.type}, not a convolution or dense layer")
        slot = "Y" if product.type in _DENSE else "Filter"
        (name,) = product.input(slot)
        if name not in self.constants:
            raise _Unfoldable(
                f"the weight {name} of the {product.type} before it is not a constant"
            )
        shape: Shape = self.vars[name].shape
        if product.type in _DENSE:
            if len(shape) != 2:
                raise _Unfoldable(f"the weight {name} before it is not a matrix")
            transposed = product.type == "matmul" and product.attr("transpose_Y")
            return slot, (1, 1, shape[0], shape[1]) if transposed else (1, *shape, 1), rank - 1
        axis = channel_axis(rank, product.attr("data_format"))
        groups = product.attr("groups")
        if len(shape) != 4 or groups < 1 or shape[0] % groups:
            raise _Unfoldable(f"the weight {name} before it is not a filter for {groups} groups")
        if product.type == "conv2d":
            return slot, (1, 1, shape[0], math.prod(shape[1:])), axis
        return slot, (groups, shape[0] // groups, shape[1], math.prod(shape[2:])), axis

    def match(self, norm: Op) -> _Match:
        attrs = {**OPERATORS[norm.type].defaults, **norm.attrs}
        if uses_batch_statistics(
            attrs["is_test"], attrs["use_global_stats"], attrs["trainable_statistics"]
        ):
            raise _Unfoldable("it is in training mode; call eval() before tracing")
        statistics = [norm.inputs[slot][0] for slot in _STATISTICS]
        for slot, name in zip(_STATISTICS, statistics, strict=True):
            if name not in self.constants:
                raise _Unfoldable(f"its {slot.lower()} {name} changes while the program runs")
        (name,) = norm.input("X")
        rank = len(self.vars[name].shape)
        axis = channel_axis(rank, attrs["data_layout"])
        adds, biases, shapes = [], [], []
        while (op := self._private_producer(name)).type == "elementwise_add":
            bias, stored, name = self._addends(op)
            adds.append(op)
            biases.append(bias)
            shapes.append(stored)
        slot, split, product_axis = self._weight_of(op, rank)
        if product_axis != axis:
            raise _Unfoldable(
                f"it normalises axis {axis}, but the {op.type} before it has its channels on "
                f"axis {product_axis}"
            )
        channels = split[0] * split[2]
        for add, bias, stored in zip(adds, biases, shapes, strict=True):
            shape = aligned_shape(stored, rank, add.attr("axis"))
            if shape is not None and shape[axis] not in (1, channels):
                raise _Unfoldable(f"adding {bias} before it changes the shape")
            if shape is None or any(n != 1 for i, n in enumerate(shape) if i != axis):
                raise _Unfoldable(f"the constant {bias} before it is not one value per channel")
        for name in statistics:
            if self.vars[name].shape != (channels,):
                raise _Unfoldable(f"{name} does not have one value for each of {channels} channels")
        weight = op.inputs[slot][0]
        recipe = _Recipe(weight, split, tuple(biases), tuple(statistics), attrs["epsilon"])
        return _Match(norm, op, adds, slot, axis, recipe)


def _fold_of(recipe: _Recipe, arrays: Mapping[str, Array], place: Place) -> Fold:
    scale, offset, mean, variance = map(arrays.__getitem__, recipe.statistics)
    total = None
    for name in recipe.biases:
        bias = upcast(wrap(arrays[name], place))
        bias = P.broadcast_to(P.reshape(bias, (math.prod(bias._shape),)), scale.shape)
        total = bias if total is None else P.add(total, bias)
    weight = upcast(wrap(arrays[recipe.weight], place))._data
    added = None if total is None else total._data
    return Fold(weight, recipe.split, added, scale, offset, mean, variance, recipe.epsilon)


def _compute(
    matches: list[_Match], arrays: Mapping[str, Array], place: Place
) -> dict[_Recipe, tuple[Tensor, Tensor]]:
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


def _rewrite(
    program: Program,
    matches: list[_Match],
    computed: Mapping[_Recipe, tuple[Tensor, Tensor]],
    readers: Counter[str],
    place: Place,
) -> tuple[Program, list[Folded]]:
    variables = dict(program.global_block().vars)
    weights: dict[str, Tensor] = {}
    replacements: dict[Op, Op] = {}
    aliases: dict[str, str] = {}
    stored: dict[_Recipe, tuple[str, str]] = {}
    folded = []

    def store(stem: str, tensor: Tensor) -> str:
        name = unused_name(stem, variables)
        variables[name], weights[name] = Var(name, tensor._shape, tensor.dtype, True), tensor
        return name

    for norm, product, adds, slot, axis, recipe in matches:
        scale, offset, _, _ = recipe.statistics
        if recipe not in stored:
            name, (weight, bias) = recipe.weight, computed[recipe]
            if readers[name] == 1 and name not in program._fetches:
                weights[name] = weight
            else:
                name = store(name, weight)
            stored[recipe] = name, store(offset, bias)
        new_weight, new_bias = stored[recipe]
        if new_weight != recipe.weight:
            replacements[product] = replace(product, inputs={**product.inputs, slot: [new_weight]})
        (raw,) = product.output_arg_names
        inputs, outputs = {"X": [raw], "Y": [new_bias]}, {"Out": norm.output("Y")}
        replacements[norm] = Op("elementwise_add", inputs, outputs, {"axis": axis})
        for add in adds:
            aliases[add.output("Out")[0]] = raw
        folded.append(Folded(scale, product.type, recipe.weight, new_weight))

    # The old bias additions now have no reader, and drop out.
    rewritten = Program._assemble(
        [replacements.get(op, op) for op in program.ops],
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


def _with_fills_stored(program: Program) -> Program:
    """Makes weights of the ones and zeros that stand in for a batch norm's scale and bias."""
    fills = [
        op for op in _of_type(program, "fill_any_like") if op.input("X")[0] in program._weights
    ]
    if not fills:
        return program
    norms = _of_type(program, "batch_norm")
    wanted = {name for op in norms for name in op.input("Scale") + op.input("Bias")}
    fills = [op for op in fills if op.output("Out")[0] in wanted]
    variables, weights = dict(program.global_block().vars), dict(program._weights)
    for op in fills:
        (name,), like = op.output("Out"), weights[op.input("X")[0]]
        weights[name] = P.full(like._place, like._shape, op.attr("value"), like._dtype)
        variables[name] = Var(name, like._shape, like.dtype, True)
    ops = [op for op in program.ops if op not in fills]
    return Program._assemble(
        ops, variables.values(), weights, program._feeds, program._fetches, program._assumptions
    )


def fuse_bn(program: Program) -> tuple[Program, FoldReport]:
    """A program that gives the same results with fewer batch norms, and a report on each.

    The arithmetic runs on the guard's place, or else the CPU. `program` is not changed.
    """
    program = frozen(program)
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"fuse_bn takes a Program, got {type(program).__name__}; make one with trace"
        )
    place = state.place or CPUPlace()
    folded: list[Folded] = []
    left_inside: list[Left] = []

    def fold_inner(inner: Program) -> Program:
        inner, report = fuse_bn(inner)
        folded.extend(report.folded)
        left_inside.extend(report.left)
        return inner

    program = _with_fills_stored(rewritten_inside(program, fold_inner))
    # A second round is needed only where one batch norm follows another.
    while norms := _of_type(program, "batch_norm"):
        matcher, matches, left = _Matcher(program), [], []
        for op in norms:
            try:
                matches.append(matcher.match(op))
            except _Unfoldable as reason:
                left.append(Left(op.input("Scale")[0], str(reason)))
        computed = _compute(matches, program._weights_on(place), place) if matches else {}
        if not computed:
            too_large = [match.norm.input("Scale")[0] for match in matches]
            left += [Left(name, "float16 cannot hold the fold") for name in too_large]
            return program, FoldReport(folded, left + left_inside)
        matches = [match for match in matches if match.recipe in computed]
        program, more = _rewrite(program, matches, computed, matcher.readers, place)
        folded += more
    return program, FoldReport(folded, left_inside)
