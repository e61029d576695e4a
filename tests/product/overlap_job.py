"""Sums gradients during `backward`, and checks each sum against the ranks' own gradients."""

import sys

import numpy as np
from paddle import fluid
from paddle.fluid import layers as L
from paddle.fluid.incubate.fleet.base import role_maker
from paddle.fluid.incubate.fleet.collective import fleet

import gpugraph as gg
from gpugraph.backends.cuda.runtime.nccl import NcclExchange
from gpugraph.distributed import buckets, polls
from gpugraph.distributed.job import job
from gpugraph.ops import autograd

D = fluid.dygraph
env = D.ParallelEnv()
rank, last = env.local_rank, env.local_rank == env.nranks - 1
place = fluid.CUDAPlace(env.dev_id)
LAYERS, WIDTH = 4, 8
buckets.GPU_BUCKET_BYTES = 4 * WIDTH * (WIDTH + 1)  # one layer
#: For each sum: whether it was on the side stream, and how many kernels had been launched.
sums = []


def spy(name):
    method = getattr(NcclExchange, name)

    def noted(self, *arguments):
        sums.append((name == "start_sum", place._backend.launches))
        return method(self, *arguments)

    setattr(NcclExchange, name, noted)


spy("start_sum")
spy("all_reduce")


def counted():
    """The early and the late sums since the last call."""
    early, count = sum(is_early for is_early, _ in sums), len(sums)
    sums.clear()
    return early, count - early


def batch(step, of=rank):
    return np.random.RandomState(10 * step + of).normal(size=(3, WIDTH)).astype("float32")


class Model:
    def __init__(self):
        self.layers = [D.Linear(WIDTH, WIDTH, act="tanh") for _ in range(LAYERS)]
        self.wrapped, self.steps = D.DataParallel(D.Sequential(*self.layers)), 0
        self.parameters = self.wrapped.parameters()

    def loss(self, layers=None):
        self.steps += 1
        x = D.to_variable(batch(self.steps))
        for layer in layers or self.layers:
            x = layer(x)
        return L.reduce_sum(x * x)

    def backward(self):
        self.loss().backward()

    def step(self, work=None, patience=60):
        """Gives the counts of sums. Unless a poll is to fail, a busy machine must not make it."""
        polls.PATIENCE_SECONDS = patience
        counted()
        self.wrapped.clear_gradients()
        (work or self.backward)()
        grads = [getattr(p._node, "grad", None) for p in self.parameters]
        own = [g.numpy() if isinstance(g, gg.Tensor) else 0 for g in grads]
        self.wrapped.apply_collective_grads()
        for parameter, *parts in zip(self.parameters, *job().gather_objects(own), strict=True):
            expected = sum(parts)
            assert np.abs(expected).max() > 0
            np.testing.assert_array_equal(parameter.gradient(), expected)
        return counted()

    def warmed(self, work=None):
        assert [self.step(work) for _ in range(3)] == [(0, LAYERS), (0, LAYERS), (LAYERS, 0)]
        return self


def check_sums_start_before_backward_ends():
    model = Model().warmed()
    loss = model.loss()
    (alone,) = D.grad(loss, model.parameters[0], retain_graph=True)

    def work():
        loss.backward()
        launched = np.diff([count for _, count in sums])
        assert len(launched) == LAYERS - 1
        assert (launched > 2).all()  # more than the two copies into a bucket
        np.testing.assert_array_equal(model.parameters[0].gradient(), alone.numpy())

    assert model.step(work) == (LAYERS, 0)


def check_changed_gradients():
    model = Model().warmed()
    grad = model.parameters[2]._grad_ivar

    def after(change):
        return lambda: (model.backward(), last and change())

    assert model.step(after(lambda: grad().set_value(grad() * 3))) == (LAYERS, 1)
    assert model.step(after(model.parameters[2].clear_gradient)) == (LAYERS, 1)
    assert model.step(after(model.backward)) == (LAYERS, LAYERS)
    assert model.step() == (0, LAYERS)  # a pause, after a guess that was wrong
    assert model.step() == (LAYERS, 0)


def check_accumulation():
    model = Model()

    def work():
        for _ in range(1 + rank):
            assert not sums
            model.loss().backward(accumulate=True)

    model.warmed(work)


