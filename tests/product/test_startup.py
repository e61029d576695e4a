"""What a program does not pay for before it asks."""

import subprocess
import sys
import tracemalloc

import gpugraph as gg
from gpugraph.fluid.dygraph import Linear
from tests.support import normal

ON_DEMAND = (
    *("concurrent.", "cuda.", "cupy.", "google.protobuf.", "huggingface_hub.", "multiprocessing."),
    *("cv2.", "scipy.", "subprocess.", "tqdm."),
    *(f"gpugraph.{name}." for name in ("_summary", "cli", "dataset", "models", "pretrained", "v2")),
    *("gpugraph.compiled.", "gpugraph.porting."),
    *(f"gpugraph.formats.{name}." for name in ("paddle.exporters", "paddle.importers", "v2")),
)
SCRIPT = """
import sys, numpy
before = set(sys.modules)
import gpugraph as gg
with gg.guard(gg.CPUPlace()):
    gg.fluid.dygraph.Linear(2, 2)(gg.to_variable(numpy.ones((1, 2), "float32"))).backward()
print(*set(sys.modules) - before)
assert set(gg.__all__) <= set(dir(gg))
from gpugraph import *
assert models.resnet18 and v2.layer and pretrained.EarlyStop and dataset.mnist
assert not hasattr(gg, "modles")
"""


def test_an_import_and_a_step_on_the_cpu_load_little():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert "gpugraph.fluid.layers" in loaded
    assert [name for name in loaded if f"{name}.".startswith(ON_DEMAND)] == []
    assert [name for name in loaded if name.startswith("gpugraph.backends.cuda.")] == []


def test_a_loaded_program_keeps_the_arrays_that_were_read(on_cpu, tmp_path):
    gg.trace(Linear(1000, 1000), [gg.to_variable(normal(1, 1000))])[1].save(tmp_path)
    gg.load_program(tmp_path)
    tracemalloc.start()
    try:
        gg.load_program(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 4e6 < peak < 6e6
