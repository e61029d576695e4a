"""Readers, loaders and data parallelism in one process."""

import importlib
import os
import random
from unittest import mock

import numpy as np


def _count(start, stop):
    return lambda: iter(range(start, stop))


def _samples():
    for i in range(7):
        yield np.full((2, 3), i, "float32"), i, [i / 2], np.array([i % 2], "uint8")


def _flat(name, batches):
    found = {}
    for i, fields in enumerate(batches):
        found[f"{name} {i}"] = [type(fields).__name__] + [str(x.stop_gradient) for x in fields]
        found.update({f"{name} {i}.{j}": x for j, x in enumerate(fields)})
    return found


def decorators(paddle):
    found = {}
    for prefix, module in (("reader", paddle.reader), ("io", paddle.fluid.io)):
        random.seed(1)
        pairs = module.compose(_count(0, 3), _count(5, 8))
        readers = {
            "cache": module.cache(_count(0, 3)),
            "map": module.map_readers(lambda a, b: a * b, _count(0, 4), _count(2, 5)),
            "shuffle": module.shuffle(_count(0, 11), buf_size=4),
            "chain": module.chain(_count(0, 2), pairs),
            "compose": module.compose(pairs, lambda: [[1]] * 4, check_alignment=False),
            "firstn": module.firstn(_count(0, 9), 3),
            "all": module.firstn(_count(0, 4), -1),
            "buffered": module.buffered(_count(0, 9), 2),
            "unbounded": module.buffered(_count(0, 9), 0),
            "xmap": module.xmap_readers(lambda x: -x, _count(0, 6), 2, 2, order=True),
            "pipes": module.multiprocess_reader([pairs, _count(0, 5)]),
        }
        for name, reader in readers.items():
            found[f"{prefix} {name}"] = repr([list(reader()), list(reader())])
        found[prefix + " unordered"] = sorted(module.xmap_readers(abs, _count(-5, 0), 3, 2)())
        found[prefix + " queue"] = repr(sorted(module.multiprocess_reader([pairs] * 2, False, 2)()))
        try:
            list(module.compose(_count(0, 2), _count(0, 3))())
        except module.ComposeNotAligned as error:
            found[prefix + " unaligned"] = isinstance(error, ValueError)
    found["batch"] = repr(list(paddle.batch(_count(0, 5), 2)()))
    found["whole"] = repr(list(paddle.fluid.io.batch(_count(0, 5), 2.0, drop_last=True)()))
    return found


def generator_loaders(paddle):
    io, place = paddle.fluid.io, paddle.fluid.CPUPlace()

    def reusing():
        held = np.zeros((2, 2))
        for i in range(3):
            held += 1
            yield held, [i, i], held.T > 1

    found = {}
    for forked in (False, True):
        loader = io.DataLoader.from_generator(capacity=2, use_multiprocess=forked)
        found.update(_flat(f"samples {forked}", loader.set_sample_generator(_samples, 3)))
        loader.set_sample_list_generator(paddle.batch(_samples, 4), places=[place])
        found.update(_flat(f"lists {forked}", loader()))
        found.update(_flat(f"batches {forked}", loader.set_batch_generator(reusing, place)))
    loader = io.DataLoader.from_generator(None, 1, False, False, True, drop_last=False)
    loader.set_batch_generator(lambda: [np.eye(2), [np.float32(3), 4]])
    batches = iter(loader)
    found.update(_flat("stepped", [next(batches), batches.next()]))
    found.update(_flat("again", batches))
    iter(loader)
    found.update(_flat("restarted", [next(loader)]))
    found["callable"] = [loader() is loader, loader.iterable]
    return found


def py_reader(paddle):
    reader = paddle.fluid.io.PyReader(capacity=3, use_double_buffer=False, return_list=True)
    reader.decorate_sample_generator(_samples, 5, drop_last=False)
    found = _flat("samples", reader())
    reader.decorate_sample_list_generator(paddle.batch(_samples, 7), paddle.fluid.CPUPlace())
    found.update(_flat("lists", reader))
    reader.decorate_batch_generator(lambda: [[np.arange(3)]])
    return {**found, **_flat("batches", reader())}


