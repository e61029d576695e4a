"""Export each call of `api_calls.py` as an inference model, with Paddle's results.

Run by Paddle 2 or 3: `python export_api.py FOLDER [PATTERN]`. Call number `n` gets a folder `n`
with `model.*` and `results.npz`, which has the inputs and outputs of two runs, as `x0_0`, `y0_0`
and so on. `report.json` has the calls that this release cannot export or run, and the layers of
`paddle.nn` that no call makes.
"""

import json
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import paddle
from api_calls import CALLS, INPUTS, LENGTHS
from paddle import nn, static


def leaves(result):
    if isinstance(result, (list, tuple)):
        return [x for part in result for x in leaves(part)]
    return [] if result is None else [result]


class Evaluating:
    """`paddle.nn`, whose layers come in test mode."""

    def __getattr__(self, name):
        def make(*arguments, **options):
            layer = getattr(nn, name)(*arguments, **options)
            if isinstance(layer, nn.Layer):
                layer.eval()
            return layer

        return make


NAMES = {"P": paddle, "F": nn.functional, "nn": Evaluating(), "A": paddle.linalg, "np": np}


def export(call, folder, free):
    """The lengths that are named in `free` are left open, and differ between the two runs."""
    main, startup, random = static.Program(), static.Program(), np.random.RandomState(0)
    used = [name for name in INPUTS if name in re.findall(r"(?<![\w.'])\w+\b(?!=[^=])", call)]
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        inputs = {}
        for name in used:
            shape, dtype, _ = INPUTS[name]
            stated = [-1 if n in free else LENGTHS.get(n, [n])[0] for n in shape]
            inputs[name] = static.data(name, stated, dtype)
        # Without the copy, Paddle 3 would save a last `scale` but fetch its input.
        outputs = list(map(paddle.assign, leaves(eval(call, {**NAMES, **inputs}))))
    executor, results = static.Executor(paddle.CPUPlace()), {}
    with static.scope_guard(static.Scope()):
        executor.run(startup)
        for weight in main.global_block().all_parameters():
            tensor = static.global_scope().find_var(weight.name).get_tensor()
            old = np.array(tensor)
            if old.dtype.kind == "f" and np.ptp(old) == 0:  # such as a bias or a variance
                tensor.set(random.uniform(0.5, 1, old.shape).astype(old.dtype), paddle.CPUPlace())
        prefix = str(folder / "model")
        static.save_inference_model(prefix, list(inputs.values()), outputs, executor, program=main)
        saved, names, fetches = static.load_inference_model(prefix, executor)
        for run in (0, 1):
            feeds = {}
            for name in used:
                shape, dtype, draw = INPUTS[name]
                sizes = [LENGTHS.get(n, [n])[run if n in free else 0] for n in shape]
                feeds[name] = results[f"x{run}_{name}"] = draw(random, sizes).astype(dtype)
            for i, y in enumerate(
                executor.run(saved, {name: feeds[name] for name in names}, fetches)
            ):
                results[f"y{run}_{i}"] = y
    np.savez(folder / "results.npz", **results)


def main(root, pattern=""):
    warnings.simplefilter("ignore")
    paddle.enable_static()
    failed = {}
    for number, call in enumerate(CALLS):
        if not re.search(pattern, call):
            continue
        if "nanmedian" in call and paddle.__version__ < "3":
            failed[call] = "Paddle 2 crashes on its own file"
            continue
        print(number, call, file=sys.stderr, flush=True)
        # Much of Paddle's own code needs to know some lengths.
        for free in (["N", "H", "W"], ["N"], []):
            paddle.seed(number)
            try:
                export(call, Path(root, str(number)), free)
                failed.pop(call, None)
                break
            except Exception as error:
                failed[call] = repr(error)[-300:]
    made = [getattr(nn, name, None) for name in re.findall(r"\bnn\.(\w+)", " ".join(CALLS))]
    classes = [x for x in vars(nn).values() if isinstance(x, type) and issubclass(x, nn.Layer)]
    left = sorted({x.__name__ for x in classes if x not in made})
    Path(root, "report.json").write_text(json.dumps({"failed": failed, "left": left}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
