"""Finds the line of the user's code that led to a call."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType
from typing import NamedTuple

import numpy as np

from gpugraph import errors

#: The folders of gpugraph and NumPy, whose lines are skipped, as are those that run a `with`.
_LIBRARIES = (
    *(os.path.dirname(m.__file__ or "") + os.sep for m in (errors, np)),
    contextlib.__file__,
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def user_line() -> Line:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)
