"""Operators as a graph in Graphviz's language, DOT.

Text from a file appears only inside labels, escaped. Nodes are named by number.
"""

from __future__ import annotations

import html
import textwrap
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpugraph.core.display import shortened
from gpugraph.formats.paddle.description import Body, Description, Implied
from gpugraph.graph.program import Op, Program, Var

GREEN, AMBER, RED = "#c8ebc8", "#ffdf99", "#ffb8b8"
_BLUE, _GREY, _PALE = "#d6e4f7", "#e4e4e4", "#f8f8f8"
#: Each starts a box. What follows it and keeps its shape is listed under it.
_PRODUCTS = ("conv", "depthwise_conv", "matmul", "mul", "fc", "lookup_table", "embedding", "rnn")
#: With free lengths, these may seem to keep a shape.
_RESIZING = ("interp", "pad", "pool", "slice")
#: Where these read only constants, they are part of a weight rather than of the network.
_PREPARING = frozenset(
    {"assign", "assign_value", "cast", "fill_any_like", "fill_constant", "full", "full_int_array"}
    | {"reshape", "squeeze", "transpose", "unsqueeze"}
)
#: Beyond so many boxes, `dot` is told to settle for a rougher layout, or it would take minutes.
_LARGE = 500
#: A value with more readers, such as a mask, is repeated above each. Its edges would span the
#: picture, and their layout takes time that grows with the square of their number.
_MOST_READERS = 10


class Mark(NamedTuple):
    colour: str
    note: str


@dataclass(eq=False)
class _Box:
    number: int
    #: Rows of an HTML-like table.
    rows: list[str]
    #: The blocks that it lies in, outermost first, each with its number and title.
    blocks: tuple[tuple[int, str], ...]
    #: Whether an operator that alone reads its result may be listed in it.
    open: bool = False
    sources: list[tuple[_Box, str]] = field(default_factory=list)


@dataclass(eq=False)
class _Value:
    """One assignment to a name: a file may reuse names. A constant has no box."""

    box: _Box | None
    shape: tuple[int, ...]
    is_weight: bool = False


def _text(text: str, most: int = 48) -> str:
    # Graphviz expands backslash sequences, such as \N, even in HTML-like labels.
    return html.escape(shortened(text, most)).replace("\\", "\\\\") or " "


def _lengths(shape: Sequence[int]) -> str:
    return shortened("\N{MULTIPLICATION SIGN}".join("?" if n < 0 else str(n) for n in shape), 40)


def _small(text: str) -> str:
    return f'<font point-size="10" color="#444444">{_text(text, 64)}</font>'


def _row(colour: str, title: str, detail: str = "", note: str = "") -> str:
    cell = _text(title) + (f"  {_small(detail)}" if detail else "")
    lines = textwrap.wrap(shortened(note, 240), 44, break_on_hyphens=False)
    cell += "".join(f"<br/>{_small(line)}" for line in lines)
    return f'<tr><td bgcolor="{colour}">{cell}</td></tr>'


def _kind(op: Op) -> str:
    """The type without the dialect, version or in-place mark that it may have."""
    return op.type.rpartition(".")[2].rstrip("_").removesuffix("_v2").removesuffix("2")


def _is_product(op: Op) -> bool:
    return _kind(op).startswith(_PRODUCTS) and not _kind(op).startswith("multi")


def _detail(op: Op, values: Sequence[_Value]) -> str:
    words = []
    if _is_product(op):
        words += [_lengths(value.shape) for value in values if value.is_weight][:1]
    if isinstance(pooling := op.attrs.get("pooling_type"), str):
        modes = [mode for mode in ("global_pooling", "adaptive") if op.attrs.get(mode) is True]
        words.append(" ".join([*modes[:1], pooling]).replace("_pooling", ""))
    for name, word in (("strides", "stride"), ("dilations", "dilation"), ("groups", "groups")):
        value = op.attrs.get(name, 1)
        numbers = list(value) if isinstance(value, list | tuple) else [value]
        if all(isinstance(n, int) for n in numbers) and any(n > 1 for n in numbers):
            words.append(f"{word} {_lengths(numbers[:1] if len(set(numbers)) == 1 else numbers)}")
    return ", ".join(words)


def _inner(op: Op) -> dict[str, Body | Program]:
    return {name: x for name, x in op.attrs.items() if isinstance(x, Body | Program)}


def _reads(ops: Sequence[Op]) -> Counter[str]:
    found = Counter(name for op in ops for name in set(op.input_arg_names))
    for op in ops:
        for block in _inner(op).values():
            found.update(_reads(block.ops) if isinstance(block, Body) else ())
    return found


class _Scope(NamedTuple):
    values: ChainMap[str, _Value]
    variables: Mapping[str, Var]
    #: How many operators and outputs read each name.
    readers: Counter[str]
    blocks: tuple[tuple[int, str], ...] = ()

    def shape(self, name: str) -> tuple[int, ...]:
        return self.variables[name].shape if name in self.variables else ()

    def is_stored(self, name: str) -> bool:
        return name in self.variables and self.variables[name].persistable

    def read(self, name: str) -> _Value:
        return self.values.get(name) or _Value(None, self.shape(name), is_weight=True)


