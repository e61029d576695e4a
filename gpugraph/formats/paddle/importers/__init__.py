"""Turns the programs of every Paddle generation into ours, whose operators are Paddle 1.8's."""

from gpugraph.formats.paddle.importers import (  # noqa: F401
    algebra,
    arithmetic,
    detection,
    functions,
    matrices,
    movement,
    ordering,
    pir,
    pooling,
    recurrent,
    resizing,
    sampling,
    scattering,
    selection,
    special,
    vision,
)
from gpugraph.formats.paddle.importers.translation import build, refused, unsupported, with_weights

__all__ = ["build", "pir", "refused", "unsupported", "with_weights"]
