"""Curves that a training loop redraws. Drawing needs Matplotlib, and IPython unless it is saved."""

from __future__ import annotations

import importlib
import os

from gpugraph.errors import ArgumentError

__all__ = ["Ploter"]


class Ploter:
    """One curve for each title. With DISABLE_PLOT=True in the environment it draws nothing."""

    def __init__(self, *titles: str) -> None:
        self._curves: dict[str, list[tuple[float, float]]] = {title: [] for title in titles}

    def append(self, title: str, step: float, value: float) -> None:
        if title not in self._curves:
            raise ArgumentError(f"Ploter: title is {title!r}, expected one of {[*self._curves]}")
        self._curves[title].append((step, value))

    def plot(self, path: str | None = None) -> None:
        """Draw the curves into a file, or else in the notebook's cell."""
        if os.environ.get("DISABLE_PLOT") == "True":
            return
        pyplot = importlib.import_module("matplotlib.pyplot")
        figure, axes = pyplot.subplots()
        for title, points in self._curves.items():
            if points:
                axes.plot(*zip(*points, strict=True), label=title)
        axes.legend(loc="upper left")
        if path is None:
            display = importlib.import_module("IPython.display")
            display.clear_output(wait=True)
            display.display(figure)
        else:
            figure.savefig(path)
        pyplot.close(figure)

    def reset(self) -> None:
        for points in self._curves.values():
            points.clear()
