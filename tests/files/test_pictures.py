"""What `--graph` draws."""

import json
import os
import re
import shutil
from xml.etree import ElementTree

import pytest

import gpugraph as gg
from gpugraph.cli import main
from gpugraph.cli._drawing import AMBER, GREEN, RED, dot_source
from gpugraph.cli._pictures import Picture
from gpugraph.fluid.dygraph import BatchNorm, Conv2D
from gpugraph.formats.paddle import importers
from tests.files.commands import GOLDEN, fails, succeeds
from tests.files.test_control_flow import doubling, number
from tests.files.test_importers import described, op
from tests.support import normal

MODEL = GOLDEN / "inference" / "v18_combined"
BY = "\N{MULTIPLICATION SIGN}"
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def boxes(text):
    """The first word of each row of each box."""
    return [re.findall(r'<td bgcolor="#\w+">([^ <]+)', x) for x in text.split("\n") if "<td" in x]


def edges(text):
    return re.findall(r'n(\d+) -> n(\d+) \[label=" (.*)"\]', text)


def marked(text, colour):
    cells = re.findall(f'<td bgcolor="{colour}">(.*?)</td>', text)
    return [" ".join(re.sub("<.*?>", " ", cell).split()) for cell in cells]


class TwiceNormed(gg.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = Conv2D(2, 2, 1, bias_attr=False), BatchNorm(2)

    def forward(self, x):
        return self.norm(self.conv(self.norm(x))) + x


@pytest.fixture
def saved(on_cpu, tmp_path):
    net, x = TwiceNormed(), gg.to_variable(normal(1, 2, 3, 4))
    net.eval()
    gg.trace(net, [x], feed_names=["x"], fetch_names=["y"])[1].save(tmp_path / "model")
    return tmp_path / "model"


def test_each_use_of_a_batch_norm_is_marked(saved, tmp_path):
    succeeds("fuse-bn", saved, tmp_path / "out", "--place", "cpu", "--graph", tmp_path / "g.dot")
    text = (tmp_path / "g.dot").read_text(encoding="utf-8")
    assert boxes(text) == [
        ["x"],
        ["batch_norm"],
        ["conv2d", "batch_norm"],
        ["elementwise_add"],
        ["y"],
    ]
    assert sorted(edges(text)) == [
        (*ends, BY.join("?234")) for ends in ("01", "03", "12", "23", "34")
    ]
    assert marked(text, GREEN) == ["batch_norm folded"]
    assert marked(text, AMBER) == [
        "batch_norm left, because its input x does not come from a convolution or dense layer"
    ]
    assert text.index(AMBER) < text.index(GREEN)


@pytest.mark.parametrize("name", ["v18_combined", "v26_resnet", "v33_resnet"])
def test_every_generation_is_drawn_connected_and_without_weights(name, tmp_path):
    model = GOLDEN / "inference" / name
    facts = json.loads(succeeds("inspect", model, "--json", "--graph", tmp_path / "g.dot"))
    text = (tmp_path / "g.dot").read_text(encoding="utf-8")
    rows = [row for box in boxes(text) for row in box]
    for kind, uses in facts["operators"].items():
        assert rows.count(kind) == uses or not re.search("conv|norm|relu|add|pool", kind)
    assert {int(end) for _, end, _ in edges(text)} == set(range(1, len(boxes(text))))
    assert not marked(text, RED)


def test_unsupported_operators_are_marked(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model") / "__model__"
    model.write_bytes(model.read_bytes().replace(b"\x1a\x06pool2d", b"\x1a\x06pool9d"))
    facts = json.loads(succeeds("inspect", model, "--json", "--graph", tmp_path / "g.dot"))
    found = marked((tmp_path / "g.dot").read_text(encoding="utf-8"), RED)
    assert [(x.split()[0], x.split()[-1]) for x in found] == [("pool9d", "unsupported")] * facts[
        "operators"
    ]["pool9d"]


def test_a_loop_is_a_frame():
    description = doubling([number("3", 3), op("less_than", {"X": "n", "Y": "3"}, "go")])
    for model in (description, importers.build(description, {})):
        text = dot_source(model, "", {})
        framed = [row for box in boxes("\n".join(re.findall("subgraph.*", text))) for row in box]
        assert {"scale", "less_than"} <= set(framed)
        reached = {"0"}
        for start, end, _ in edges(text):
            reached |= {end} if start in reached else set()
        assert str(len(boxes(text)) - 1) in reached


def test_a_much_read_value_has_no_long_edges():
    steps = [op("elementwise_mul", {"X": "y" if i else "x", "Y": "m"}, "y") for i in range(12)]
    text = dot_source(described(*steps, feeds={"x": normal(1), "m": normal(1)}), "", {})
    assert boxes(text).count(["from"]) == 11
    assert [start for start, _, _ in edges(text)].count("1") == 1


@needs_dot
def test_names_stay_text(tmp_path):
    names = ['a"];b->c', "\\N\\G\\n\\", "<b>&amp;&#1;</td>", "{a|<p>b}", "权重", "]]>-->"]
    shown = [*names, "\\x1b\\n\\x00\\uffff", f"{'y' * 23}...{'y' * 22}"]
    names += ["\x1b\n\0\uffff", "y" * 100_000, ""]
    ops = [op(name, name, "out") for name in names]
    description = described(*ops, feeds=dict.fromkeys(names, normal(1)))
    with Picture(str(tmp_path / "g.svg"), str(MODEL)).saving(dot_source(description, names[2], {})):
        pass
    texts = [x.text.strip() for x in ElementTree.parse(tmp_path / "g.svg").findall(".//{*}text")]
    for name in shown:
        assert texts.count(name) >= 2, name


@needs_dot
@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("PDF", b"%PDF")])
def test_the_suffix_chooses_the_format(saved, tmp_path, suffix, start):
    succeeds("inspect", saved, "--graph", tmp_path / f"g.{suffix}")
    assert (tmp_path / f"g.{suffix}").read_bytes().startswith(start)


def test_without_graphviz_the_source_is_written(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["inspect", str(saved), "--graph", str(tmp_path / "g.svg")]) == 0
    out, err = capsys.readouterr()
    assert out.endswith("g.dot\n")
    assert "install Graphviz" in err
    assert sorted(os.listdir(tmp_path)) == ["g.dot", "model"]
    assert main(["inspect", str(saved), "--graph", str(tmp_path / "g.svg")]) == 0
    (tmp_path / "g.dot").write_text("digraph mine {}")
    assert "would replace" in fails("inspect", saved, "--graph", tmp_path / "g.svg")


def test_a_failure_writes_nothing(saved, tmp_path, monkeypatch):
    weights, fuse = GOLDEN / "paddlex" / "weights", ("fuse-bn", "--place", "cpu")
    out, graph = tmp_path / "out", ("--graph", tmp_path / "g.dot")
    assert ".svg" in fails(*fuse, saved, out, "--graph", tmp_path / "g.jpg")
    assert "no program" in fails("inspect", weights, *graph)
    assert "no program" in fails(*fuse, weights, out, *graph)
    assert "outputs differ" in fails(*fuse, MODEL, out, *graph, "--tolerance", "0")
    failing = shutil.which("false")
    monkeypatch.setattr(shutil, "which", lambda name: failing)
    assert "could not draw" in fails(*fuse, saved, out, "--graph", tmp_path / "g.svg")
    assert os.listdir(tmp_path) == ["model"]
