"""Run with Paddle 1.8.5: python export_classic_sequences.py [--run] FOLDER

Saves each case of the `lod_sequences` scenarios as an inference model. With `--run`, it runs the
models that are in the folder, and writes `results.npz` beside each.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import fluid

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.paddle.scenarios._lod import built, described, feed_of
from tests.paddle.scenarios._static import static
from tests.paddle.scenarios.lod_sequences import CASES


def save(folder, build, inputs):
    def scenario(fluid, session):
        variables, outputs = built(fluid, build, inputs)
        session.start()
        names = [x.name for x in variables]
        fluid.io.save_inference_model(str(folder), names, outputs, session.executor)

    with fluid.dygraph.guard(fluid.CPUPlace()):
        static(scenario)(paddle)


def run(folder, inputs):
    executor = fluid.Executor(fluid.CPUPlace())
    (combined,) = (path.name for path in folder.glob("*params*"))
    with fluid.scope_guard(fluid.Scope()):
        program, _, fetches = fluid.io.load_inference_model(str(folder), executor, None, combined)
        feed = feed_of(fluid, inputs, fluid.CPUPlace())
        found = described(executor.run(program, feed, fetches, return_numpy=False))
    np.savez(str(folder / "results.npz"), **found)


if __name__ == "__main__":
    for name, (build, inputs, _) in CASES.items():
        folder = Path(sys.argv[-1]) / name
        if "--run" not in sys.argv:
            save(folder, build, inputs)
        elif folder.exists():
            run(folder, inputs)
