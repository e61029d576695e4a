"""Run an unedited Paddle 1.x program: `paddle` is gpugraph in it and in the Pythons it starts."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gpugraph import porting
from gpugraph.backends.precision import VARIABLE
from gpugraph.distributed import ranks
from gpugraph.errors import MissingFileError
from gpugraph.porting import launching, supervising

EXAMPLES = """\
gpugraph run train.py --epoch 10
gpugraph run --place cpu train.py
gpugraph run --precision bfloat16 train.py
gpugraph run --check-nan -m ernie.finetune --lr 5e-5
"""


def _interpreter() -> list[str]:
    """This Python with its options, less those that would keep it from reading PYTHONPATH."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    # Letters may be joined, as in `-um`; those after W or X are that option's value.
    kept = (re.sub("[mcEIS]", "", o) if re.fullmatch(r"-[^-WX]+", o) else o for o in options)
    return [sys.executable, *(o for o in kept if o != "-")]


def require(program: Sequence[str]) -> None:
    if program[0] not in ("-m", "-") and not Path(program[0]).exists():
        raise MissingFileError(f"{program[0]} does not exist")


def run(
    program: Sequence[str], place: str | None, precision: str | None, check_nan: bool
) -> NoReturn:
    """`program` is what would follow `python`."""
    require(program)
    rank = ranks.launched()
    is_rank = rank.size > 1 and not launching.inside_rank()
    if is_rank and place is not None and place != "cpu":
        place = f"cuda:{int(place.partition(':')[2] or 0) + launching.gpu_of(rank)}"
    porting.pass_on(place)
    if precision is not None:
        os.environ[VARIABLE] = precision
    if check_nan:
        os.environ["FLAGS_check_nan_inf"] = "1"  # noqa: SIM112
    if is_rank:
        supervising.supervise(rank, [*_interpreter(), *program])
    # Python itself takes over, so argv, sys.path, tracebacks, signals and the status are its own.
    os.execv(sys.executable, [*_interpreter(), *program])
