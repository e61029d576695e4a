"""Appends a declared operator to a program, when it is called outside a guard."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.dtypes import TENSOR_TYPES, VarType
from gpugraph.core.exchange import import_array
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import outside_guard, state, switched
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentTypeError
from gpugraph.graph.nesting import map_nested
from gpugraph.graph.recorder import RecordingPlace
from gpugraph.ops import declare
from gpugraph.ops.declare import members
from gpugraph.static import inference, naming
from gpugraph.static.block import Block
from gpugraph.static.frame import Frame
from gpugraph.static.freezing import Freezer
from gpugraph.static.operator import Action, Operator
from gpugraph.static.program import current_block, default_main_program, default_startup_program
from gpugraph.static.variable import NOWHERE, Variable

_TAKE_ARRAYS = "array_to_lod_tensor", "beam_search_decode"
#: What is built in place of an operator on tensors, if its input is an array. See arrays.py.
ON_ARRAYS: dict[str, Callable[..., Any]] = {}


def _block_for(inputs: Sequence[Variable]) -> Block:
    """The current block, unless the inputs are another program's and `x + y` or the like asks."""
    block = current_block()
    if state.block is None:
        for x in inputs:
            if x.block.program is block.program:
                break
            is_known = x.persistable or block._find_var_recursive(x.name) is not None
            if not is_known or naming.in_python_operator():
                return x.block.program.current_block()
    return block


def known(x: Variable, what: str) -> NDArray[Any]:
    """The values of a variable that was last filled with a constant, in the present block."""
    if (op := x.op) is not None and op.block is current_block() and not op.input_arg_names:
        if isinstance(op.action, Values):
            return op.action.array
        if op.type == "fill_constant":
            return np.full(x.shape, op.attr("value"), x._dtype)
    raise ArgumentTypeError(
        f"{what} must be known when the program is built, got the Variable {x.name}"
    )


def as_variables(values: Sequence[Any]) -> list[Variable]:
    """For a slot that takes a list of integers. Plain ones stay known to shape inference."""

    def made(n: int) -> Variable:
        dtype = VarType.INT32 if abs(n) < 2**31 else VarType.INT64
        var: Variable = declare.OPERATORS["fill_constant"].call(shape=[1], dtype=dtype, value=n)
        var._numbers, var.stop_gradient = (n,), True
        return var

    block = _block_for([x for x in values if isinstance(x, Variable)])
    with switched(block=block):
        return [x if isinstance(x, Variable) else made(int(x)) for x in values]


