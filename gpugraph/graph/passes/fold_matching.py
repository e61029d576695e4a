"""Finds the layer that a batch norm can be folded into, or the reason why there is none."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from gpugraph.backends.layout import Shape
from gpugraph.core.modes import switched
from gpugraph.core.tensor import wrap
from gpugraph.graph.passes.constants import RESHAPES
from gpugraph.graph.program import Op, Program, run_op
from gpugraph.graph.recorder import RecordingPlace
from gpugraph.graph.shapes import Inference
from gpugraph.graph.symbolic import same
from gpugraph.ops.declare import OPERATORS
from gpugraph.ops.math.binary import aligned_shape
from gpugraph.ops.nn.norms import channel_axis, uses_batch_statistics
from gpugraph.ops.nn.quantisation import highest_level

_DENSE = ("matmul", "mul")
_FILTER_AXES = {"conv2d": 4, "conv2d_transpose": 4, "conv3d": 5, "conv3d_transpose": 5}
_MOVES = (*RESHAPES, "transpose2")
_BINARY = {"elementwise_add": "sum", "elementwise_mul": "product"}
_ARITHMETIC = (*_BINARY, "dequantize_linear", "fake_dequantize_max_abs")
_STATISTICS = ("Scale", "Bias", "Mean", "Variance")


class Unfoldable(Exception):
    """Carries the reason, worded to follow "left, because"."""


class Term(NamedTuple):
    """A constant for each channel. It is added, unless it has a divisor and so multiplies."""

    name: str
    divisor: float | None = None


class Recipe(NamedTuple):
    """What decides a folded weight and bias. The turns of an unrolled loop share one."""

    weight: str
    split: tuple[int, int, int, int]
    #: In the order in which they apply.
    terms: tuple[Term, ...]
    #: The scale, offset, mean and variance.
    statistics: tuple[str, ...]
    epsilon: float


class Constant(NamedTuple):
    """A weight as an operator sees it: in `shape`, after the reshapes that made `names` of it."""

    weight: str
    shape: Shape
    names: tuple[str, ...]


class Match(NamedTuple):
    """`norm(between(product(x, weight)))`, where nothing else sees the values in between."""

    norm: Op
    product: Op
    #: From the product on, each with the value that it takes.
    between: list[tuple[Op, str]]
    weight_slot: str
    weight: Constant
    #: That of the channels, in the product's result.
    axis: int
    recipe: Recipe


def is_move(op: Op) -> bool:
    """Whether it passes its input's elements on as they are."""
    if op.type == "dropout":
        return bool(op.attr("is_test") and op.attr("dropout_implementation") == "upscale_in_train")
    return op.type in _MOVES


