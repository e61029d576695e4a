"""Loading a 1 GB checkpoint against Paddle 3.3.1, and inspecting a 1 GB model.

Each load has a process of its own, which reports its time without imports, its peak memory and
the bytes that it read. The files are in the page cache for both sides.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid.dygraph import Linear, Sequential
from gpugraph.fluid.dygraph.checkpoint import save_dygraph

#: By pickle protocol. Paddle takes about ten seconds for protocol 2.
ROUNDS = {4: 3, 2: 1}

pytestmark = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")

PROBE = """
import json, sys, time
{setup}
def counter(file, name):
    return next(int(line.split()[1]) for line in open("/proc/self/" + file) if name in line)
path, base, read = sys.argv[1], counter("status", "VmRSS"), counter("io", "rchar")
start = time.perf_counter()
{work}
seconds, read = time.perf_counter() - start, counter("io", "rchar") - read
peak = counter("status", "VmHWM")
print(json.dumps(dict(seconds=seconds, base=1024 * base, peak=1024 * peak, read=read)))
"""
OURS = ("import gpugraph", "state = gpugraph.load_dygraph(path)")
# Arrays, as ours are: Paddle is spared the copy into tensors.
THEIRS = ("import paddle", "state = paddle.load(path, return_numpy=True)")
RESAVE = ("import paddle", "paddle.save(paddle.load(path), path, protocol=4)")
INSPECT = ("from gpugraph.cli import main", "assert not main(['inspect', path])")


def probe(python, job, path):
    code = PROBE.format(setup=job[0], work=job[1])
    done = subprocess.run([python, "-c", code, path], check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("protocol", ROUNDS, ids="protocol{}".format)
@pytest.mark.parametrize("tensors", [1, 250], ids="tensors{}".format)
def test_load_checkpoint(record, sizes, paddle_python, tensors, protocol, tmp_path):
    paddle, size = paddle_python or pytest.skip("PADDLE3_PYTHON is not set"), sizes.file_bytes
    path = tmp_path / "model.pdparams"
    values = np.random.default_rng(0).standard_normal(size // 4 // tensors, np.float32)
    with gg.guard(gg.CPUPlace()):
        save_dygraph({f"w{i}": gg.to_variable(values) for i in range(tensors)}, path)
    del values
    if protocol == 4:
        probe(paddle, RESAVE, path)
    rounds = [
        (probe(sys.executable, OURS, path), probe(paddle, THEIRS, path))
        for _ in range(ROUNDS[protocol])
    ]
    path.unlink()
    ours, theirs = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in zip(*rounds, strict=True)
    )
    record(ours["seconds"], {"Paddle": theirs["seconds"]}, 1)
    also = {"Paddle": theirs["peak"]}
    record(ours["peak"], {"the weights": size}, 1.3, also=also, unit="B", detail="memory")


def test_inspect_model(record, sizes, tmp_path):
    width = int((sizes.file_bytes / 4 / 16) ** 0.5)
    with gg.guard(gg.CPUPlace()):
        zeros = gg.fluid.ParamAttr(initializer=gg.fluid.initializer.Constant(0))
        model = Sequential(*(Linear(width, width, zeros) for _ in range(16)))
        _, program = gg.trace(model, [gg.to_variable(np.zeros((1, width), np.float32))])
    program.save(tmp_path)
    found = probe(sys.executable, INSPECT, tmp_path)
    (tmp_path / "__params__").unlink()
    growth = found["peak"] - found["base"]
    record(found["read"], {"the weights": sizes.file_bytes}, unit="B", detail="read")
    # Modules that are imported on the way count as read. One tensor of the full size is 62 MB.
    assert max(found["read"], growth) < 30e6