def _overriding(
    declared: declare.Operator, inputs: Sequence[Any], attrs: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Move each attribute that is a variable, or holds some, into the slot that replaces it."""
    inputs, attrs = list(inputs), dict(attrs)
    for name in dict.fromkeys(declared.overrides.values()):
        value: Any = attrs.get(name)
        is_list = isinstance(value, list | tuple)
        if not any(isinstance(x, Variable) for x in (value if is_list else [value])):
            continue
        slots = [s for s in declared.inputs if declared.overrides.get(s.name) == name]
        slot = next((s for s in slots if s.many == is_list), slots[0])
        given: list[Any] = as_variables(value) if is_list else [value]
        if is_list:  # as in Paddle, whose programs keep the plain numbers there
            attrs[name] = [-1 if isinstance(x, Variable) else x for x in value]
        else:
            del attrs[name]
            if name not in declared.defaults:
                attrs[name] = [] if declared.attributes[name].startswith("Sequence") else 0
        if not slot.many and len(given) > 1:
            given = [declare.OPERATORS["concat"].call([x.astype("int32") for x in given])]
        inputs += [None] * ((index := declared.inputs.index(slot)) + 1 - len(inputs))
        inputs[index] = given if slot.many else given[0]
    return inputs, attrs


def _aligns_batches(declared: declare.Operator, given: Mapping[str, Sequence[Variable]]) -> bool:
    """In `x + y` and the like, Paddle lines up the first axes if that of `y` is unknown."""
    if "axis" not in declared.attributes or list(given) != ["X", "Y"]:
        return False
    (x,), (y,) = given.values()
    return y.shape[:1] == (-1,) and len(x.shape) != len(y.shape) and naming.in_python_operator()


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, Variable):
        return known(value, name).item()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(x, name) for x in value] if isinstance(value, list | tuple | range) else value


def _lod_level(
    declared: declare.Operator,
    inputs: Mapping[str, Sequence[Variable]],
    attrs: Mapping[str, Any],
    slot: str,
    result: Variable,
) -> int:
    if declared.lod_level is not None:
        levels = {s.name: [x.lod_level for x in inputs.get(s.name, ())] for s in declared.inputs}
        return declared.lod_level(levels, {**declared.defaults, **attrs}).get(slot, 0)
    sharing = [x for name in declared.lod_slots for x in inputs.get(name, ())]
    if declared.lod is not None:
        empty = [with_lod(wrap(x._data, NOWHERE), ((0, 0),) * x.lod_level) for x in sharing]
        applies = any(map(lod_of, empty)) and all(x.shape for x in sharing)
        return len(declared.lod(empty, {**declared.defaults, **attrs})) if applies else 0
    sharing = sharing[:1] if declared.shares_lod is None else sharing
    return next(
        (x.lod_level for x in sharing if x.lod_level and x.shape[:1] == result.shape[:1]), 0
    )


def temporary(
    block: Block, shape: Sequence[int] | None, dtype: Any, type: str | None = None
) -> Variable:
    """A variable for the result of an operator that is about to be added."""
    var = Variable(block, name=naming.temporary(type), shape=shape, dtype=dtype)
    var._made_in = naming.entry_call()
    return var


def _skip_names(count: int) -> None:
    for _ in range(count):
        naming.temporary()


def _has_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_array, value))
    return isinstance(value, Variable) and value.type == VarType.LOD_TENSOR_ARRAY


def _captured(x: Any) -> Any:
    has_values = isinstance(x, Tensor) and not x._is_symbolic
    return state.translation.captured(x) if has_values else x


def _append(declared: declare.Operator, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    if state.translation is not None:
        inputs, attrs = map_nested([inputs, attrs], _captured)
    if declared.type not in _TAKE_ARRAYS and any(map(_has_array, inputs)):
        if declared.type not in ON_ARRAYS:
            raise ArgumentTypeError(f"{declared.type}: an input is a tensor array; use array_read")
        return ON_ARRAYS[declared.type](inputs[0], **attrs)
    if declared.overrides:
        inputs, attrs = _overriding(declared, inputs, attrs)
    for value in inputs:
        for x in value if isinstance(value, list | tuple) else [value]:
            if isinstance(x, Tensor) and not x._is_symbolic:
                raise outside_guard(f"{declared.type} on a tensor with values")
    declare.check_inputs(declared, inputs, NOWHERE)
    given = {slot.name: members(slot, x) for slot, x in zip(declared.inputs, inputs, strict=False)}
    block = _block_for([x for slot in given.values() for x in slot])
    given = {slot: [block.own(x) for x in listed] for slot, listed in given.items()}
    attrs = {name: _plain(value, f"{declared.type}: {name}") for name, value in attrs.items()}
    if state.translation is None and _aligns_batches(declared, given):
        attrs["axis"] = 0
    results = inference.results(declared, list(given.values()), attrs)

    before, after = naming.SPARE_TEMPORARIES.get(declared.type, (0, 0))
    _skip_names(before)
    made: dict[str, Sequence[Variable]] = {}
    for slot, described in zip(declared.outputs, results, strict=True):
        if slot.name in declared.updates:
            made[slot.name] = given[declared.updates[slot.name]] if described else []
            continue
        made[slot.name] = [
            temporary(block, each.shape, each.dtype, declared.type) for each in described
        ]
        for var in made[slot.name]:
            var.lod_level = _lod_level(declared, given, attrs, slot.name, var)
    _skip_names(after)
    names = [{slot: [x.name for x in xs] for slot, xs in side.items()} for side in (given, made)]
    block.add(Operator(block, declared.type, names[0], names[1], attrs))
    returned = [
        made[slot.name] if slot.many else next(iter(made[slot.name]), None)
        for slot in declared.outputs
    ]
    return tuple(returned) if len(returned) > 1 else returned[0]


declare.Building.append = _append


class Values(Action):
    """Gives an array that was known when the program was built."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self._copies: dict[Place, Any] = {}

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        place = frame.place
        if (array := self._copies.get(place)) is None:
            array = place._upload(self.array)
            if not isinstance(place, RecordingPlace):
                array = self._copies[place] = place._backend.freeze(array)
        frame[ops[0].output_arg_names[0]] = wrap(array, place)

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        freezer.constant(op.output_arg_names[0], self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return Values, (self.array,)


def constant(values: Any) -> Variable:
    """A variable with the present values of an array."""
    array, _ = import_array(values, CPUPlace(), False)
    block = current_block()
    var = temporary(block, array.shape, array.dtype)
    attrs = {"shape": list(array.shape), "dtype": TENSOR_TYPES[array.dtype]}
    block.add(Operator(block, "assign_value", {}, {"Out": [var.name]}, attrs, Values(array)))
    return var


def initialize(var: Variable, block: Block, make: Callable[[], Tensor]) -> Operator:
    """Put the operators of `make` at the start of `block`, with their result in `var`."""
    with block.building(0):
        block.own(var)._become(make())
        added = block.ops[: block._end]
    if seed := block.program.random_seed:
        for op in added:
            # Each run of a seeded program gives the same weights, but no two weights are alike.
            if op.has_attr("seed") and not op.attr("seed"):
                op._set_attr("seed", zlib.crc32(f"{seed} {var.name}".encode()) // 2 + 1)
    return added[-1]


def persistent(
    name: str, shape: Sequence[int], dtype: Any, initializer: Any, **settings: Any
) -> Variable:
    """A persistable variable of the main program, which the startup program gives a value."""
    declared = {"name": name, "shape": shape, "dtype": dtype, "persistable": True, **settings}
    var: Variable = default_main_program().global_block().create_var(**declared)
    default_startup_program().global_block().create_var(**declared, initializer=initializer)
    return var
