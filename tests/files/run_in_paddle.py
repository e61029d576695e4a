"""Runs saved models in real Paddle: `python run_in_paddle.py executor|predictor|layer FOLDER`.

Each subfolder holds a model and `feeds.npz`, and gets `results.npz` or `error.txt`. This keeps to
the syntax of Python 3.7, as Paddle 1.8 needs.
"""

import sys
from pathlib import Path

import numpy as np
import paddle


def in_fluid(folder, feeds):
    from paddle import fluid

    executor = fluid.Executor(fluid.CPUPlace())
    combined = [name for name in ("__params__", "__variables__") if (folder / name).exists()]
    with fluid.scope_guard(fluid.Scope()):
        program, names, fetches = fluid.io.load_inference_model(
            str(folder), executor, params_filename=combined[0] if combined else None
        )
        assert names == list(feeds)
        return list(map(np.array, executor.run(program, feeds, fetches, return_numpy=False)))


def in_static(folder, feeds):
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        program, names, fetches = paddle.static.load_inference_model(str(folder / "m"), executor)
        assert names == list(feeds)
        return list(map(np.array, executor.run(program, feeds, fetches, return_numpy=False)))


def in_predictor(folder, feeds):
    from paddle import inference

    config = inference.Config(str(folder / "m.pdmodel"), str(folder / "m.pdiparams"))
    config.disable_gpu()
    config.disable_mkldnn()
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    for name, array in feeds.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]


def in_layer(folder, feeds):
    outputs = paddle.jit.load(str(folder / "m"))(*map(paddle.to_tensor, feeds.values()))
    return [out.numpy() for out in (outputs if isinstance(outputs, (list, tuple)) else [outputs])]


def main(how, root):
    classic = paddle.__version__.startswith("1.")
    executor = in_fluid if classic else in_static
    run = {"executor": executor, "predictor": in_predictor, "layer": in_layer}[how]
    for folder in sorted(Path(root).iterdir()):
        print("running", folder.name, file=sys.stderr, flush=True)
        try:
            results = run(folder, dict(np.load(str(folder / "feeds.npz"))))
            np.savez(str(folder / "results.npz"), *results)
        except Exception as error:
            (folder / "error.txt").write_text(repr(error)[-1500:], encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
