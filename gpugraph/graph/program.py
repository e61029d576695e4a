"""A Program: Paddle operators over named variables, with the weights that they read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gpugraph.backends.layout import DType, Shape
from gpugraph.core import random
from gpugraph.core.display import bounded, counted, html_table, printable, shortened
from gpugraph.core.dtypes import VarType, conversion_advice, numpy_dtype
from gpugraph.core.exchange import import_array, is_array
from gpugraph.core.lod import Holder, inherit, lod_of, with_lod
from gpugraph.core.modes import state, switched
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, WeightsError
from gpugraph.graph.nesting import Keys, keyed_leaves, map_nested
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError
from gpugraph.graph.sizes import Assumption, bind
from gpugraph.ops.declare import OPERATORS, members
from gpugraph.ops.mixing import without_bfloat16


@dataclass(frozen=True)
class Var:
    """A value of a program. -1 in `shape` marks a length that follows the inputs' shapes."""

    name: str
    shape: Shape
    dtype: VarType
    persistable: bool = False
    lod_level: int = 0


@dataclass(frozen=True, eq=False)
class Op:
    """One use of an operator, with the variable names in each of its slots."""

    type: str
    inputs: Mapping[str, Sequence[str]]
    outputs: Mapping[str, Sequence[str]]
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def input(self, slot: str) -> list[str]:
        return list(self.inputs.get(slot, ()))

    def output(self, slot: str) -> list[str]:
        return list(self.outputs.get(slot, ()))

    @property
    def input_names(self) -> list[str]:
        return list(self.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self.outputs)

    @property
    def input_arg_names(self) -> list[str]:
        return list(chain.from_iterable(self.inputs.values()))

    @property
    def output_arg_names(self) -> list[str]:
        return list(chain.from_iterable(self.outputs.values()))

    @property
    def attr_names(self) -> list[str]:
        return list(self.all_attrs())

    def all_attrs(self) -> dict[str, Any]:
        attrs = {**OPERATORS[self.type].defaults, **self.attrs}
        return {k: list(v) if isinstance(v, list | tuple) else v for k, v in attrs.items()}

    def has_attr(self, name: str) -> bool:
        return name in self.attrs or name in OPERATORS[self.type].defaults

    def attr(self, name: str) -> Any:
        value = self.attrs[name] if name in self.attrs else OPERATORS[self.type].defaults[name]
        return list(value) if isinstance(value, (list, tuple)) else value

    def _renamed(self, names: Mapping[str, str]) -> Op:
        inputs, outputs = (
            {slot: [names.get(name, name) for name in listed] for slot, listed in slots.items()}
            for slots in (self.inputs, self.outputs)
        )
        return Op(self.type, inputs, outputs, self.attrs)

    def __str__(self) -> str:
        attrs = [f"{name}={value!r}" for name, value in self.attrs.items()]
        arguments = ", ".join(self.input_arg_names + attrs)
        return f"{', '.join(self.output_arg_names)} = {self.type}({arguments})"

    def __repr__(self) -> str:
        return f"Op({shortened(str(self))})"


def run_op(op: Op, values: dict[str, Tensor], call: Callable[..., Any] | None = None) -> None:
    """Run `op` in the current mode, or `call` in its place, reading and extending `values`."""
    # Plain loops, since a loop of a static graph comes through here for each operator of each turn.
    declared, given = OPERATORS[op.type], op.inputs
    inputs: list[Any] = []
    for slot in declared.inputs:
        if not (names := given.get(slot.name)):
            inputs.append(None)
        else:
            inputs.append([values[name] for name in names] if slot.many else values[names[0]])
    while inputs and inputs[-1] is None and declared.inputs[len(inputs) - 1].optional:
        inputs.pop()
    returned = (call or declared.call)(*inputs, **op.attrs)
    grouped = []
    for source in declared.lod_slots:
        for name in given.get(source, ()):
            if lod_of(x := values[name]):
                grouped.append(x)
    if not grouped and isinstance(returned, Tensor):
        for name in op.outputs.get(declared.outputs[0].name, ()):
            values[name] = returned
        return
    # As in Paddle, rows keep their LoD through a program's operators, but not eager ones.
    if grouped and declared.shares_lod is None:
        sharing = members(declared.inputs[0], inputs[0])
        grouped = [sharing[0]]
        if declared.lod is not None:
            grouped = []
            with_lod(returned, declared.lod(sharing, {**declared.defaults, **op.attrs}))
    for slot, result in declared.results(returned):
        made, results = op.outputs.get(slot.name, ()), members(slot, result)
        if slot.many and len(made) != len(results):
            raise ShapeError(f"it gives {len(results)} parts, expected {len(made)}").about(op.type)
        values.update(zip(made, results, strict=False))
        if grouped:
            inherit(results, grouped)


