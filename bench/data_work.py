"""Loaders, saving and loading, in one source for gpugraph and, as a worker, for Paddle 1.8.5."""

import functools
import importlib
from pathlib import Path

import numpy as np

from bench.paddle_worker import Repeater, serve
from bench.static_step import perceptron, resnet18

paddle = importlib.import_module("paddle")
fluid = importlib.import_module("paddle.fluid")
BATCH = 16


def _sample(side, path):
    image = paddle.dataset.image.load_and_transform(str(path), side * 8 // 7, side, False)
    return image, np.array([int(path.stem)])


def _generator(read, paths):
    loader = fluid.io.DataLoader.from_generator(capacity=4, return_list=True)
    samples = paddle.batch(lambda: map(read, paths), BATCH)
    return loader.set_sample_list_generator(samples, fluid.CPUPlace())


def _threads(read, paths):
    loader = fluid.io.DataLoader.from_generator(capacity=4, return_list=True)
    samples = paddle.reader.xmap_readers(read, lambda: iter(paths), 2, 64)
    return loader.set_sample_list_generator(paddle.batch(samples, BATCH), fluid.CPUPlace())


def _workers(read, paths):
    class Photos(fluid.io.Dataset):
        def __getitem__(self, index):
            return read(paths[index])

        def __len__(self):
            return len(paths)

    options = {"places": fluid.CPUPlace(), "return_list": True, "batch_size": BATCH}
    return fluid.io.DataLoader(Photos(), num_workers=2, **options)


def epoch(folder, kind, side):
    """A pass over a folder of JPEG files, which gives the sums of some pixels and of the labels."""
    fluid.enable_dygraph(fluid.CPUPlace())
    make = {"generator": _generator, "threads": _threads, "workers": _workers}[kind]
    loader = make(functools.partial(_sample, side), sorted(Path(folder).glob("*.jpg")))

    def run():
        sums = [(x[:, :1, :1].numpy().sum(), label.numpy().sum()) for x, label in loader()]
        return np.sum(sums, 0, "float64").tolist()

    return run


def files(folder, form, action, network):
    """Saves or loads a network in one of Paddle's forms, and gives the count of its parameters."""
    path, executor = str(Path(folder, "model")), fluid.Executor(fluid.CPUPlace())
    loss, optimizer, _ = resnet18(fluid, 64) if network == "resnet18" else perceptron(fluid, 128)
    optimizer.minimize(loss)
    executor.run(fluid.default_startup_program())
    main, io = fluid.default_main_program(), fluid.io
    count = sum(int(np.prod(x.shape)) for x in main.all_parameters())
    if form == "dygraph":
        shapes = {x.name: list(x.shape) for x in main.all_parameters()}
        fluid.enable_dygraph(fluid.CPUPlace())
        create = fluid.dygraph.Layer().create_parameter
        state = {name: create(shape) for name, shape in shapes.items()}
    save, load = {
        "dygraph": (lambda: fluid.save_dygraph(state, path), lambda: fluid.load_dygraph(path)),
        "static": (lambda: fluid.save(main, path), lambda: fluid.load(main, path, executor)),
        "persistables": (
            lambda: io.save_persistables(executor, path),
            lambda: io.load_persistables(executor, path),
        ),
        "inference": (
            lambda: io.save_inference_model(path, ["x", "label"], [loss], executor),
            lambda: io.load_inference_model(path, executor),
        ),
    }[form]
    save()

    def run():
        (save if action == "save" else load)()
        return count

    return run


if __name__ == "__main__":
    serve(Repeater(lambda name, *settings: globals()[name](*settings)))
