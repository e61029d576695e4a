"""Runs the examples at small sizes, on gpugraph or on real Paddle.

`recorded/NAME.json` maps arguments for `examples/NAME.py` to the losses that Paddle 1.8.5 gave.
The runs of one file take place in order in one folder, so a later one can load what an earlier one
saved. To add a run, give it an empty list; turn dropout off, since the masks differ. Then record:

    python -m tests.examples.harness [NAME ...]

with PADDLE_PYTHON naming a Python that has paddlepaddle==1.8.5, and PaddleX for `finetuning`. Keep
the detector wide: dead units give proposals equal scores, which Paddle sorts in no fixed order.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
NAMES = sorted(path.stem for path in (HERE / "recorded").glob("*.json"))


def gpugraph(place):
    return [sys.executable, "-m", "gpugraph", "run", "--place", place]


def recorded(name):
    return json.loads((HERE / "recorded" / f"{name}.json").read_text())


def run(python, name, arguments, folder):
    """The example's losses and what it printed. `python` is the command that runs a script."""
    report = Path(folder) / "losses.json"
    command = [*python, HERE / "observe.py", report, EXAMPLES / f"{name}.py", *arguments.split()]
    paths = filter(None, [str(EXAMPLES.parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(report.read_text()), done.stdout


def losses(python, name, folder):
    return {arguments: run(python, name, arguments, folder)[0] for arguments in recorded(name)}


if __name__ == "__main__":
    for example in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            found = losses([os.environ["PADDLE_PYTHON"]], example, scratch)
        rows = [f"{json.dumps(k)}: {[round(x, 6) for x in v]}" for k, v in found.items()]
        (HERE / "recorded" / f"{example}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
