"""From the start of a process to its result. Files are in the page cache; teardown is skipped."""

import subprocess
import sys

import numpy as np

from bench import engines
from bench.workloads import agree

OURS = "import gpugraph as gg; run = gg.compile(gg.load_program({prefix!r} + '.pdmodel'))"
PADDLE = "from bench.paddle_worker import predictor; run = predictor({prefix!r}, {threads}, {dnn})"
FIRST_RESULT = """
import numpy as np
out = np.asarray(run(np.load({image!r})))
os.write(1, out.tobytes())
"""


def process(python, code, threads):
    command = [python, "-c", f"import os\n{code}\nos._exit(0)"]
    options = {"cwd": engines.ROOT, "env": engines.environment(threads)}
    return lambda: subprocess.check_output(command, **options)


def test_import(race):
    ours, peers = process(sys.executable, "import gpugraph", 2), {}
    if engines.installed("torch"):
        peers["PyTorch"] = process(sys.executable, "import torch", 2)
    also = {"NumPy alone": process(sys.executable, "import numpy", 2)}
    for run in (ours, *peers.values()):
        run()
    race(ours, peers, 0.25, also=also)


def test_first_result(race, sizes, saved, paddle_python, threads, tmp_path):
    """Of a saved ResNet-50. Paddle starts with oneDNN and without, and the sooner counts."""
    image, prefix = str(tmp_path / "image.npy"), str(saved("resnet50"))
    np.save(image, sizes.images(1))

    def contestant(python, code, **options):
        code = (code + FIRST_RESULT).format(prefix=prefix, image=image, threads=threads, **options)
        run = process(python, code, threads)
        return lambda: np.frombuffer(run()[-4000:], np.float32)

    ours, peers = contestant(sys.executable, OURS), {}
    if paddle_python:
        peers["Paddle Inference"] = contestant(paddle_python, PADDLE, dnn=True)
        peers["Paddle Inference without oneDNN"] = contestant(paddle_python, PADDLE, dnn=False)
    agree(ours, peers)
    race(ours, peers, 0.5)
