"""The names of temporaries, which follow the public function that made them, as in `fc_0.tmp_2`.

Programs fetch temporaries by such names. Reading the stack spares each layer function from
announcing itself, which dygraph mode would pay for at every call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from gpugraph.core.modes import state

#: The functions whose results are not named after them. Some stems follow from the arguments.
STEMS: dict[str, str | Callable[[Mapping[str, Any]], str]] = {
    "adaptive_pool2d": lambda a: "pool2d" if a["pool_type"] == "avg" else "max_pool2d_with_index",
    "adaptive_pool3d": lambda a: "pool3d" if a["pool_type"] == "avg" else "max_pool3d_with_index",
    "argmax": "arg_max",
    "argmin": "arg_min",
    "cross_entropy": lambda a: "cross_entropy" if a["soft_label"] else "cross_entropy2",
    "has_inf": "isinf",
    "has_nan": "isnan",
    "image_resize": lambda a: f"{a['resample'].lower()}_interp",
    "nonzero": "where_index",
    "reshape": "reshape2",
    "smooth_l1": "smooth_l1_loss",
    "sums": "sum",
    "topk": "top_k",
    "unsqueeze": "unsqueeze2",
    "where": "where_index",
}
#: By operator, how many temporaries Paddle makes before and after the one for its first result.
SPARE_TEMPORARIES = {
    **dict.fromkeys(("batch_norm", "group_norm", "instance_norm", "layer_norm"), (2, 0)),
    "lrn": (1, 0),
}
#: By function, the operators that Paddle does without, whose results therefore take no number.
_UNCOUNTED = {
    "embedding": ("squeeze2",),
    "pow": ("assign", "cast"),
    "scale": ("assign", "cast", "elementwise_mul"),
}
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


def _in_function(frame: FrameType, type: str | None) -> str:
    function, notes = frame.f_code.co_name, _notes(frame)
    name = given if isinstance(given := frame.f_locals.get("name"), str) else None
    if "stem" not in notes:
        stem = STEMS.get(function, function)
        kind = stem if isinstance(stem, str) else stem(frame.f_locals)
        notes["unclaimed"], notes["stem"] = kind, name or state.names(kind)
    return state.names(
        f"{notes['stem']}.{'aux' if type in _UNCOUNTED.get(function, ()) else 'tmp'}"
    )


def temporary(type: str | None = None) -> str:
    """A name for the next result of an operator, which may be of this `type`."""
    for frame in _frames():
        function = frame.f_code.co_name
        if _is_public(frame):
            return _in_function(frame, type)
        if function == "initialize" and "var" in frame.f_locals:
            return state.names(f"{frame.f_locals['var'].name}.init")
        if function == "forward" and hasattr(layer := frame.f_locals["self"], "full_name"):
            return state.names(f"{layer.full_name()}.tmp")
        if function in ("append_activation", "append_bias_op"):
            return state.names(f"{frame.f_locals['self'].name}.tmp")
        if function == "_getitem" and in_python_operator():
            return state.names(f"{frame.f_locals['self'].name}_{type}")
    # Not `_generated_var`, which numbers the persistables that have no name.
    return state.names("tmp" if in_python_operator() else "_temporary")
