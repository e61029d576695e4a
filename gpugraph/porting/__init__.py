"""Lets unedited Paddle 1.x code run: `import paddle` gives gpugraph, in one process tree only."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from gpugraph.core import places
from gpugraph.errors import ModeError
from gpugraph.porting import legacy, narrowing, sharing, threads, truth
from gpugraph.porting.modules import PaddleFinder

#: Python runs the `sitecustomize` in it at start-up, in every process that has it on its path.
_SITE = str(Path(__file__).with_name("site"))


def pass_on(place: str | None) -> None:
    """Make the Pythons that this process starts take gpugraph for Paddle."""
    if place is not None:
        places.named(place)  # says at once if it cannot be used
        os.environ[places.FORCING_VARIABLE] = place
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != _SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *others])


def resolve_paddle() -> None:
    if not any(isinstance(finder, PaddleFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, PaddleFinder())
        threads.share_guards()
        sharing.watch_for_gpus()
        truth.allow_presence_tests()
        narrowing.allow_float64()


def install_as_paddle(place: str | None = None) -> None:
    """Do for a notebook what `gpugraph run` does for a script. Call it before `import paddle`.

    `place` is "cpu" or "cuda:N", and replaces whichever place the code asks for.
    """
    imported = sys.modules.get("paddle")
    if imported is not None and not imported.__name__.startswith("gpugraph."):
        raise ModeError(
            "install_as_paddle: another `paddle` is imported already; restart, and call this first"
        )
    pass_on(place)
    legacy.restore()
    resolve_paddle()
