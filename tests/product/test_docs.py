"""The manual's examples run, its links lead somewhere, and it lists every public name."""

import re
from pathlib import Path

import pytest

import gpugraph as gg
from gpugraph import fluid

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: A block of Python, and the block of its output if one follows at once.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, from_hub, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for code, output in EXAMPLE.findall(text):
        if "pretrained=True" in code:
            from_hub("timm/resnet50.a1_in1k")
        if "import onnxruntime" in code:
            pytest.importorskip("onnxruntime")
        exec(code, {})
        assert capsys.readouterr().out == output


def test_every_public_name_is_listed():
    listed = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    for module in (gg, gg.models):
        assert set(getattr(module, "__all__", ())) <= listed, module
    for kind in (gg.Tensor, gg.Layer, gg.Program, fluid.optimizer.Optimizer):
        assert {name for name in dir(kind) if not name.startswith("_")} <= listed, kind
