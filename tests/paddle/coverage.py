"""Writes docs/reference/coverage.md from the code: `python -m tests.paddle.coverage`."""

import textwrap
from collections import defaultdict
from pathlib import Path
from types import ModuleType

from gpugraph.fluid import _namespace
from gpugraph.ops.declare import OPERATORS
from gpugraph.porting.modules import MISSING, lookup
from tests.paddle import recordings

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "coverage.md"
#: Their submodules repeat their names.
PACKAGES = ("fluid.dataloader", "fluid.dygraph", "fluid.layers", "reader")
#: Modules of gpugraph that have no `__all__` in 1.8.5, or that it lacks.
FURTHER = (
    "fluid.annotations fluid.contrib fluid.contrib.mixed_precision.decorator "
    "fluid.contrib.layers fluid.contrib.reader fluid.core fluid.dygraph.base fluid.dygraph.jit "
    "fluid.dygraph.parallel fluid.dygraph_grad_clip fluid.dygraph_utils fluid.layer_helper "
    "fluid.incubate.data_generator fluid.incubate.fleet.base.role_maker "
    "fluid.incubate.fleet.collective "
    "fluid.layers.collective fluid.layers.utils fluid.proto.framework_pb2"
)
HEAD = """\
# Coverage of Paddle 1.8.5

Every name in the `__all__` lists of Paddle 1.8.5, by module. A supported name takes Paddle's
arguments, and a test compares it with results recorded from Paddle. A name that is left out can be
imported, and raises `UnsupportedError` with its reason when it is called. "Also" lists what
gpugraph offers beyond the module's list, mostly names of Paddle 1.6 and private ones in use. What a
module only imports is not public, and `dir` leaves it out.

`python -m tests.paddle.coverage` writes this page from the code.
"""


def exported():
    """Every dotted name in an `__all__` of Paddle 1.8.5."""
    return [
        f"{module}.{name}" for module, names in recordings.facts("names").items() for name in names
    ]


def reason(path):
    """None for a name that is supported."""
    found = lookup(path)
    assert found is not MISSING, f"{path} is neither supported nor explained"
    return _namespace.reason_for(found)


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def paragraph(text):
    return textwrap.fill(text, 100, break_on_hyphens=False) + "\n"


def section(module, names):
    by_reason = defaultdict(list)
    for name in names:
        by_reason[reason(f"{module}.{name}")].append(name)
    own = lookup(module)
    further = [n for n in getattr(own, "__all__", ()) if n not in names]
    further = [n for n in further if not isinstance(getattr(own, n), ModuleType)]
    yield f"## `{module}`\n"
    if supported := by_reason.pop(None, None):
        yield paragraph(f"Supported: {listed(supported)}.")
    if further:
        yield paragraph(f"Also: {listed(sorted(further))}.")
    if by_reason:
        rows = [f"| {listed(left)} | {why} |\n" for why, left in by_reason.items()]
        yield "".join(["| Left out | Because it |\n| --- | --- |\n", *rows])


def page():
    modules = {f"paddle.{name}": [] for name in FURTHER.split()} | {
        module: names
        for module, names in recordings.facts("names").items()
        if not module.startswith(tuple(f"paddle.{package}." for package in PACKAGES))
    }
    parts = [HEAD]
    for module in sorted(modules, key=lambda name: (not name.startswith("paddle.fluid"), name)):
        parts += section(module, modules[module])
    on_host = sorted(type for type, declared in OPERATORS.items() if declared.on_host)
    parts += [
        "## Operators\n",
        paragraph(f"On the place's device: {listed(sorted(OPERATORS.keys() - on_host))}."),
        paragraph(f"On the host whatever the place, wholly or in part: {listed(on_host)}."),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