@dataclass(frozen=True)
class Block:
    ops: list[Op]
    vars: dict[str, Var]
    idx: int = 0

    def __repr__(self) -> str:
        head = f"Block({counted(len(self.ops), 'operator')}, {counted(len(self.vars), 'variable')})"
        return bounded(head, list(map(str, self.ops)))

    def has_var(self, name: str) -> bool:
        return name in self.vars

    def var(self, name: str) -> Var:
        if name not in self.vars:
            raise ArgumentError(f"the program has no variable {name!r}")
        return self.vars[name]

    def all_parameters(self) -> list[Var]:
        return [var for var in self.vars.values() if var.persistable]


def on_place(value: Any, place: Place) -> Tensor:
    """An input to a program, as a tensor on `place`."""
    if isinstance(value, Holder):
        value = value._as_tensor()
    if isinstance(value, Tensor):
        if (x := without_bfloat16(value))._place is place:
            return x
        x._note_read()
        return with_lod(wrap(x._value_on(place), place), lod_of(x))
    if not is_array(value):
        raise ArgumentTypeError(
            f"an input must be a Tensor or an array, got {type(value).__name__}"
        )
    tensor = wrap(None, place)
    tensor._data, tensor._shared = import_array(value, place, None)
    return tensor


def check_feed(var: Var, shape: Shape, dtype: DType) -> None:
    """An input has the type and the rank of its variable. The lengths may differ."""
    if dtype != (wanted := numpy_dtype(var.dtype)):
        advice = conversion_advice(dtype, wanted)
        raise DTypeError(f"input {var.name!r} is {dtype}, expected {wanted}; {advice}")
    if len(shape) != len(var.shape):
        raise ShapeError(
            f"input {var.name!r} has shape {list(shape)}, expected {len(var.shape)} axes "
            f"like {list(var.shape)}; reshape it"
        )


def frozen(value: Any) -> Any:
    """A static program as a Program with its present weights. Anything else stays as it is."""
    return value._frozen() if hasattr(type(value), "_frozen") else value


def is_feed(value: Any) -> bool:
    return isinstance(value, Tensor | Holder) or is_array(value)


def arrays_on_place(nested: Any, place: Place) -> Any:
    """Nested inputs, with the tensors and arrays among them as tensors on `place`."""
    return map_nested(nested, lambda value: on_place(value, place) if is_feed(value) else value)


def one_or_list(outputs: list[Tensor]) -> Tensor | list[Tensor]:
    return outputs[0] if len(outputs) == 1 else outputs


def _by_result(assumptions: Iterable[Assumption]) -> dict[str, list[Assumption]]:
    bindings = defaultdict(list)
    for assumption in assumptions:
        if assumption.use:
            bindings[assumption.use.result].append(assumption)
    return dict(bindings)


