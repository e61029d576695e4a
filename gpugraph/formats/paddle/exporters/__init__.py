"""Writes a Program as an inference model that computes the same in Paddle."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.display import printable
from gpugraph.core.dtypes import var_type
from gpugraph.errors import ArgumentError, UnsupportedOperatorError
from gpugraph.formats.paddle import program_desc
from gpugraph.formats.paddle.description import Description
from gpugraph.formats.paddle.exporters import (  # noqa: F401
    blocks,
    elementwise,
    movement,
    quantisation,
    retired,
    sequences,
)
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.detection import for_target
from gpugraph.formats.paddle.exporters.guards import guarded
from gpugraph.formats.paddle.exporters.layers import warn_of_training
from gpugraph.formats.paddle.exporters.limits import within_limits
from gpugraph.formats.paddle.exporters.modern import modernised
from gpugraph.formats.paddle.exporters.operators import finished, with_kernel
from gpugraph.formats.paddle.exporters.rewrites import REWRITES
from gpugraph.graph.program import Op, Program, Var
from gpugraph.ops.declare import OPERATORS

_MODERN_VERSION = 2006002


@dataclass(frozen=True)
class Export:
    """A program in the target's terms. Nothing about it can fail any more, but the disk."""

    description: Description
    arrays: dict[str, NDArray[Any]]

    def with_stored(self, arrays: Mapping[str, NDArray[Any]]) -> Export:
        """With further stored variables, which no operator reads."""
        added = {n: Var(n, a.shape, var_type(a.dtype), True) for n, a in arrays.items()}
        description = replace(self.description, vars=self.description.vars | added)
        return Export(description, {**self.arrays, **arrays})

    def write(self, file: BinaryIO) -> None:
        file.write(program_desc.serialize(self.description))


def _rewritten(b: Builder, op: Op) -> None:
    only = OPERATORS[op.type].saved_for
    if only == 1 and b.modern:
        raise Inexpressible("it is saved only for Paddle 1.8; save it to a folder")
    if only == 2 and not b.modern:
        raise Inexpressible("Paddle 1.8 lacks it; save it to a .pdmodel path")
    if op.type not in REWRITES or not REWRITES[op.type](b, op):
        b.add(op)


def _stated(b: Builder, op: Op) -> None:
    op = for_target(b, finished(b, op))
    b.ops += modernised(b, op) if b.modern else [op]


def _refusal(modern: bool, problems: list[str]) -> UnsupportedOperatorError:
    lines = "\n  ".join(dict.fromkeys(problems))
    return UnsupportedOperatorError(
        f"cannot save this program for Paddle {'2' if modern else '1.8'}, and nothing was "
        f"written:\n  {lines}"
    )


def _translate(program: Program, modern: bool) -> Builder:
    problems = [
        f"the variable name '{name}' is reserved"
        for name in ("feed", "fetch")
        if program.global_block().has_var(name)
    ]
    b = Builder(program, modern)
    try:
        blocks.spread(b, program)
    except Inexpressible as error:
        raise _refusal(modern, [*problems, str(error)]) from None
    for step in (_rewritten, within_limits, with_kernel, _stated):
        ops, b.ops = b.ops, []
        for op in ops:
            if isinstance(op, blocks.Final):
                b.ops.append(op)
                continue
            try:
                step(b, op)
            except Inexpressible as error:
                problems.append(f"{printable(op.type)}: {error}")
    if problems:
        raise _refusal(modern, problems)
    return b


def described(program: Program, modern: bool = False) -> Description:
    """The program in the target's terms. It needs no weights."""
    if not program.fetch_names:
        raise ArgumentError("cannot save a program that has no outputs")
    try:
        b = _translate(guarded(program, computed=True), modern)
    except UnsupportedOperatorError:
        if not program._bound:
            raise
        # The target takes only a number for one of the sizes.
        b = _translate(guarded(program, computed=False), modern)
    warn_of_training(program, "saved", stacklevel=4)
    ops, used = blocks.gathered(b), {*program.feed_names, *program.fetch_names}
    used.update(name for op in ops for name in op.input_arg_names + op.output_arg_names)
    return Description(
        "ProgramDesc",
        _MODERN_VERSION if modern else program_desc.CLASSIC_VERSION,
        ops,
        {name: var for name, var in b.vars.items() if name in used},
        program.feed_names,
        program.fetch_names,
    )


def export(program: Program, modern: bool = False) -> Export:
    """`modern` targets Paddle 2 and 3 rather than 1.8."""
    description = described(program, modern)
    program._require(program._weights)
    exported = Export(description, {n: program._weights[n]._host() for n in description.stored})
    if exported.arrays:
        return exported
    # Paddle 1.8 refuses a combined file without a tensor.
    name = next(x for n in itertools.count() if (x := f"unused.{n}") not in description.vars)
    return exported.with_stored({name: np.zeros(1, "float32")})
