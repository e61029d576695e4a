"""The manual's examples run, its commands exist, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

import gpugraph as gg
from gpugraph import cli, fluid
from gpugraph.fluid.dygraph import Linear
from tests.support import Net, assert_close, normal

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
#: A block of Python, and the block of its output if one follows at once.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def pages(*more):
    return pytest.mark.parametrize("page", [*PAGES, *more], ids=lambda x: str(x.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pages()
def test_examples(page, from_hub, capsys):
    script = {}  # The tutorial's blocks form one script. Any other block stands alone.
    for code, output in EXAMPLE.findall(read(page)):
        if "pretrained=True" in code:
            from_hub("timm/resnet50.a1_in1k")
        if "import onnxruntime" in code:
            pytest.importorskip("onnxruntime")
        exec(code, script if page.name == "tutorial.md" else {})
        assert capsys.readouterr().out == output


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pages(ROOT / "examples" / "README.md", ROOT / "CHANGELOG.md")
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_leads_to_every_page():
    names = {page.relative_to(DOCS).as_posix() for page in PAGES[1:]} - {"README.md"}
    assert set(re.findall(r"\]\((.*?)\)", read(DOCS / "README.md"))) == names


def test_commands():
    text = "\n".join(map(read, [*PAGES, ROOT / "examples" / "README.md"]))
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    commands = re.findall(r"^gpugraph (.*)", blocks, re.MULTILINE)
    assert commands
    for command in commands:
        cli._parser().parse_args(shlex.split(command, comments=True))


# A block marked `py` needs files or names around it, or prints times. Each has a test below.
FRAGMENTS = {
    "guides/parallel.md",
    "guides/profiling.md",
    "guides/weights.md",
    "internals/architecture.md",
    "reference/declarative.md",
}


def fragment(name):
    (code,) = re.findall(r"```py\n(.*?)```", read(DOCS / name), re.DOTALL)
    return textwrap.dedent(code)


def test_no_fragment_is_left_out():
    assert {page for page in PAGES if "```py\n" in read(page)} == {DOCS / x for x in FRAGMENTS}


def test_the_worked_operator_is_the_real_one():
    assert fragment("internals/architecture.md") in read(
        ROOT / "gpugraph" / "ops" / "math" / "unary.py"
    )


def test_data_parallel_loop(cuda):
    """With one rank, two steps of SGD on the mean of `x @ w + b` lower `b` by twice the rate."""

    def forward(net, images, labels):
        return fluid.layers.mean(net.dense(images))

    names = {
        "fluid": fluid,
        "Net": lambda: Net(forward, dense=Linear(2, 1)),
        "batches": lambda: ((gg.to_variable(normal(3, 2)), None) for _ in range(2)),
        "optimizer": fluid.optimizer.SGD(0.1),
    }
    exec(fragment("guides/parallel.md"), names)
    assert_close(names["model"].parameters()[1].numpy(), [-0.2])


def test_pretrained_weights(cuda):
    images = normal(1, 2)
    with gg.guard(gg.CPUPlace()):
        model, x = Linear(2, 3), gg.to_variable(images)
        gg.trace(model, [x])[1].save("detector")
        model.weight.set_value(normal(2, 3))
        expected, traced = fluid.dygraph.TracedLayer.trace(model, [x])
        traced.save_inference_model("weights")
    Path("weights/__model__").unlink()
    shutil.make_archive("ResNet50_pretrained", "tar", "weights")
    names = {"images": images}
    with fluid.scope_guard(fluid.Scope()):
        exec(fragment("guides/weights.md"), names)
    assert_close(names["outputs"][0], expected.numpy())


def test_declarative():
    """It is converted from its source, so it needs a file."""
    Path("example.py").write_text(fragment("reference/declarative.md"))
    runpy.run_path("example.py")
    assert "loop" in [op.type for op in gg.load_program("repeated").ops]


def test_profile(capsys):
    exec(fragment("guides/profiling.md"), {})
    assert "AdamOptimizer" in capsys.readouterr().out
    assert json.loads(read(Path("trace.json")))["traceEvents"]
