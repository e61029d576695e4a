"""Under `gpugraph.fluid`, only Paddle's names look public."""

import importlib
import json
import os
import re
import subprocess
from pathlib import Path
from types import ModuleType

import pytest

from gpugraph import fluid
from tests.paddle import coverage

ROOT = Path(fluid.__file__).parent
FILES = [path.relative_to(ROOT.parent).with_suffix("") for path in sorted(ROOT.rglob("*.py"))]
PATHS = [".".join(file.parts).removesuffix(".__init__") for file in FILES]
MODULES = {path: importlib.import_module(f"gpugraph.{path}") for path in PATHS if "._" not in path}
LISTED = set(re.findall(r"`(\w+)`", coverage.PAGE.read_text(encoding="utf-8")))
#: What Paddle 1.8.5 on a CPU has in no module of `fluid`, and where it comes from.
OTHER_BUILDS = {
    "1.6": "FC dygraph_grad_clip force_init_on_cpu init_on_cpu trace "
    "GradClipBase GradClipByGlobalNorm GradClipByNorm GradClipByValue",
    "2.0": "amp amp_guard AmpScaler Assert IterableDataset TranslatedLayer get_worker_info",
    "1.8.5's `__all__`, though it is not there": "learning_rate_decay",
    "1.8.5 for CUDA": "get_cuda_device_count",
}
ASK_PADDLE = """
import json, sys, paddle.fluid, paddle.fluid.incubate.fleet.collective
found = {path for path in sys.modules if path.startswith("paddle.fluid")}
names = {name for path in found for name in [*dir(sys.modules[path]), path.split(".")[-1]]}
print(json.dumps([sorted(found), sorted(names)]))
"""


def shown(module):
    return {name for name in dir(module) if not name.startswith("__")}


@pytest.mark.parametrize("path", MODULES)
def test_a_module_shows_only_what_the_coverage_page_lists(path):
    module = MODULES[path]
    names = {name for name in shown(module) if not isinstance(getattr(module, name), ModuleType)}
    assert names <= set(module.__all__) & LISTED
    for name in shown(module) - names:
        assert re.fullmatch(r"gpugraph\.fluid(\.[a-z]\w*)+", getattr(module, name).__name__)


@pytest.mark.slow
@pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="needs a Python with Paddle 1.8.5")
def test_every_name_and_module_is_paddles():
    printed = subprocess.check_output([os.environ["PADDLE_PYTHON"], "-c", ASK_PADDLE], text=True)
    modules, names = map(set, json.loads(printed.splitlines()[-1]))
    others = {"paddle.fluid.dygraph_grad_clip", "paddle.fluid.dygraph.amp"}  # of 1.6 and of 2.0
    assert {f"paddle.{path}" for path in MODULES} - modules == others
    ours = {name for module in MODULES.values() for name in shown(module)}
    assert ours - names <= set(" ".join(OTHER_BUILDS.values()).split())