class Matcher:
    """Holds every condition under which a fold leaves the results as they are."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.vars = program.global_block().vars
        self.fetches = set(program._fetches)
        self.readers = Counter(chain.from_iterable([op.input_arg_names for op in program.ops]))
        self.producers = {name: op for op in program.ops for name in op.output_arg_names}
        self.constants = program._weights.keys() - self.producers.keys()
        #: Those readers of each value that take only its shape.
        self.measurers: dict[str, list[Op]] = defaultdict(list)
        for op in program.ops:
            if OPERATORS[op.type].reads_only_shape:
                self.measurers[op.input_arg_names[0]].append(op)

    def is_private(self, constant: Constant) -> bool:
        names = (constant.weight, *constant.names)
        return all(self.readers[name] == 1 and name not in self.fetches for name in names)

    def _reshaped_constant(self, name: str) -> Constant | None:
        """Paddle 2 reshapes its biases, and the filters of one dimension."""
        steps: list[Op] = []
        while name not in self.constants:
            op = self.producers.get(name)
            if op is None or op.type not in RESHAPES or len(op.input_arg_names) != 1:
                return None
            if self.program._bindings(op):
                return None
            steps.append(op)
            (name,) = op.input_arg_names
        weight = self.program._weights[name]
        if not steps:
            return Constant(name, weight._shape, ())
        place = RecordingPlace()
        values = {name: wrap(place.given(weight._shape, weight._dtype), place)}
        with switched(place=place, tracer=None, amp=None):
            for op in reversed(steps):
                run_op(op, values)
        return Constant(name, [*values.values()][-1]._shape, tuple(values)[1:])

    def _private_producer(self, name: str) -> Op:
        if name not in self.producers:
            raise Unfoldable(f"its input {name} does not come from a convolution or dense layer")
        if name in self.fetches:
            raise Unfoldable(f"the value {name} before it is also fetched as an output")
        if self.readers[name] - len(self.measurers.get(name, ())) > 1:
            raise Unfoldable(f"the value {name} before it has a second reader")
        return self.producers[name]

    @cached_property
    def _inference(self) -> Inference:
        return Inference.of(self.program, {n: self.vars[n].shape for n in self.program._feeds})

    def _axis_before(self, move: Op, axis: int) -> int:
        """The axis of a move's input that becomes `axis` of its result, element for element."""
        if move.type == "transpose2":
            return int(move.attr("axis")[axis])
        if move.type in ("assign", "dropout"):
            return axis
        old, new = map(self._inference.shape, (move.input("X")[0], move.output("Out")[0]))
        for found, length in enumerate(old if axis < len(new) else ()):
            sides = (old[:found], new[:axis]), (old[found + 1 :], new[axis + 1 :])
            if same([length], [new[axis]]) and any(
                same([math.prod(a)], [math.prod(b)]) for a, b in sides
            ):
                return found
        raise Unfoldable(f"the {move.type} before it does not keep the channels on an axis")

    def _term(self, op: Op) -> tuple[Term, Shape | None, str]:
        """What an operator does, the shape that its constant has there, and its other input."""
        (x,), rank = op.input("X"), len(self.vars[op.output_arg_names[0]].shape)
        if op.type in _BINARY:
            (y,), start = op.input("Y"), op.attr("axis")
            if not (found := self._reshaped_constant(y)):
                found, x = self._reshaped_constant(x), y
            if not found:
                raise Unfoldable(f"it follows a {_BINARY[op.type]} of two computed values")
            divisor = None if op.type == "elementwise_add" else 1
            shape = aligned_shape(found.shape, rank, start)
        else:
            (y,), linear = op.input("Scale"), op.type == "dequantize_linear"
            if not (found := self._reshaped_constant(y)):
                raise Unfoldable(f"the scale {y} before it changes while the program runs")
            divisor = highest_level(op.attr("bit_length")) if linear else op.attr("max_range")
            start = max(op.attr("quant_axis"), 0) if linear else 0
            shape = aligned_shape((math.prod(found.shape),), rank, start)
        if len(self.vars[x].shape) != rank:
            raise Unfoldable(f"the constant {found.weight} before it changes the shape")
        return Term(found.weight, divisor), shape, x

    def _weight_of(self, product: Op) -> tuple[str, Constant, tuple[int, int, int, int], int]:
        """The weight's slot, the weight, its split around the channels, and the result's axis."""
        if product.type not in (*_FILTER_AXES, *_DENSE):
            raise Unfoldable(f"it follows {product.type}, not a convolution or dense layer")
        slot = "Y" if product.type in _DENSE else "Filter"
        (name,), rank = product.input(slot), len(self.vars[product.output_arg_names[0]].shape)
        if not (weight := self._reshaped_constant(name)):
            raise Unfoldable(f"the weight {name} of the {product.type} before it is not a constant")
        shape = weight.shape
        if product.type in _DENSE:
            if len(shape) != 2:
                raise Unfoldable(f"the weight {name} before it is not a matrix")
            transposed = product.type == "matmul" and product.attr("transpose_Y")
            split = (1, 1, shape[0], shape[1]) if transposed else (1, shape[0], shape[1], 1)
            return slot, weight, split, rank - 1
        axis, groups = (
            rank - 1 if product.attr("data_format")[-1:] == "C" else 1,
            product.attr("groups"),
        )
        if len(shape) != _FILTER_AXES[product.type] or groups < 1 or shape[0] % groups:
            raise Unfoldable(f"the weight {name} before it is not a filter for {groups} groups")
        if not product.type.endswith("transpose"):
            return slot, weight, (1, 1, shape[0], math.prod(shape[1:])), axis
        return slot, weight, (groups, shape[0] // groups, shape[1], math.prod(shape[2:])), axis

    def match(self, norm: Op) -> Match:
        attrs = {**OPERATORS[norm.type].defaults, **norm.attrs}
        if uses_batch_statistics(
            attrs["is_test"], attrs["use_global_stats"], attrs["trainable_statistics"]
        ):
            raise Unfoldable("it is in training mode; call eval() before tracing")
        statistics = [norm.inputs[slot][0] for slot in _STATISTICS]
        for slot, name in zip(_STATISTICS, statistics, strict=True):
            if name not in self.constants:
                raise Unfoldable(f"its {slot.lower()} {name} changes while the program runs")
        (name,) = norm.input("X")
        axis = channel_axis(len(self.vars[name].shape), attrs["data_layout"])
        between, terms, shapes = [], [], []
        while is_move(op := self._private_producer(name)) or op.type in _ARITHMETIC:
            if is_move(op):
                axis, (name,) = self._axis_before(op, axis), op.input("X")
            else:
                term, shape, name = self._term(op)
                terms.append(term)
                shapes.append((shape, axis))
            between.append((op, name))
        slot, weight, split, product_axis = self._weight_of(op)
        channels = split[0] * split[2]
        if product_axis != axis and channels > 1:
            raise Unfoldable(
                f"it normalises axis {axis}, but the {op.type} before it has its channels on "
                f"axis {product_axis}"
            )
        for term, (shape, own) in zip(terms, shapes, strict=True):
            if shape is not None and shape[own] not in (1, channels):
                raise Unfoldable(f"the constant {term.name} before it changes the shape")
            if shape is None or any(n != 1 for i, n in enumerate(shape) if i != own):
                raise Unfoldable(f"the constant {term.name} before it is not one value per channel")
        for name in statistics:
            if self.vars[name].shape != (channels,):
                raise Unfoldable(f"{name} does not have one value for each of {channels} channels")
        recipe = Recipe(
            weight.weight, split, tuple(terms[::-1]), tuple(statistics), attrs["epsilon"]
        )
        return Match(norm, op, between[::-1], slot, weight, product_axis, recipe)
