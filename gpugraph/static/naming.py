"""The names of temporaries, which follow the public function that made them, as in `fc_0.tmp_2`.

Programs fetch temporaries by such names. Reading the stack spares each layer function from
announcing itself, which dygraph mode would pay for at every call.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from gpugraph.core.modes import state

#: The functions whose results are not named after them.
STEMS: dict[str, str] = {}
#: By operator, how many temporaries Paddle makes before and after the one for its first result.
SPARE_TEMPORARIES: dict[str, tuple[int, int]] = {"batch_norm": (2, 0), "layer_norm": (2, 0)}
_PYTHON_OPERATORS = "gpugraph.ops.methods"


def _frames() -> Iterator[FrameType]:
    """Those of gpugraph's present call, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("gpugraph.", "contextlib")):
        yield frame
        frame = frame.f_back


def _notes(frame: FrameType) -> dict[str, Any]:
    """What lives as long as the call. No local variable can have this key."""
    notes: dict[str, Any] = frame.f_locals.setdefault("@notes", {})
    return notes


def entry_call() -> object:
    """Stands for the call that the user's code made, until it returns."""
    *_, outermost = _frames()
    return _notes(outermost)


def _is_public(frame: FrameType) -> bool:
    module = frame.f_globals
    is_fluid = module["__name__"].startswith("gpugraph.fluid")
    return is_fluid and frame.f_code.co_name in module.get("__all__", ())


def in_python_operator() -> bool:
    """Whether the user's code wrote something like `x + y`."""
    *_, outermost = _frames()
    return bool(outermost.f_globals["__name__"] == _PYTHON_OPERATORS)


def owner(kind: str, name: str | None) -> str:
    """The stem for the parameters of the calling function, and for its temporaries from now on."""
    frame = next(filter(_is_public, _frames()), None)
    notes = {} if frame is None else _notes(frame)
    stem: str = notes["stem"] if notes.pop("unclaimed", None) == kind else name or state.names(kind)
    notes["stem"] = stem
    return stem


def temporary() -> str:
    """A name for an operator's next result."""
    for frame in _frames():
        if _is_public(frame):
            if "stem" not in (notes := _notes(frame)):
                kind, name = frame.f_code.co_name, frame.f_locals.get("name")
                notes["unclaimed"] = kind = STEMS.get(kind, kind)
                notes["stem"] = name if name and isinstance(name, str) else state.names(kind)
            return state.names(f"{notes['stem']}.tmp")
        if frame.f_code.co_name == "forward" and hasattr(
            layer := frame.f_locals["self"], "full_name"
        ):
            return state.names(f"{layer.full_name()}.tmp")
    return state.names("tmp" if in_python_operator() else "_generated_var")