class _Drawing:
    def __init__(self, marks: Mapping[Op, Mark]) -> None:
        self.marks, self.blocks = marks, 0
        self.boxes: list[_Box] = []

    def box(self, row: str, scope: _Scope, values: Sequence[_Value] = ()) -> _Box:
        box = _Box(len(self.boxes), [row], scope.blocks)
        box.sources = [(x.box, _lengths(x.shape)) for x in dict.fromkeys(values) if x.box]
        self.boxes.append(box)
        return box

    def _block(self, op: Op, title: str, block: Body | Program, outer: _Scope) -> dict[str, _Value]:
        """Draws a block, and gives what leaves it."""
        self.blocks += 1
        blocks = (*outer.blocks, (self.blocks, f"{op.type}: {title}"))
        if isinstance(block, Body):
            variables = {**outer.variables, **block.vars}
            scope = _Scope(outer.values.new_child(), variables, outer.readers, blocks)
        else:
            given = map(outer.read, op.input("State") + op.input("X"))
            values = ChainMap(dict(zip(block.feed_names, given, strict=False)))
            readers = _reads(block.ops) + Counter(block.fetch_names)
            scope = _Scope(values, block.global_block().vars, readers, blocks)
        for each in block.ops:
            self.add(each, scope)
        if isinstance(block, Program):
            return {name: scope.read(name) for name in block.fetch_names}
        return {name: x for name, x in scope.values.maps[0].items() if name not in block.vars}

    def add(self, op: Op, scope: _Scope) -> None:
        names, written, mark = op.input_arg_names, op.output_arg_names, self.marks.get(op)
        values, inner = list(map(scope.read, names)), _inner(op)
        if isinstance(op, Implied) and len(values) == len(written) and not mark:
            scope.values.update(zip(written, values, strict=True))
            return
        flowing = {name: x for name, x in zip(names, values, strict=True) if x.box}
        # In a loop, what starts as a constant may not stay one.
        fixed = not flowing and (not scope.blocks or all(x.is_weight for x in values))
        if fixed and not mark and _kind(op) in _PREPARING:
            is_weight = any(x.is_weight for x in values)
            scope.values.update((n, _Value(None, scope.shape(n), is_weight)) for n in written)
            return
        colour, note = mark or (_BLUE if _is_product(op) else _PALE, "")
        row = _row(colour, op.type, _detail(op, values), note)
        first = len(self.boxes)
        for title, block in inner.items():
            leaving = self._block(op, title, block, scope)
            values += leaving.values()
            written += leaving if isinstance(block, Body) else ()
        # What a block reads already has an edge into it.
        inside = {source for box in self.boxes[first:] for source, _ in box.sources}
        values = [x for x in values if x.box and (x.box.number >= first or x.box not in inside)]
        # Batch norm names its statistics as outputs too, and they stay weights.
        written = [name for name in written if not scope.is_stored(name)]
        used = [name for name in written if scope.readers[name]]
        box = None
        if len(flowing) == 1 and not inner and not _is_product(op):
            ((name, x),) = flowing.items()
            keeps_shape = bool(x.shape) and [x.shape] == list(map(scope.shape, used))
            keeps_shape &= not any(word in op.type for word in _RESIZING)
            alone = scope.readers[name] == 1
            if keeps_shape and alone and x.box and x.box.open and x.box.blocks == scope.blocks:
                box = x.box
                box.rows.append(row)
        box = box or self.box(row, scope, values)
        box.open = len(used) == 1 and not inner
        scope.values.update((name, _Value(box, scope.shape(name))) for name in written)

    def repeat_much_read(self) -> None:
        readers = Counter(source for box in self.boxes for source, _ in box.sources)
        tags: dict[_Box, str] = {}
        for box in list(self.boxes):
            for i, (source, shape) in enumerate(box.sources):
                if source in tags:
                    echo = _Box(len(self.boxes), [_row(_GREY, "from", tags[source])], box.blocks)
                    self.boxes.append(echo)
                    box.sources[i] = echo, shape
                elif readers[source] > _MOST_READERS:
                    tags[source] = f"#{len(tags) + 1}"
                    source.rows.append(_row(_GREY, "also to", tags[source]))

    def lines(self) -> list[str]:
        lines: list[str] = []
        for box in self.boxes:
            table = '<table border="1" color="#777777" cellborder="0" cellspacing="0" '
            table += f'cellpadding="3">{"".join(box.rows)}</table>'
            opening = "".join(
                f'subgraph cluster_{number} {{ label=<{_text(title)}>; style="dashed"; '
                for number, title in box.blocks
            )
            lines.append(f"{opening}n{box.number} [label=<{table}>];{' }' * len(box.blocks)}")
        for box in self.boxes:
            lines += [f'n{x.number} -> n{box.number} [label=" {s}"];' for x, s in box.sources]
        return lines


def dot_source(model: Description | Program, title: str, marks: Mapping[Op, Mark]) -> str:
    """Operators are boxes, and edges carry shapes. Weights are left out."""
    if isinstance(model, Program):
        feeds, fetches, variables = model.feed_names, model.fetch_names, model.global_block().vars
    else:
        feeds, fetches, variables = model.feeds, model.fetches, model.vars
    drawing = _Drawing(marks)
    scope = _Scope(ChainMap(), variables, _reads(model.ops) + Counter(fetches))
    for name in feeds:
        scope.values[name] = _Value(
            drawing.box(_row(_GREY, name, "input"), scope), scope.shape(name)
        )
    for op in model.ops:
        drawing.add(op, scope)
    for name in fetches:
        drawing.box(_row(_GREY, name, "output"), scope, [scope.read(name)])
    drawing.repeat_much_read()
    rough = "nslimit=1, nslimit1=1, mclimit=0.2, splines=line, " * (len(drawing.boxes) > _LARGE)
    lines = [
        f'graph [{rough}label=<{_text(title, 100)}>, labelloc="t", fontname="Helvetica", '
        "ranksep=0.2, nodesep=0.3, pad=0.2];",
        'node [shape=none, margin=0, width=0, height=0, fontname="Helvetica", fontsize=12];',
        'edge [fontname="Helvetica", fontsize=10, color="#666666", arrowsize=0.6];',
        *drawing.lines(),
    ]
    return "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
