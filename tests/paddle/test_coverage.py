"""Every name of Paddle is supported and compared with it, or is left out with a reason."""

import csv
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import UnsupportedError
from gpugraph.fluid import _namespace
from gpugraph.fluid._unsupported import REASONS
from gpugraph.ops.declare import OPERATORS
from gpugraph.porting.modules import MISSING, lookup
from tests.operators.samples import FAMILIES
from tests.paddle import coverage, networks, scenarios

TESTS = str(Path(__file__).parents[1])
#: Names that no recording of dygraph mode on a CPU can hold, and where they are tested instead.
ELSEWHERE = {
    **dict.fromkeys(["CUDAPlace", "is_compiled_with_cuda"], "every recording is run on CUDAPlace"),
    **dict.fromkeys(["CUDAPinnedPlace", "cuda_pinned_places", "cuda_places"], "test_modes.py"),
    "cuda_profiler": "test_profiler.py",
    "DGCMomentumOptimizer": "static/test_optimizers.py",
    **dict.fromkeys(["deprecated", "run_check"], "static/test_tools.py"),
    # Paddle needs GPUs for these.
    **dict.fromkeys(["DistributeTranspiler", "DistributeTranspilerConfig"], "test_trainers.py"),
    # It fails in Paddle 1.8.5.
    **dict.fromkeys(["paddle.fluid.layers.load", "paddle.fluid.layers.io.load"], "the same"),
}
with Path(__file__).with_name("usage.tsv").open() as file:
    USAGE = list(csv.DictReader((line for line in file if line[0] != "#"), delimiter="\t"))


def test_the_page_is_current():
    assert coverage.PAGE.read_text(encoding="utf-8") == coverage.page()


def test_every_spelling_is_supported_or_explained():
    assert [path for path in coverage.exported() if lookup(path) is MISSING] == []


def test_what_is_left_out_says_why_when_it_is_called():
    for path, why in REASONS.items():
        module, _, name = f"paddle.{path}".rpartition(".")
        if path == "incubate.hapi":  # we have what 1.8.5 has of it
            module, name = f"paddle.{path}", "Model"
        with pytest.raises(UnsupportedError, match=re.escape(why)):
            getattr(lookup(module), name)()


def test_what_is_supported_is_compared_with_paddle(monkeypatch):
    supported = {path: lookup(path) for path in coverage.exported() if not coverage.reason(path)}
    used = []

    class Watched(ModuleType):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if sys._getframe(1).f_code.co_filename.startswith(TESTS):
                used.extend(value.__mro__ if isinstance(value, type) else [value])
            return value

    for name, module in list(sys.modules.items()):
        if name.startswith("gpugraph") and type(module) is ModuleType:
            monkeypatch.setattr(module, "__class__", Watched)
    recorded = [
        *(lambda s=s: s.results(fluid) for family in FAMILIES.values() for s in family),
        *(lambda s=s: s(lookup("paddle")) for topic in scenarios.TOPICS.values() for s in topic),
        lambda: networks.zoo(fluid),
    ]
    for run in recorded:
        with fluid.dygraph.guard(fluid.CPUPlace()):
            run()
    seen = set(map(id, used))
    untested = {
        path
        for path, found in supported.items()
        if callable(found)
        and id(found) not in seen
        and ELSEWHERE.keys().isdisjoint([path, path.split(".")[-1]])
    }
    assert not untested, " ".join(sorted(untested))


def owners():
    parameter = fluid.layers.create_parameter([1], "float32")
    return {
        "DataLoader": fluid.io.DataLoader.from_generator(capacity=1),
        "Layer": gg.Layer(),
        "ParallelEnv": fluid.dygraph.ParallelEnv(),
        "LayerHelper": fluid.layer_helper.LayerHelper("any"),
        "Optimizer": fluid.optimizer.Adam(parameter_list=[parameter]),
        "Program": gg.Program(),
        "Tensor": parameter,
    }


def lacks(row):
    name = row["name"]
    kind, _, rest = name.partition(":")
    if kind == "act":
        return fluid.Linear(1, 1, act=rest)(gg.to_variable(np.ones((1, 1), "float32"))) is None
    if rest:
        return rest not in OPERATORS
    *_, owner, member = f".{name}".split(".")
    if owner in owners() and member != "from_generator":
        return not hasattr(owners()[owner], member)
    paths = [name, *row["spellings"].replace("-", "").replace(",", " ").split()]
    return any(lookup(path) is MISSING or _namespace.reason_for(lookup(path)) for path in paths)


LEFT_OUT = {
    "paddle.fluid.ComplexVariable",
}


def test_what_two_programs_use_is_there(on_cpu):
    rows = [row for row in USAGE if int(row["programs"]) > 1 and row["kind"] != "static-only"]
    assert {row["name"] for row in rows if lacks(row)} == LEFT_OUT
