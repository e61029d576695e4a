"""Adapters for tensor arrays. The value of an array describes its items, once it has any."""

from __future__ import annotations

from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.blocks import either
from gpugraph.formats.paddle.importers.builder import (
    Builder,
    Computed,
    ImportedVar,
    Step,
    Unsupported,
)
from gpugraph.formats.paddle.importers.node import ADAPTERS, Adapter, Node, Result, adapter

#: For the operators that take arrays. Some have another adapter for tensors.
ARRAY_ADAPTERS: dict[str, Adapter] = {}


def _step(g: Builder, type: str, out: ImportedVar, **inputs: ImportedVar) -> ImportedVar:
    g.steps.append(Step(type, {slot: [x] for slot, x in inputs.items()}, {"Out": [out]}, {}))
    return out


def created(g: Builder, dtype: VarType) -> ImportedVar:
    out = ImportedVar((), dtype, array=True)
    g.steps.append(Step("create_array", {}, {"Out": [out]}, {"dtype": int(dtype)}))
    return out


def _array(n: Node, slot: str = "X") -> ImportedVar:
    if not (array := n.input(slot)).array:
        raise Unsupported(f"input {slot} is not a tensor array")
    return array


def _item(g: Builder, array: ImportedVar, index: ImportedVar) -> ImportedVar:
    out = ImportedVar((-1,) * max(array.rank, 1), array.dtype)
    return _step(g, "array_read", out, Array=array, I=index)


def _length(g: Builder, array: ImportedVar) -> ImportedVar:
    return _step(g, "array_length", ImportedVar((1,), VarType.INT64), Array=array)


@adapter("create_array")
def _create(g: Builder, n: Node) -> Result:
    n.ignore("dtype")  # which may be undefined; the first item decides
    return created(g, VarType.FP32)


def _write(g: Builder, n: Node) -> Result:
    array, x = _array(n, "Array"), n.input()
    if x.array:
        raise Unsupported("it puts one tensor array in another")
    out = either([replace(x, array=True), array])
    return _step(g, "array_write", out, Array=array, X=x, I=n.input("I"))


def _bound(g: Builder, n: Node, name: str) -> ImportedVar:
    slot = f"{name.title()}Tensor"
    given = n.sizes(name, f"{slot}List", slot)
    if len(given.values if isinstance(given, Computed) else given) != 1:
        raise Unsupported(f"{name} is not one position in the array")
    if isinstance(given, Computed):
        return g.cast(given.values[0], VarType.INT64)
    return g.number(given[0], VarType.INT64)


def _slice(g: Builder, n: Node) -> Result:
    array, start = _array(n, "Input"), _bound(g, n, "starts")
    n.ignore("axes")
    if n.get("decrease_axis", "Sequence[int]", []):
        n.ignore("ends", "EndsTensor", "EndsTensorList")
        behind = g.cast(g.op("less_than", start, g.number(0, VarType.INT64)), VarType.INT64)
        shift = g.op("elementwise_mul", behind, _length(g, array))
        return _item(g, array, g.op("elementwise_add", start, shift))
    end = _bound(g, n, "ends")
    return _step(g, "array_slice", either([array]), Array=array, Start=start, End=end)


def _pop(g: Builder, n: Node) -> Result:
    array, index = _array(n), n.get("index", "int", -1)
    if index not in (0, -1):
        raise Unsupported(f"it removes item {index} of a list, and only the first or last can be")
    zero, one, length = g.number(0, VarType.INT64), g.number(1, VarType.INT64), _length(g, array)
    last = g.op("elementwise_sub", length, one)
    at, start, end = (zero, one, length) if index == 0 else (last, zero, last)
    item = _item(g, array, at)
    item.misstated = not array.scalar  # Paddle states that every item has no axes
    rest = _step(g, "array_slice", either([array]), Array=array, Start=start, End=end)
    return {"Rest": rest, "Out": item}


def _to_tensor(g: Builder, n: Node) -> Result:
    array, axis = _array(n), n.get("axis", "int", 0)
    stacks = n.get("use_stack", "bool", False)
    if stacks and array.scalar:  # ours have the axis already
        stacks, axis = False, 0
    out = ImportedVar((-1,) * (max(array.rank, 1) + stacks), array.dtype)
    outputs = {"Out": [out], "OutIndex": [ImportedVar((-1,), VarType.INT32)]}
    attrs = {"axis": axis, "use_stack": stacks}
    g.steps.append(Step("array_to_tensor", {"Array": [array]}, outputs, attrs))
    return outputs


def _sentences(g: Builder, n: Node) -> Result:
    ids, scores = _array(n, "Ids"), _array(n, "Scores")
    outputs = {
        "SentenceIds": [ImportedVar((-1,), VarType.INT64)],
        "SentenceScores": [ImportedVar((-1,), scores.dtype)],
    }
    attrs = {name: n.get(name, "int") for name in ("beam_size", "end_id")}
    g.steps.append(Step("beam_search_decode", {"Ids": [ids], "Scores": [scores]}, outputs, attrs))
    return outputs


@adapter("select_input")
def _select(g: Builder, n: Node) -> Result:
    choices, mask = n.many("X"), n.input("Mask")
    if not choices:
        raise Unsupported("it has nothing to choose from")
    out = either(choices[::-1])
    g.steps.append(Step("select_input", {"X": choices, "Mask": [mask]}, {"Out": [out]}, {}))
    return out


ARRAY_ADAPTERS |= {
    "write_to_array": _write,
    "read_from_array": lambda g, n: _item(g, _array(n), n.input("I")),
    "lod_array_length": lambda g, n: _length(g, _array(n)),
    "array_pop": _pop,
    "beam_search_decode": _sentences,
    "tensor_array_to_tensor": _to_tensor,
}
ADAPTERS.update(ARRAY_ADAPTERS)
ARRAY_ADAPTERS |= {"slice": _slice, "assign": lambda g, n: _array(n), "select_input": _select}
