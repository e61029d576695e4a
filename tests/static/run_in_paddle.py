"""For Paddle 1.8: runs each model in a folder on `inputs.npz`, and writes `<model>.npz`."""

import sys
from pathlib import Path

import numpy as np
from paddle import fluid

root = Path(sys.argv[1])
inputs, executor = np.load(root / "inputs.npz"), fluid.Executor(fluid.CPUPlace())
for folder in sorted(filter(Path.is_dir, root.iterdir())):
    print(folder.name, file=sys.stderr, flush=True)
    with fluid.scope_guard(fluid.Scope()):
        program, feeds, fetches = fluid.io.load_inference_model(str(folder), executor)
        found = []
        for i in range(0, len(inputs), len(feeds)):
            feed = {name: inputs[f"arr_{i + j}"] for j, name in enumerate(feeds)}
            found += executor.run(program, feed, fetches)
    np.savez(f"{folder}.npz", *found)
