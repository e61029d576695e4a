"""Run an unedited Paddle 1.x program as several data-parallel ranks on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from gpugraph.cli import _run
from gpugraph.porting import launching

EXAMPLES = """\
gpugraph launch -n 4 train.py --use_data_parallel 1
gpugraph launch -n 2 --place cpu train.py
mpiexec -n 16 -f hosts gpugraph run train.py      across machines
"""


def run(
    count: int, program: Sequence[str], place: str | None, precision: str | None, check_nan: bool
) -> NoReturn:
    _run.require(program)
    options = (["--place", place] if place else []) + ["--check-nan"] * check_nan
    options += ["--precision", precision] if precision else []
    launching.start(count, [*options, *program])