def check_uneven_ranks():
    model = Model().warmed()
    first, second, third, fourth = model.layers
    used = [fourth, first, fourth] if last else [first, second, third, second]
    assert model.step(lambda: model.loss(used).backward()) == (LAYERS, 0)
    assert model.step(lambda: last or model.backward(), patience=0.05) == (0, LAYERS)
    assert [model.step(), model.step()] == [(0, LAYERS), (LAYERS, 0)]

    def one_after_the_other():
        if last:
            job().gather_objects(None)
        model.backward()
        place._backend.synchronize()
        if not last:
            job().gather_objects(None)

    assert model.step(one_after_the_other, patience=0.05) == (0, LAYERS)


def check_two_models():
    ours, theirs = Model().warmed(), Model().warmed()

    def both():
        (ours.loss() + theirs.loss()).backward()

    assert ours.step(both) == (2 * LAYERS, 0)
    assert theirs.step() == (0, LAYERS)
    ours.step(), theirs.step(), theirs.step()
    # The ranks are in `backward` together, but of different models.
    order = [ours, theirs] if last else [theirs, ours]
    assert ours.step(lambda: [model.backward() for model in order]) == (0, LAYERS)


def check_a_backward_that_raises():
    model, carry = Model().warmed(), autograd._carry

    def failing(*arguments):
        if sums:
            raise KeyboardInterrupt
        return carry(*arguments)

    def work():
        autograd._carry = failing if last else carry
        try:
            model.backward()
        except KeyboardInterrupt:
            assert len(sums) == LAYERS
        else:
            assert not last
        autograd._carry = carry

    assert model.step(work) == (LAYERS, 0)


def check_a_compiled_step():
    model = Model()

    def step(x):
        L.reduce_sum(model.wrapped(x)).backward()
        model.wrapped.apply_collective_grads()

    replayed, polls.PATIENCE_SECONDS = gg.compile_step(step), 0.05
    for count in range(7):
        parts = [
            D.grad(L.reduce_sum(model.wrapped(D.to_variable(batch(count, of)))), model.parameters)
            for of in range(env.nranks)
        ]
        counted()
        (step if last and count in (4, 5) else replayed)(D.to_variable(batch(count)))
        for parameter, *each in zip(model.parameters, *parts, strict=True):
            expected = sum(g.numpy() for g in each)
            np.testing.assert_allclose(parameter.gradient(), expected, atol=1e-5)
    assert "plans=1" in repr(replayed)
    assert (np.diff([count for _, count in sums]) > 2).all()
    assert counted()[0] >= LAYERS - 1


def trained(every_rank):
    """The weights after some steps, on this rank's batches or with a plain loop over all."""
    out = x = fluid.data("x", [None, WIDTH])
    for layer in range(LAYERS):
        start = fluid.initializer.NumpyArrayInitializer(np.resize(batch(layer, 9), (WIDTH, WIDTH)))
        out = L.fc(out, WIDTH, param_attr=start, act="tanh")
    loss, optimizer = L.mean(out * out), fluid.optimizer.SGD(0.1)
    (optimizer if every_rank else fleet.distributed_optimizer(optimizer)).minimize(loss)
    executor = fluid.Executor(place)
    executor.run(fluid.default_startup_program())
    program = fluid.default_main_program() if every_rank else fleet.main_program
    for step in range(8):
        rows = np.vstack([batch(step, of) for of in (range(env.nranks) if every_rank else [rank])])
        counted()
        # With new fetches a rank has no plan, while the others have one.
        executor.run(program, {x.name: rows}, [loss] * (1 + (last and step == 6)))
    names = [p.name for p in fluid.default_main_program().all_parameters()]
    return [np.array(fluid.global_scope().find_var(name).get_tensor()) for name in names]


def check_a_fleet():
    fleet.init(role_maker.PaddleCloudRoleMaker(is_collective=True))
    found = []
    for every_rank in (True, False):
        programs = fluid.program_guard(fluid.Program(), fluid.Program())
        with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
            found.append(trained(every_rank))
    assert (np.diff([count for _, count in sums]) > 2).all()
    assert counted()[0] >= LAYERS - 1
    for expected, weight in zip(*found, strict=True):
        np.testing.assert_allclose(weight, expected, atol=1e-5)


with D.guard(place):
    if sys.argv[1:] == ["fewer"]:
        short = Model().warmed()
        sys.exit() if last else short.step(patience=0.05)
    check_sums_start_before_backward_ends()
    check_changed_gradients()
    check_accumulation()
    check_uneven_ranks()
    check_two_models()
    check_a_backward_that_raises()
    check_a_compiled_step()
    Model().warmed().backward()  # and the job ends without those sums
check_a_fleet()
