"""Feeders, loaders and readers of static graphs."""

import numpy as np

from ._nested import flat
from ._static import static


def _described(x):
    return [np.array(x), x.lod()]


def _regression(fluid, x, y):
    loss = fluid.layers.mean(fluid.layers.square_error_cost(fluid.layers.fc(x, 1), y))
    fluid.optimizer.SGD(0.1).minimize(loss)
    return loss


def _inputs(fluid):
    return fluid.data("x", [None, 3]), fluid.data("y", [None, 1])


def _epochs(fluid, s, reader, fetch, program=None):
    found = []
    for _ in range(2):
        reader.start()
        try:
            while True:
                found.append(s.run(fetch=fetch, program=program))
        except fluid.core.EOFException:
            reader.reset()
    return found


@flat
@static
def feeder_casts_reshapes_and_groups(fluid, s):
    variables = [
        fluid.layers.data("image", [1, 2, 2]),
        fluid.layers.data("label", [1], dtype="int64"),
        fluid.data("free", [None, None]),
        fluid.layers.data("words", [1], dtype="int64", lod_level=1),
        fluid.layers.data("boxes", [2], lod_level=1),
        fluid.layers.data("text", [1], dtype="int32", lod_level=2),
    ]
    samples = [
        (np.arange(4.0), 3, [1, 2, 3], [4, 5], np.ones((2, 2)), [[1], [2, 3]]),
        (np.ones(4), 1.0, [4, 5, 6], np.array([6]), np.zeros((1, 2), "int64"), [[4, 5, 6]]),
        ([0, 1, 0, 1], True, [7, 8, 9], [], np.full((3, 2), 0.5), [[], [7]]),
    ]
    feeder = fluid.DataFeeder([*variables[:-1], "text"], s.place)
    return {name: _described(x) for name, x in feeder.feed(iter(samples)).items()}


@flat
@static
def feeder_decorates_readers(fluid, s):
    feeder = fluid.DataFeeder([fluid.data("x", [None, 1])], fluid.CPUPlace())
    batches = [[[i], [i + 0.5]] for i in range(5)]
    single = feeder.decorate_reader(lambda: batches, multi_devices=False)
    grouped = feeder.decorate_reader(lambda: batches, multi_devices=True, num_places=2)
    return [
        [np.array(feed["x"]) for feed in single()],
        [[np.array(feed["x"]) for feed in group] for group in grouped()],
        [np.array(feed["x"]) for feed in feeder.feed_parallel(batches[:3], 3)],
    ]


@flat
@static
def iterable_loader_trains(fluid, s):
    x, y = _inputs(fluid)
    loader = fluid.io.DataLoader.from_generator([x, y], capacity=2)
    loss = _regression(fluid, x, y)
    samples = [(s.floats(3), float(i)) for i in range(9)]
    loader.set_sample_generator(lambda: samples, 2, drop_last=False, places=s.place)
    s.start()
    return [s.run(feed, [loss]) for _ in range(2) for feed in loader()]


@flat
@static
def iterable_loader_groups_batches(fluid, s):
    x, found = fluid.data("x", [None, 1]), []
    batches = [[s.floats(2, 1)] for _ in range(5)]
    for drop_last in (True, False):
        loader = fluid.io.DataLoader.from_generator([x], 4, drop_last=drop_last)
        loader.set_batch_generator(lambda: batches, fluid.cpu_places(2))
        found.append([[np.array(feed["x"]) for feed in group] for group in loader])
    reader = fluid.io.PyReader([x], 4, return_list=True)
    reader.decorate_batch_generator(lambda: batches, fluid.cpu_places(2))
    return found, [[[np.array(x) for x in each] for each in group] for group in reader()]


@flat
@static
def dataset_loader_feeds(fluid, s):
    rows = [(s.floats(3), s.floats(1)) for _ in range(10)]

    class Rows(fluid.io.Dataset):
        def __getitem__(self, index):
            return rows[index]

        def __len__(self):
            return len(rows)

    places = fluid.cpu_places(2)
    loader = fluid.io.DataLoader(Rows(), list(_inputs(fluid)), places, batch_size=2)
    return len(loader), [[np.array(feed["y"]) for feed in group] for group in loader()]


@flat
@static
def started_loader_overrides_feeds_and_counts_the_last_run(fluid, s):
    x, y = _inputs(fluid)
    loader = fluid.io.DataLoader.from_generator([x, y], 2, use_double_buffer=False, iterable=False)
    loss = _regression(fluid, x, y)
    step = fluid.layers.autoincreased_step_counter()
    batches = [(s.floats(2, 3), s.floats(2, 1)) for _ in range(4)]
    loader.set_batch_generator(lambda: batches)
    s.start()
    found = _epochs(fluid, s, loader, [loss, step])
    loader.start()
    first = s.run({"y": s.floats(2, 1)}, [y])
    loader.reset()
    return found, first


@flat
@static
def py_reader_is_shared_by_clones(fluid, s):
    reader = fluid.layers.py_reader(4, [[-1, 1], [-1, 1]], ["float32"] * 2, [1, 0], None, False)
    words, y = fluid.layers.read_file(reader)
    loss = _regression(fluid, fluid.layers.sequence_pool(words, "sum"), y)
    test = fluid.default_main_program().clone(for_test=True)
    batches = [[(s.floats(1 + i), i), (s.floats(2), 1)] for i in range(3)]
    reader.decorate_paddle_reader(lambda: batches)
    s.start()
    facts = [words.name, list(words.shape), words.lod_level, words.stop_gradient]
    return facts, _epochs(fluid, s, reader, [loss]), _epochs(fluid, s, reader, [loss], test)


@flat
@static
def reader_by_data_keeps_a_provider_s_lod(fluid, s):
    x = fluid.data("x", [None, 2], lod_level=1)
    reader = fluid.layers.create_py_reader_by_data(2, [x], use_double_buffer=False)
    total = fluid.layers.sequence_pool(fluid.layers.read_file(reader), "sum")
    lengths = [[1, 2], [3], [2, 1]]
    batches = [[fluid.create_lod_tensor(s.floats(3, 2), [n], fluid.CPUPlace())] for n in lengths]
    reader.decorate_tensor_provider(lambda: batches)
    s.start()
    return _epochs(fluid, s, reader, [total])


@flat
@static
def compiled_program_on_one_place(fluid, s):
    loss = _regression(fluid, *_inputs(fluid))
    main, strategy = fluid.default_main_program(), fluid.BuildStrategy()
    strategy.enable_inplace = False
    plain = fluid.CompiledProgram(main)
    parallel = fluid.CompiledProgram(main).with_data_parallel(loss.name, strategy, places=s.place)
    fluid.memory_optimize(main)
    fluid.layers.assign(np.zeros([1], "float32"), loss)
    s.start()
    feed = {"x": s.floats(4, 3), "y": s.floats(4, 1)}
    return [
        [s.run(feed, [loss], plain) for _ in range(3)],
        [s.run([feed], [loss.name], parallel, return_merged=False) for _ in range(3)],
    ]
