"""Reads the JSON programs of Paddle 3.

Operators keep PIR's names. Their slots are the positions "0", "1", and so on. The built-in
operators that only bundle and unbundle tensors disappear: a slot then holds several variables.
"""

from __future__ import annotations

import json
import math
import re
import reprlib
from dataclasses import replace
from typing import Any, TypeVar

from gpugraph.core.dtypes import VarType
from gpugraph.errors import FormatError
from gpugraph.formats.paddle.description import DEEPEST, ArrayVar, Body, Description, Implied
from gpugraph.graph.program import Op, Var

T = TypeVar("T")

_NEWEST_VERSION = 4
_ELEMENTS = {
    "0.t_bool": VarType.BOOL,
    "0.t_i8": VarType.INT8,
    "0.t_ui8": VarType.UINT8,
    "0.t_i16": VarType.INT16,
    "0.t_i32": VarType.INT32,
    "0.t_i64": VarType.INT64,
    "0.t_f16": VarType.FP16,
    "0.t_bf16": VarType.FP32,  # which holds it exactly
    "0.t_f32": VarType.FP32,
    "0.t_f64": VarType.FP64,
}
#: The types of the parts of complex tensors, which may only lie inside a program.
_COMPLEX = {"0.t_c64": VarType.FP32, "0.t_c128": VarType.FP64}
#: Marks the dropout state of a recurrent layer. It is stored only if its first flag says so.
_NOT_STORED = "__non_persistable"
#: JSON has no such numbers, so they are spelled out.
_SPECIAL = {"NaN": math.nan, "INF": math.inf, "-INF": -math.inf}


class _Malformed(Exception):
    pass


def _expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise _Malformed(f"{what} is {reprlib.repr(value)}, expected {kind.__name__}")
    return value


def _field(holder: Any, key: str, kind: type[T]) -> T:
    return _expect(_expect(holder, dict, f"what holds {key!r}").get(key), kind, repr(key))


def _attribute(tagged: Any) -> Any:
    if _field(tagged, "#", str) == "0.a_array":
        return [_attribute(item) for item in _field(tagged, "D", list)]
    if "VD" in tagged:
        return _SPECIAL.get(_field(tagged, "VD", str), tagged["VD"])
    value = tagged.get("D")
    if tagged["#"] == "1.a_scalar" and isinstance(value, list) and len(value) == 2:
        return value[1]  # after its element type
    return value


