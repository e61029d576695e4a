"""Datasets of MultiSlot text."""

import contextlib
import gzip
import importlib
import io
import os
import tempfile

import numpy as np

from ._nested import flat
from ._static import static

_FILES = {
    "a.txt": "2 3 0 2 0.5 0 1 1\n1 0 2 -1 2e-1 1 0\n3 7 7 1 2 0 0 1 1\n",
    "b.gz": "1 9 2 1.5 2.5 1 0 and more\n4 0 2 0 4 2 3 4 1 1\n",
}


@contextlib.contextmanager
def _dataset(fluid, kind, command="cat"):
    variables = [
        fluid.data("ids", [None, 1], "int64", lod_level=1),
        fluid.data("dense", [None, 2]),
        fluid.data("label", [None, 1], "int64"),
    ]
    dataset = fluid.DatasetFactory().create_dataset(kind)
    assert isinstance(dataset, getattr(fluid.dataset, kind))
    dataset.set_use_var(variables)
    dataset.set_batch_size(2)
    dataset.set_pipe_command(command)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)  # where Paddle's trainer leaves its settings
        for name, text in _FILES.items():
            with (gzip.open if "gz" in name else open)(os.path.join(folder, name), "wt") as file:
                file.write(text)
        dataset.set_filelist([os.path.join(folder, name) for name in _FILES])
        if kind == "InMemoryDataset":
            dataset.load_into_memory()
        yield dataset, variables


def _batches(fluid, dataset, drop_last):
    return [
        [{name: np.array(x) for name, x in feed.items()}, feed["ids"].lod()]
        for (feed,) in fluid.io.DataLoader.from_dataset(dataset, [fluid.CPUPlace()], drop_last)
    ]


@flat
@static
def queue_goes_through_its_pipe(fluid, s):
    with _dataset(fluid, "QueueDataset", "tr 7 8") as (dataset, _):
        return _batches(fluid, dataset, False), _batches(fluid, dataset, True)


@flat
@static
def memory_drops_zero_ids(fluid, s):
    with _dataset(fluid, "InMemoryDataset") as (dataset, _):
        return dataset.get_memory_data_size(), _batches(fluid, dataset, False)


@flat
@static
def training_from_a_dataset(fluid, s):
    with _dataset(fluid, "QueueDataset") as (dataset, (ids, dense, label)):
        rows = fluid.layers.embedding(ids, [10, 2], is_sparse=True)
        out = fluid.layers.fc([fluid.layers.sequence_pool(rows, "sum"), dense], 2, act="softmax")
        loss = fluid.layers.mean(fluid.layers.cross_entropy(out, label))
        fluid.optimizer.SGD(0.1).minimize(loss)
        s.start()
        found, main = [], fluid.default_main_program()
        for run in [s.executor.train_from_dataset] * 3 + [s.executor.infer_from_dataset]:
            run(main, dataset)
            found.append([s.value("embedding_0.w_0"), s.value("fc_0.w_1")])
        return found


@flat
@static
def generators_write_slots(fluid, s):
    module = importlib.import_module(fluid.__name__ + ".incubate.data_generator")
    found = []
    for kind, form in (("MultiSlotDataGenerator", float), ("MultiSlotStringDataGenerator", str)):

        class Generator(getattr(module, kind)):
            def generate_sample(self, line, form=form):
                return lambda: [[("a", [form(i), form(2)]), ("b", [form(i)])] for i in range(3)]

            def generate_batch(self, samples):
                return lambda: samples[::-1]

        generator = Generator()
        generator.set_batch(2)
        with contextlib.redirect_stdout(io.StringIO()) as text:
            generator.run_from_memory()
        found.append(text.getvalue())
    return found
