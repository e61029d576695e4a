"""What loaders do beyond the recorded scenarios."""

import itertools
import time

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import io
from gpugraph.fluid.layers import collective
from gpugraph.reader import _processes


def loader_of(reader, places=None, **options):
    return io.DataLoader.from_generator(capacity=2, **options).set_batch_generator(reader, places)


@pytest.mark.parametrize("mapping", [1 << 17, 1 << 22])
def test_large_batches_stay_whole_and_in_order(place, mapping, monkeypatch):
    monkeypatch.setattr(_processes, "_MAPPING_SIZE", mapping)
    images = np.random.default_rng(0).random((23, 101, 99), np.float32)

    class Images(io.Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, i):
            time.sleep(0.02 * (i == 0))
            return images[i], images[i].T.astype(">f8"), i

    batches = list(io.DataLoader(Images(), batch_size=2, num_workers=3))
    assert {x.place for fields in batches for x in fields} == {place}
    for field, expected in enumerate((images, images.transpose(0, 2, 1), range(23))):
        np.testing.assert_array_equal(np.concatenate([b[field].numpy() for b in batches]), expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_shared_by_worker(on_cpu, workers):
    class Stream(io.IterableDataset):
        def __iter__(self):
            info = io.get_worker_info()
            return ([i] for i in (range(info.id, 5, info.num_workers) if info else range(5)))

    batches = [
        x.numpy().tolist() for (x,) in io.DataLoader(Stream(), batch_size=2, num_workers=workers)
    ]
    assert batches == ([[0, 2], [1, 3], [4]] if workers else [[0, 1], [2, 3], [4]])


@pytest.mark.parametrize("forked", [False, True])
def test_a_reader_may_use_tensors(place, forked):
    def reader():
        x = gg.to_variable(np.ones((300, 300), np.float32)[: 2 if place != gg.CPUPlace() else None])
        yield [fluid.layers.matmul(x, x, transpose_y=True)]

    next(reader())  # starts the parent's own threads before the fork
    ((product,),) = loader_of(reader, gg.CPUPlace(), use_multiprocess=forked)
    assert product.place is place
    assert (product.numpy() == 300).all()


def test_it_reads_ahead_by_its_capacity(on_cpu):
    read = []
    batches = iter(loader_of(lambda: ([read.append(i) or i] for i in itertools.count())))
    next(batches)
    while len(read) < 4:
        time.sleep(0.001)
    time.sleep(0.05)
    assert len(read) == 4  # one taken, two queued and one in hand


@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_dataset(on_cpu, workers):
    assert list(io.DataLoader([], num_workers=workers)) == []


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: list(loader_of(lambda: [[[[1], [1, 2]]]])), errors.ShapeError, "field 0"),
        (lambda: list(loader_of(lambda: [[[1], ["a"]]])), errors.DTypeError, "field 1"),
        (lambda: list(io.DataLoader([{"a": 1}])), errors.ArgumentTypeError, "not dict"),
        (lambda: list(io.DataLoader([[1], [1, 2]], batch_size=2)), errors.ShapeError, "fields"),
        (lambda: loader_of(iter([])), errors.ArgumentTypeError, "a reader is a function"),
        (lambda: loader_of(list, [gg.CPUPlace()] * 2), errors.ArgumentError, "one place"),
        (io.DataLoader.from_generator, errors.ArgumentError, "capacity"),
        (lambda: iter(io.PyReader(capacity=1)), errors.ArgumentError, "nothing to read"),
        (lambda: io.PyReader(capacity=1).start(), errors.UnsupportedError, "static graph"),
        (lambda: gg.batch(list, 0), errors.ArgumentError, "batch_size"),
    ],
)
def test_bad_input(on_cpu, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_one_rank_exchanges_with_itself(place):
    x = gg.to_variable(np.float32([1, 2]))
    x.stop_gradient = False
    y = collective._c_reducescatter(collective._c_allgather(x, 1, use_calc_stream=True), 1)
    y = collective._c_broadcast(collective._c_allreduce(y, reduce_type="max"))
    (y * y).backward()
    assert (y.numpy().tolist(), x.gradient().tolist()) == ([1, 2], [2, 4])


@pytest.mark.parametrize(
    "call",
    [
        fluid.dygraph.prepare_context,
        lambda: fluid.dygraph.DataParallel(gg.Layer(), None),
        lambda: collective._allreduce(gg.to_variable(np.ones(1))),
    ],
)
def test_ranks_that_no_launcher_started_are_refused(on_cpu, monkeypatch, call):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "4")
    with pytest.raises(errors.JobError, match="4 ranks"):
        call()
