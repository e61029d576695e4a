"""The threads and the refusals of a static graph's readers and datasets."""

import itertools
import threading

import numpy as np
import pytest

from gpugraph import errors, fluid
from gpugraph.fluid import layers


@pytest.fixture(autouse=True)
def fresh():
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield


def run(*fetches):
    return fluid.Executor(fluid.CPUPlace()).run(fetch_list=list(fetches))


def reader_of(source):
    reader = layers.py_reader(2, [[-1]], ["int64"])
    reader.decorate_tensor_provider(source)
    return reader, layers.read_file(layers.double_buffer(reader))


def test_reset_ends_the_thread_and_start_begins_again():
    before = set(threading.enumerate())
    reader, x = reader_of(lambda: ([np.array([i])] for i in itertools.count()))
    for _ in range(2):
        with pytest.raises(errors.ArgumentError, match=r"start\(\)"):
            run(x)
        reader.start()
        assert [run(x)[0].item() for _ in range(4)] == [0, 1, 2, 3]
        assert reader.queue.size() <= reader.queue.capacity() == 2
        reader.reset()
        assert set(threading.enumerate()) <= before


def test_the_end_recurs_and_a_generator_s_error_arrives():
    reader, x = reader_of(list)
    reader.start()
    for _ in range(2):
        with pytest.raises(fluid.core.EOFException):
            run(x)
    reader.decorate_tensor_provider(lambda: ([np.array([1 // i])] for i in (1, 0)))
    reader.start()
    assert run(x)[0] == 1
    with pytest.raises(ZeroDivisionError):
        run(x)


def feed(samples, shape=(None, 2)):
    return fluid.DataFeeder([fluid.data("x", shape)], fluid.CPUPlace()).feed(samples)


def loader(**options):
    return fluid.io.DataLoader.from_generator([fluid.data("x", [None])], 2, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: feed([([1, 2], 3)]), r"2 fields, expected 1, for \['x'\]"),
        (lambda: feed([([1, 2],), ([3],)]), "pad them or raise lod_level"),
        (lambda: feed([([1, 2, 3],)], (None, 2, 2)), "cannot be reshaped"),
        (lambda: fluid.DataFeeder([1], fluid.CPUPlace()), "Variables or names"),
        (lambda: fluid.io.DataLoader.from_generator(capacity=2), "needs feed_list"),
        (lambda: loader().set_batch_generator(list), "places is needed"),
        (lambda: loader().start(), "iterable=False"),
        (lambda: iter(loader(iterable=False)), "iterable=True"),
        (lambda: loader(iterable=False).start(), "nothing to read"),
        (lambda: layers.read_file(fluid.data("x", [1])), "what py_reader returns"),
        (lambda: fluid.DistributeTranspiler().transpile(0), "parameter servers"),
        (lambda: fluid.incubate.fleet.collective.fleet.init(object()), "role maker"),
        (lambda: fluid.fleet.parameter_server.distribute_transpiler.fleet.init(), "servers"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(errors.Error, match=message):
        call()


def dataset_of(folder, texts, kind="QueueDataset", command="cat"):
    dataset = fluid.DatasetFactory().create_dataset(kind)
    dataset.set_use_var([fluid.data("ids", [None, 1], "int64", 1), fluid.data("x", [None, 1])])
    for index, text in enumerate(texts):
        (folder / str(index)).write_text(text)
    dataset.set_filelist([folder / str(index) for index in range(len(texts))])
    dataset.set_pipe_command(command)
    dataset.set_batch_size(7)
    return dataset


def samples_in(dataset):
    found = []
    for (batch,) in fluid.io.DataLoader.from_dataset(dataset, fluid.CPUPlace(), drop_last=False):
        ids = np.split(np.array(batch["ids"]).ravel(), batch["ids"].lod()[0][1:-1])
        found += zip(np.array(batch["x"]).ravel().tolist(), map(list, ids), strict=True)
    return found


def test_threads_keep_the_order_and_a_shuffle_keeps_the_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(fluid.dataloader._multi_slot, "_CHUNK_BYTES", 50)
    samples = [(i, [i + 1] * (1 + i % 3)) for i in range(100)]
    lines = [f"{len(ids)} {' '.join(map(str, ids))} 1 {x}\n" for x, ids in samples]
    texts = ["".join(lines[at : at + 25]) for at in range(0, 100, 25)]
    queue = dataset_of(tmp_path, [*texts, "\n"], command="cat -")
    queue.set_thread(3)
    assert samples_in(queue) == samples
    (memory := dataset_of(tmp_path, texts, "InMemoryDataset")).load_into_memory()
    memory.local_shuffle()
    assert samples_in(memory) != samples == sorted(samples_in(memory))


def test_large_ids_keep_their_bits(tmp_path):
    dataset = dataset_of(tmp_path, [f"2 {2**53 + 1} {2**64 - 1} 1 0\n"])
    assert samples_in(dataset) == [(0, [2**53 + 1, -1])]


def test_training_prints_and_reports_its_fetches(tmp_path, capsys):
    dataset = dataset_of(tmp_path, ["1 1 1 2\n" * 30])
    total = layers.reduce_sum(fluid.default_main_program().global_block().var("x"))
    seen, watcher = [], fluid.executor.FetchHandler({"total": total}, period_secs=0)
    watcher.handler = lambda values: seen.append(values["total"].item())
    options = {"fetch_info": ["sum"], "print_period": 2, "fetch_handler": watcher}
    fluid.Executor(fluid.CPUPlace()).infer_from_dataset(
        None, dataset, fetch_list=[total], **options
    )
    assert capsys.readouterr().out == "sum: [14.]\n" * 2
    assert seen == [14, 14, 14, 14, 4]


@pytest.mark.parametrize(
    ("text", "command", "message"),
    [
        ("1 1 1 2\n1 1\n", "cat", "line 2 of .* ends before the slot 'x'"),
        ("0 1 2\n", "cat", "line 1 of .* count above 0"),
        ("1 1 2 2\n", "cat", "that many values"),
        ("1 1.5 1 2\n", "cat", "line 1 of .*1.5"),
        ("1 1 1 2\n1 1 2 2 2\n", "cat", "counts differ"),
        ("1 1 1 2\n", "cat; exit 3", "status 3"),
    ],
)
def test_bad_files(tmp_path, text, command, message):
    with pytest.raises(errors.Error, match=message):
        samples_in(dataset_of(tmp_path, [text], command=command))