def dataset_loaders(paddle):
    io, place = paddle.fluid.io, paddle.fluid.CPUPlace()

    class Noisy(io.Dataset):
        def __len__(self):
            return 7

        def __getitem__(self, i):
            return np.full(2, i, "float32"), np.array([np.random.rand()]), i

    cases = {
        "thread": {"batch_size": 4, "shuffle": True},
        "workers": {"batch_size": 3, "shuffle": True, "num_workers": 2, "timeout": 30},
        "seeded": {
            "batch_size": 3,
            "drop_last": True,
            "num_workers": 2,
            "worker_init_fn": np.random.seed,
        },
        "sampled": {
            "batch_sampler": io.BatchSampler(indices=[6, 1, 3], batch_size=2),
            "collate_fn": lambda samples: io.default_collate_fn([s[0] * 2 for s in samples]),
            "num_workers": 1,
            "use_shared_memory": False,
            "use_buffer_reader": False,
        },
    }
    found = {}
    for name, options in cases.items():
        np.random.seed(3)
        loader = io.DataLoader(Noisy(), places=place, return_list=True, **options)
        found.update(_flat(name, list(loader) + list(loader())))
        found[name + " after"] = [len(loader), np.random.rand()]
    sampler = paddle.fluid.dataloader.BatchSampler(Noisy(), None, True, 2, drop_last=True)
    found["sampler"] = [*sampler, *sampler, [len(sampler), sampler.batch_size]]
    return found


def streams(paddle):
    io = paddle.fluid.io
    if not hasattr(io, "IterableDataset"):  # 1.8.5 has only this equivalent
        loader = io.DataLoader.from_generator(capacity=2)
        return _flat("stream", loader.set_sample_generator(_samples, 3, drop_last=False))

    class Stream(io.IterableDataset):
        def __iter__(self):
            return _samples() if io.get_worker_info().id == 1 else iter(())

    return _flat("stream", io.DataLoader(Stream(), batch_size=3, num_workers=2))


def one_process(paddle):
    fluid, parallel = paddle.fluid, paddle.fluid.dygraph.parallel

    def describe(env):
        return repr([env.nranks, env.local_rank, env.trainer_endpoints, env.current_endpoint])

    found = {"env": describe(parallel.Env()), "strategy": describe(parallel.ParallelStrategy())}
    launched = {
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ID": "1",
        "FLAGS_selected_gpus": "3",
        "PADDLE_TRAINER_ENDPOINTS": "a,b",
        "PADDLE_CURRENT_ENDPOINT": "b",
    }
    with mock.patch.dict(os.environ, launched):
        env = fluid.dygraph.ParallelEnv()
    found["launched"] = [describe(env), str(env.dev_id)]
    found["context"] = repr(fluid.dygraph.prepare_context())
    inner = fluid.dygraph.Linear(2, 1)
    model = fluid.dygraph.DataParallel(inner, parallel.ParallelStrategy())
    model.set_dict({"weight": np.ones((2, 1), "float32"), "bias": np.ones(1, "float32")})
    loss = model.scale_loss(model(fluid.dygraph.to_variable(np.float32([[2, 3]]))))
    loss.backward()
    model.apply_collective_grads()
    found.update(loss=loss, grad=inner.weight.gradient(), name=model.full_name())
    found.update(keys=list(model.state_dict()), named=[n for n, _ in model.named_parameters()])
    readers = importlib.import_module(fluid.__name__ + ".contrib.reader")
    found["share"] = list(readers.distributed_batch_reader(paddle.batch(_count(0, 4), 2))())
    with mock.patch.dict(os.environ, launched):
        found["second"] = list(readers.distributed_batch_reader(paddle.batch(_count(0, 9), 2))())
    return found


def argument_checks(paddle):
    feeder = paddle.fluid.data_feeder
    x = paddle.fluid.dygraph.to_variable(np.ones(2, "int32"))
    skipped = [
        feeder.check_variable_and_dtype(x, "x", ["float32"], "op"),
        feeder.check_type(x, "x", str, "op"),
        feeder.check_dtype(x.dtype, "x", ["bool"], "op", extra_message="no"),
    ]
    names = [
        feeder.convert_dtype(d) for d in (x.dtype, np.float16, "uint8", np.dtype("bool"), bool)
    ]
    return {"skipped": repr(skipped), "names": names}
