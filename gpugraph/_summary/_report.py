"""What `summary` returns, and how that is shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpugraph.backends.layout import Shape
from gpugraph.core.display import counted, html_table, shortened, table_lines


class Row(NamedTuple):
    """A layer by its path, or an operator by its result. No two rows count the same thing."""

    name: str
    type: str
    #: Of the outputs of its first call.
    shapes: list[Shape]
    parameters: int
    flops: int
    calls: int


def _listed(shapes: Sequence[Shape], most: int = 3) -> str:
    more = f" and {len(shapes) - most} more" if shapes[most:] else ""
    return ", ".join(str(list(shape)) for shape in shapes[:most]) + more


def _rounded(flops: int) -> str:
    for prefix, size in (("T", 10**12), ("G", 10**9), ("M", 10**6)):
        if flops >= size:
            return f"{flops / size:.2f} {prefix}FLOP"
    return f"{flops:,} FLOP"


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's rows and totals. `str` gives the table."""

    rows: list[Row]
    input_shapes: list[Shape]
    #: None for a Program, which does not say what was trained.
    trainable: int | None

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self.rows)

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    def _totals(self) -> str:
        text = counted(self.parameters, "parameter")
        if self.trainable is not None:
            text += f" ({self.trainable:,} trainable, {self.parameters - self.trainable:,} not)"
        inputs = f" for {_listed(self.input_shapes)}" if self.input_shapes else ""
        return f"{text}; {_rounded(self.flops)}{inputs}"

    def _table(self) -> tuple[list[str], list[list[object]]]:
        header = ["Result", "Operator"] if self.trainable is None else ["Layer", "Type"]
        header += ["Output shape", "Parameters", "FLOPs"]
        if any(row.calls > 1 for row in self.rows):
            header.append("Calls")
        cells: list[list[object]] = [
            [shortened(name or "(model)", 60), kind, _listed(shapes), *(n or "" for n in counts)]
            for name, kind, shapes, *counts in self.rows
        ]
        return header, [line[: len(header)] for line in cells]

    def __str__(self) -> str:
        return "\n".join([*table_lines(*self._table()), "", self._totals()])

    def __repr__(self) -> str:
        return f"Summary({self._totals()})"

    def _repr_html_(self) -> str:
        # Closed, since `summary` has just printed the table.
        return html_table(self._totals(), *self._table(), opened=False)