class _Reader:
    def __init__(self, ops: list[Any]) -> None:
        self.ops: list[Op] = []
        self.vars: dict[str, Var] = {}
        self.feeds: list[str] = []
        self.fetches: list[tuple[int, str]] = []
        #: The variables that each of the file's numbers stands for; 0 is an omitted input.
        self._values: dict[int, list[str]] = {0: []}
        self._depth = 0
        for op in ops:
            self._read(op)

    def _declare(
        self, name: str, type: Any, persistable: bool = False, fed: bool = False
    ) -> list[str]:
        kind = _field(type, "#", str)
        if kind == "0.t_vec":
            parts = enumerate(_field(type, "D", list))
            return [each for i, part in parts for each in self._declare(f"{name}.{i}", part)]
        var = Var(name, (), VarType.FP32, persistable)
        if kind == "0.t_dtensor" or kind.endswith("tensor_array"):
            element, dims, *_ = *_field(type, "D", list), None, None
            shape = tuple(_expect(n, int, "a length") for n in _expect(dims, list, "a shape"))
            known = _ELEMENTS if persistable or fed else _ELEMENTS | _COMPLEX
            dtype = known.get(_field(element, "#", str))
            if dtype is None:
                kind = reprlib.repr(element["#"].removeprefix("0.t_"))
                raise _Malformed(f"{name!r} has the unsupported element type {kind}")
            var = (Var if kind == "0.t_dtensor" else ArrayVar)(name, shape, dtype, persistable)
        if self.vars.setdefault(name, var) is not var and not (
            self.vars[name] == var and persistable
        ):
            raise _Malformed(f"two values are named {name!r}")
        return [name]

    def _define(self, result: Any, names: list[str]) -> list[str]:
        # Results that are omitted have the number 0, and a block's arguments negative ones.
        if (number := _field(result, "%", int)) != 0:
            self._values[number] = names
        return names

    def _result(self, result: Any, name: str | None = None, persistable: bool = False) -> list[str]:
        number, type = _field(result, "%", int), _field(result, "TT", dict)
        if number == 0 or type.get("#") == "NULL":
            return self._define(result, [])
        names = self._declare(name or f"value_{number}", type, persistable, fed=bool(name))
        return self._define(result, names)

    def _operand(self, operand: Any) -> list[str]:
        if (number := _field(operand, "%", int)) not in self._values:
            raise _Malformed(f"value {number} is read before it is defined")
        return self._values[number]

    def _assign(self, sources: list[str], targets: list[str]) -> None:
        """All at once, so that two variables may swap."""
        if len(sources) != len(targets):
            raise _Malformed(f"a block passes on {len(sources)} values, expected {len(targets)}")
        pairs = [pair for pair in zip(sources, targets, strict=True) if pair[0] != pair[1]]
        held = [self._twin(source) if source in targets else source for source, _ in pairs]
        for source, (_, target) in zip(held, pairs, strict=True):
            self.ops.append(Implied("assign", {"0": [source]}, {"0": [target]}))

    def _twin(self, name: str) -> str:
        twin = f"{name}.copy_{len(self.vars)}"
        self.vars[twin] = replace(self.vars[name], name=twin, persistable=False)
        self.ops.append(Implied("assign", {"0": [name]}, {"0": [twin]}))
        return twin

    def _body(self, region: Any, arguments: list[str], results: list[str]) -> Body:
        """A region as a block of a ProgramDesc: what it yields, it assigns to `results`."""
        if self._depth == DEEPEST:
            raise _Malformed("it is nested too deeply")
        outside, known = (self.ops, self._values), len(self.vars)
        self.ops, self._values, self._depth = [], dict(self._values), self._depth + 1
        for block in _field(region, "blocks", list)[:1]:
            for argument, name in zip(_field(block, "args", list), arguments, strict=True):
                self._values[_field(argument, "#", int)] = [name]
            for op in _field(block, "ops", list):
                if _field(op, "#", str) == "2.yield":
                    yielded = [n for x in _field(op, "I", list) for n in self._operand(x)]
                    self._assign(yielded, results)
                else:
                    self._read(op)
        own = [name for name in list(self.vars)[known:] if not self.vars[name].persistable]
        body = Body(self.ops, {name: self.vars.pop(name) for name in own})
        (self.ops, self._values), self._depth = outside, self._depth - 1
        return body

    def _control(self, kind: str, op: Any, operands: list[str]) -> None:
        results = [name for result in _field(op, "O", list) for name in self._result(result)]
        regions = _field(op, "regions", list)
        if not operands or len(regions) != (1 if kind == "while" else 2):
            raise _Malformed(f"a {kind} has {len(operands)} inputs and {len(regions)} regions")
        if kind == "while":
            condition = self._twin(operands[0])
            self._assign(operands[1:], results)
            blocks = [self._body(regions[0], results, [condition, *results])]
        else:
            condition, blocks = operands[0], [self._body(region, [], results) for region in regions]
        attrs = dict(zip(("sub_block", "else_block"), blocks, strict=False))
        self.ops.append(Op(kind, {"Cond": [condition]}, {"Out": results}, attrs))

    def _changed(self, kind: str, inputs: list[list[str]], outputs: list[str]) -> list[str]:
        """The variables that an operator overwrites with its first result, if any.

        Batch norm and quantisers are marked so for their state, and a reshape leaves the old shape.
        """
        if kind == "1.array_pop" and inputs:
            return inputs[0]
        if not kind.endswith("_") or re.search("batch_norm|quantize|abs_max", kind) or not inputs:
            return []
        if kind in ("1.assign_out_", "1.array_write_"):
            return inputs[-1 if kind == "1.assign_out_" else 0]
        old, new = ([self.vars[name].shape for name in x] for x in (inputs[0], outputs))
        return inputs[0] if old == new else []

    def _read(self, op: Any) -> None:
        kind = _field(op, "#", str)
        if kind == "p":
            name = next(iter(_field(op, "A", list)[3:]), None)
            is_idle = _expect(name, str, "a parameter's name").endswith(_NOT_STORED)
            if not is_idle or _expect(op.get("OA", []), list, "'OA'")[:1] == [1]:
                self._result(_field(op, "O", dict), name, True)
            if is_idle:
                self._define(_field(op, "O", dict), [])
            return
        attrs = {
            _field(item, "N", str): _attribute(_field(item, "AT", dict))
            for item in _expect(op.get("A", []), list, "'A'")
        }
        inputs = [self._operand(operand) for operand in _field(op, "I", list)]
        flat, results = [name for names in inputs for name in names], _field(op, "O", list)
        if kind in ("1.data", "1.feed") and len(results) == 1:
            self.feeds += self._result(results[0], _field(attrs, "name", str))
        elif kind == "1.fetch" and len(flat) == len(results) == 1:
            name = _field(attrs, "name", str)
            if name in self.vars:  # Paddle may give an output the name of an input
                name = f"{name}.{len(self.fetches)}"
            self._declare(name, _field(results[0], "TT", dict))
            self.ops.append(Op("assign", {"0": flat}, {"0": [name]}))
            self.fetches.append((_field(attrs, "col", int), name))
        elif kind == "0.combine" and len(results) == 1:
            self._define(results[0], flat)
        elif kind == "0.split" and len(results) == len(flat):
            for result, name in zip(results, flat, strict=True):
                self._define(result, [name])
        elif kind == "0.slice" and len(results) == 1:
            self._define(results[0], flat[_field(attrs, "index", int) :][:1])
        elif kind in ("1.if", "1.while"):
            self._control(kind.removeprefix("1."), op, flat)
        else:
            slots = {str(i): names for i, names in enumerate(inputs)}
            outputs = {str(i): self._result(result) for i, result in enumerate(results)}
            # Whoever reads the input of an operator that works in place sees the result.
            if results and (changed := self._changed(kind, inputs, outputs["0"])):
                outputs["0"] = self._define(results[0], changed)
            if kind == "1.select_input":
                slots = {"0": flat[:1], "1": flat[1:]}
            self.ops.append(Op(kind.removeprefix("1."), slots, outputs, attrs))


def parse(data: bytes, name: object) -> Description:
    """The program in `data`. Errors call it `name`."""
    try:
        top = json.loads(data)
        header = _field(top, "base_code", dict)
        if header.get("magic") != "pir":
            raise _Malformed("it lacks the mark 'pir'")
        if not 0 <= (version := _field(header, "version", int)) <= _NEWEST_VERSION:
            raise _Malformed(f"its version is {version}, expected at most {_NEWEST_VERSION}")
        holder = _field(top, "program", dict)
        for level in ("regions", "blocks"):
            holder = _expect(next(iter(_field(holder, level, list)), None), dict, level)
        reader = _Reader(_field(holder, "ops", list))
    except RecursionError:
        raise FormatError(f"{name} is not a valid PIR program: it is nested too deeply") from None
    except (_Malformed, ValueError) as error:
        raise FormatError(f"{name} is not a valid PIR program: {error}") from None
    fetches = [fetch for _, fetch in sorted(reader.fetches)]
    return Description("PIR", 0, reader.ops, reader.vars, reader.feeds, fetches)
