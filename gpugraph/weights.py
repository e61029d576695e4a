"""Reads any weight file, and puts one into a Layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpugraph.core.display import bounded, html_table
from gpugraph.core.tensor import Parameter
from gpugraph.core.undo import Undo
from gpugraph.errors import ArgumentTypeError, Error, WeightsError
from gpugraph.fluid.dygraph._matching import match, stored_name
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.formats.files import PathLike, printable
from gpugraph.formats.weights.contents import Contents
from gpugraph.formats.weights.loading import contents, read_weights

__all__ = ["LoadReport", "load_weights", "read_weights"]


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What a load did."""

    #: The parameters that were set.
    loaded: list[str]
    #: Those that were left as they were, each with the reason.
    skipped: dict[str, str]
    #: The tensors of the file that belong to no parameter.
    unused: list[str]

    def __str__(self) -> str:
        head = f"loaded {len(self.loaded)}, skipped {len(self.skipped)}, unused {len(self.unused)}"
        lines = [f"skipped {name}: {reason}" for name, reason in self.skipped.items()]
        lines += [f"unused {name}" for name in self.unused]
        return "\n  ".join([head, *map(printable, lines)])

    def __repr__(self) -> str:
        head, *lines = str(self).split("\n  ")
        return bounded(head, lines)

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = [(name, "skipped", reason) for name, reason in self.skipped.items()]
        return rows + [(name, "unused", "") for name in self.unused]

    def _repr_html_(self) -> str:
        head = str(self).partition("\n")[0]
        return html_table(head, ("Tensor", "Outcome", "Because"), self._rows())


def group_for(own: dict[str, Parameter], found: Contents, path: PathLike) -> str:
    """The prefix under which a nested checkpoint holds this layer's state."""
    counts = {g: sum(g + name in found.tensors for name in own) for g in ("", *found.groups)}
    most = max(counts.values())
    best = [group for group, count in counts.items() if count == most]
    if best[0] and len(best) > 1:
        raise WeightsError(
            f"{path} holds several states that fit: {printable(', '.join(g[:-1] for g in best))}; "
            "read it with load_dygraph, and give one of them to set_dict"
        )
    return best[0]


def load_weights(layer: Layer, path: PathLike, strict: bool = True) -> LoadReport:
    """Set a layer's parameters from any weight file, by structured or by variable name.

    If `strict`, a parameter that is missing or does not fit is an error, which lists them all and
    leaves the layer unchanged. Otherwise it is skipped. Unused tensors are only reported.
    """
    if not isinstance(layer, Layer):
        raise ArgumentTypeError(f"load_weights takes a Layer first, got {type(layer).__name__}")
    own, found = layer.state_dict(), contents(path)
    group = group_for(own, found, path)
    arrays, names = found.within(group)
    keys = match(own, arrays, names, by_path=True, by_variable=True)
    fitted, skipped = {}, {}
    for name, parameter in own.items():
        if name not in keys:
            skipped[name] = "missing from the file"
            continue
        array = arrays[keys[name]]
        if array.dtype == np.float16 and parameter._dtype == np.float32:
            array = array.astype(np.float32)
        try:
            fitted[name] = parameter._fitting(array, name)
        except Error as error:
            skipped[name] = error.reason or str(error)
    used = {group + key for key in keys.values()}
    report = LoadReport(list(fitted), skipped, [key for key in found.arrays if key not in used])
    if strict and skipped:
        lines = [f"{name}: {reason}" for name, reason in skipped.items()]
        lines += [f"{name}: unused" for name in report.unused]
        raise WeightsError(
            f"{path} does not fit this {type(layer).__name__}, so nothing was changed "
            "(strict=False loads what fits):\n  " + "\n  ".join(map(printable, lines))
        )
    undo = Undo([*own.values()], [vars(parameter) for parameter in own.values()])
    try:
        for name, values in fitted.items():
            own[name]._assign(values)
            own[name]._stored_name = stored_name(name, keys[name], names)
    except BaseException:
        undo()
        raise
    return report