class Program:
    """A graph with its weights. It belongs to no device, and running it never changes it."""

    def __init__(self) -> None:
        self.blocks = [Block([], {})]
        #: Each feed, with the dict keys that it was traced under.
        self._feeds: dict[str, Keys] = {}
        self._fetches: list[str] = []
        self._weights: dict[str, Tensor] = {}
        self._assumptions: list[Assumption] = []
        self._copies: dict[Place, dict[str, Any]] = {}
        self._random_seed = 0

    @classmethod
    def _assemble(
        cls,
        ops: Sequence[Op],
        variables: Iterable[Var],
        weights: Mapping[str, Tensor],
        feeds: Mapping[str, Keys],
        fetches: Sequence[str],
        assumptions: Sequence[Assumption],
    ) -> Program:
        """A program of those operators, variables and weights that the fetches need."""
        needed = set(fetches).union(*(a.variables for a in assumptions if not a.use))
        bindings = _by_result(assumptions)
        kept: list[Op] = []
        results: list[str] = []
        for op in reversed(ops):
            if not needed.isdisjoint(written := op.output_arg_names):
                kept.append(op)
                results += written
                needed.update(*op.inputs.values())
                needed.update(*(a.variables for a in bindings.get(written[0], ())))
        needed.update(feeds, results)
        program = cls()
        program.blocks = [Block(kept[::-1], {v.name: v for v in variables if v.name in needed})]
        program._feeds, program._fetches = dict(feeds), list(fetches)
        program._weights = {name: w for name, w in weights.items() if name in needed}
        made = set(results)
        program._assumptions = [a for a in assumptions if not a.use or a.use.result in made]
        return program

    @cached_property
    def _bound(self) -> dict[str, list[Assumption]]:
        return _by_result(self._assumptions)

    def _bindings(self, op: Op) -> Sequence[Assumption]:
        """The attributes of `op` that are computed from shapes."""
        return self._bound.get(op.output_arg_names[0], ()) if self._bound else ()

    @property
    def feed_names(self) -> list[str]:
        return list(self._feeds)

    @property
    def fetch_names(self) -> list[str]:
        return list(self._fetches)

    @property
    def ops(self) -> list[Op]:
        return self.global_block().ops

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def global_block(self) -> Block:
        return self.blocks[0]

    def block(self, index: int) -> Block:
        return self.blocks[index]

    def list_vars(self) -> list[Var]:
        return list(self.global_block().vars.values())

    def all_parameters(self) -> list[Var]:
        return self.global_block().all_parameters()

    @property
    def random_seed(self) -> int:
        """Setting it to anything but 0 calls `gpugraph.seed`."""
        return self._random_seed

    @random_seed.setter
    def random_seed(self, seed: int) -> None:
        if seed != 0:
            random.seed(seed)
        self._random_seed = seed

    if TYPE_CHECKING:  # formats/paddle/programs.py adds it
        save: ClassVar[Callable[[Program, str | PathLike[str]], None]]

    def _described(self, names: Sequence[str], most: int = 4) -> str:
        """Such as "image: float32[-1, 3, 224, 224]"."""
        variables = [self.global_block().vars[name] for name in names[:most]]
        shown = [
            f"{shortened(v.name, 48)}: {numpy_dtype(v.dtype)}{list(v.shape)}" for v in variables
        ]
        return ", ".join(shown) + (f" and {len(names) - most} more" if names[most:] else "")

    def __repr__(self) -> str:
        values = sum(math.prod(w._shape) for w in self._weights.values())
        return (
            f"Program(({self._described(self.feed_names)}) -> ({self._described(self._fetches)}), "
            f"{counted(len(self.ops), 'operator')}, {counted(len(self._weights), 'weight')} "
            f"with {counted(values, 'value')})"
        )

    def __str__(self) -> str:
        return "\n  ".join([repr(self), *(printable(str(op)) for op in self.ops)])

    def _repr_html_(self) -> str:
        rows = (
            (op.type, ", ".join(op.input_arg_names), self._described(op.output_arg_names, 1))
            for op in self.ops
        )
        return html_table(repr(self), ("Operator", "Inputs", "Outputs"), rows)

    def __getstate__(self) -> dict[str, Any]:
        """Weights go by way of the host, so that a pickle opens on a machine with no GPU."""
        weights = {name: on_place(w, CPUPlace()) for name, w in self._weights.items()}
        return {**vars(self), "_weights": weights, "_copies": {}}

    def _require(self, weights: Mapping[str, Tensor]) -> None:
        missing = [var.name for var in self.all_parameters() if var.name not in weights]
        if missing:
            raise WeightsError(f"the program has no value for {', '.join(map(repr, missing))}")

    def _with_weights(self, weights: Mapping[str, Tensor]) -> Program:
        """The same graph, with those of `weights` that it reads in place of its own."""
        stored = {var.name for var in self.all_parameters()}
        chosen = self._weights | {name: w for name, w in weights.items() if name in stored}
        self._require(chosen)
        variables = dict(self.global_block().vars)
        variables.update((name, Var(name, w._shape, w.dtype, True)) for name, w in chosen.items())
        return Program._assemble(
            self.ops, variables.values(), chosen, self._feeds, self._fetches, self._assumptions
        )

    def _weights_on(self, place: Place) -> dict[str, Any]:
        """The weights as frozen arrays, copied to `place` at most once."""
        if place not in self._copies:
            self._require(self._weights)
            freeze = place._backend.freeze
            self._copies[place] = {n: freeze(w._value_on(place)) for n, w in self._weights.items()}
        return self._copies[place]

    def _in_feed_order(self, inputs: Sequence[Any]) -> list[Any]:
        """The leaves of the inputs. Those in dicts go by their traced keys, or by feed name."""
        if len(inputs) == len(self._feeds) and {Tensor, np.ndarray}.issuperset(map(type, inputs)):
            return list(inputs)
        given = list(keyed_leaves(inputs))
        if len(given) != len(self._feeds):
            raise ArgumentError(
                f"the program takes {len(self._feeds)} inputs, {self.feed_names}, not {len(given)}"
            )
        if not any(keys for keys, _ in given):
            return [value for _, value in given]
        by_keys = defaultdict(list)
        for keys, value in given:
            by_keys[keys].append(value)
        ordered = []
        for name, keys in self._feeds.items():
            candidates = by_keys[keys] or by_keys[(name,)]
            if not candidates:
                raise ArgumentError(
                    f"no dict among the inputs has the key of input {name!r}; "
                    f"pass them in the order {self.feed_names}"
                )
            ordered.append(candidates.pop(0))
        return ordered

    def _check_feeds(self, feeds: Sequence[tuple[Shape, DType]]) -> None:
        for name, (shape, dtype) in zip(self._feeds, feeds, strict=True):
            check_feed(self.global_block().vars[name], shape, dtype)

    @cached_property
    def _schedule(self) -> tuple[dict[int, list[Assumption]], dict[int, list[str]]]:
        """What can be checked before each operator, and what can be freed after it."""
        born = {name: i + 1 for i, op in enumerate(self.ops) for name in op.output_arg_names}
        checks, frees = defaultdict(list), defaultdict(list)
        for assumption in (a for a in self._assumptions if not a.use):
            checks[max(born.get(name, 0) for name in assumption.variables)].append(assumption)
        last = {
            name: i
            for i, op in enumerate(self.ops)
            for name in op.input_arg_names + op.output_arg_names
        }
        for name in last.keys() - self._fetches:
            frees[last[name]].append(name)
        return dict(checks), dict(frees)

    def _run(
        self,
        place: Place,
        feeds: Sequence[Tensor],
        weights: Mapping[str, Any],
        step: Callable[[Op, dict[str, Tensor]], None] = run_op,
    ) -> list[Tensor]:
        """A weight is an array, or a tensor if it is to get gradients."""
        values = {n: w if isinstance(w, Tensor) else wrap(w, place) for n, w in weights.items()}
        values.update(zip(self._feeds, feeds, strict=True))
        # Through `shape`, so that a trace around this run takes over the assumptions and bindings.
        shapes = {name: tuple(values[name].shape) for name in self._feeds}
        checks, frees = self._schedule
        with switched(place=place, amp=None):
            for i, op in enumerate([*self.ops, None]):
                for assumption in checks.get(i, ()):
                    assumption.check(shapes)
                if op is None:
                    break
                if isinstance(place, RecordingPlace):
                    place.recorder.operator = op.type
                bindings = self._bindings(op)
                bound = replace(op, attrs=bind(op.attrs, bindings, shapes)) if bindings else op
                try:
                    step(bound, values)
                except UnknownValueError as error:
                    error.op = op
                    raise
                if self._assumptions:
                    shapes.update((name, tuple(values[name].shape)) for name in op.output_arg_names)
                for name in frees.get(i, ()):
                    del values[name]
        return [values[name] for name in self._fetches]

    def __call__(self, *inputs: Any) -> Tensor | list[Tensor]:
        """Run on tensors or arrays in feed order, on the guard's place or else the CPU."""
        place = state.place or CPUPlace()
        feeds = [on_place(value, place) for value in self._in_feed_order(inputs)]
        self._check_feeds([(x._shape, x._dtype) for x in feeds])
        return one_or_list(self._run(place, feeds, self._weights_on(place)))
