"""The API page lists the public names, all of them and no others."""

import re
from pathlib import Path

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid.dygraph import Linear
from tests.support import normal

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
#: What the passes over a Program read. Users have Paddle's methods for the same.
INTERNAL = {"its operators": {"attrs", "inputs", "outputs"}}


def rows(heading):
    """The cells of the table in a section."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| (.*) \| (.*) \|$", section, re.MULTILINE)[2:]


def quoted(text):
    return set(re.findall(r"`(\w+)`", text))


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_names():
    listed = set()
    for cell, _ in rows("Names in `gpugraph`"):
        names, _, inner = cell.partition(": ")
        listed |= quoted(names)
        if inner:
            assert quoted(inner) == public(getattr(gg, names.strip("`")))
    assert listed == public(gg) == set(gg.__all__)


def test_version():
    assert f'\nversion = "{gg.__version__}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")


def test_members(on_cpu, tmp_path):
    layer, x = Linear(2, 2), gg.to_variable(normal(1, 2))
    _, program = gg.trace(layer, [x])
    gg.save_dygraph(layer.state_dict(), tmp_path / "layer")
    examples = {
        "Tensor": x,
        "a parameter": layer.weight,
        "Layer": gg.Layer(),
        "an optimizer": fluid.optimizer.SGD(0.1, layer.parameters()),
        "Program": program,
        "its blocks": program.global_block(),
        "its operators": program.ops[0],
        "its variables": program.global_block().var(program.feed_names[0]),
        "a compiled model": gg.compile(program),
        "the report of fuse_bn": gg.fuse_bn(program)[1],
        "the report of load_weights": gg.load_weights(layer, tmp_path),
        "the result of summary": gg.summary(program, show=False),
    }
    listed = {re.sub(r"[`\[]|\].*", "", kind): quoted(cell) for kind, cell in rows("Members")}
    listed["a parameter"] |= listed["Tensor"]
    assert listed == {kind: public(x) - INTERNAL.get(kind, set()) for kind, x in examples.items()}
