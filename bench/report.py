"""The rows of a run as JSON, a Markdown table and a chart."""

import contextlib
import importlib.metadata
import importlib.util
import json
import platform
from pathlib import Path
from typing import NamedTuple

from gpugraph.backends import cpu

_PACKAGES = ("gpugraph", "numpy", "onnxruntime", "openvino", "torch", "cupy-cuda12x")
_QUICK = "A quick run, on small inputs: its figures mean nothing."


class Row(NamedTuple):
    name: str
    unit: str  # "s" or "B"
    ours: float
    peers: dict[str, float]
    #: Shown beside the peers, and not held to the target.
    also: dict[str, float]
    target: float | None
    #: For a row without peers, the most that our own figure may be.
    limit: float | None = None

    @property
    def best(self):
        return min(self.peers, key=self.peers.get, default=None)

    @property
    def ratio(self):
        return self.ours / self.peers[self.best] if self.peers else None

    @property
    def met(self):
        if self.limit is not None:
            return bool(self.ours <= self.limit)
        return None if None in (self.ratio, self.target) else bool(self.ratio <= self.target)


def _amount(value, unit):
    if unit == "B":
        return f"{value / 1e6:.1f} MB"
    scale, name = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.4g} {name}"


def _cells(row):
    rest = {name: x for name, x in (row.peers | row.also).items() if name != row.best}
    target = "" if row.target is None else f"{row.target:g}"
    return (
        row.name,
        _amount(row.ours, row.unit),
        f"{row.best} {_amount(row.peers[row.best], row.unit)}" if row.peers else "",
        "" if row.ratio is None else f"{row.ratio:.2f}",
        target if row.limit is None else _amount(row.limit, row.unit),
        {True: "yes", False: "NO", None: "no peer" if row.target else ""}[row.met],
        "; ".join(f"{k} {_amount(x, row.unit)} ({row.ours / x:.2f})" for k, x in rest.items()),
    )


def table(rows):
    """Markdown that also lines up in a terminal."""
    head = ("Row", "gpugraph", "Against", "Ratio", "Target", "Met", "Others (ratio)")
    lines = [head, ("---",) * len(head), *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = 0
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def processor(field):
    """What Linux says of the first processor, or nothing elsewhere."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(field):
                return line.partition(":")[2].strip()
    return ""


def _machine():
    found = {
        "processor": processor("model name") or platform.machine(),
        "SIMD level": cpu.describe()["SIMD level"],
        "Python": platform.python_version(),
    }
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _chart(rows, path, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.6 + 0.26 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    # Longer bars are cut off, so that one of them cannot squeeze the rest. Its label tells.
    ends = [min(row.ratio, 2) for row in rows]
    bars = axes.barh(places, ends, color=["#56b4e9" if row.met else "#e69f00" for row in rows])
    targets = [row.target for row in rows]
    axes.scatter(targets, places, s=150, c="black", marker="|", label="target", zorder=3)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_yticks(places, [row.name for row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="gpugraph over the best peer (lower is better)")
    labels = axes.secondary_yaxis("right")
    labels.set_yticks(places, [f"{row.ratio:.2f}  {row.best}" for row in rows])
    for met, label in ((True, "met"), (False, "missed")):
        for bar in [bar for bar, row in zip(bars, rows, strict=True) if row.met is met][:1]:
            bar.set_label(label)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def write(rows, folder, quick):
    machine = _machine()
    folder.mkdir(parents=True, exist_ok=True)
    listed = [row._asdict() | {"ratio": row.ratio, "met": row.met} for row in rows]
    summary = {"machine": machine, "quick": quick, "rows": listed}
    (folder / "summary.json").write_text(json.dumps(summary, indent=1))
    heading = _QUICK if quick else ", ".join(f"{key}: {x}" for key, x in machine.items())
    (folder / "summary.md").write_text(f"{heading}\n\n{table(rows)}\n", encoding="utf-8")
    (folder / "summary.png").unlink(missing_ok=True)
    judged = [row for row in rows if None not in (row.ratio, row.target)]
    if judged and importlib.util.find_spec("matplotlib"):
        title = _QUICK if quick else f"{machine['processor']}, {machine['SIMD level']}"
        _chart(judged, folder / "summary.png", title)
