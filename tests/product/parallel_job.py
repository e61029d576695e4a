"""A data-parallel program in Paddle's API. Its argument is "train", or a fault for rank 1."""

import os
import signal
import sys
import threading
import time

import numpy as np
from paddle import fluid
from paddle.fluid import layers as L
from paddle.fluid.initializer import Constant
from paddle.fluid.layers import collective

import gpugraph as gg

D = fluid.dygraph
env = D.ParallelEnv()
fault = sys.argv[1] if env.local_rank == 1 else None


class Net(D.Layer):
    def __init__(self):
        super().__init__()
        self.conv = D.Conv2D(1, 5 if fault == "model" else 4, 3, act="relu")
        self.head = D.FC("head", 3)  # Paddle 1.6's: it makes its weights at the first call
        self.rare = self.create_parameter([3])
        self.unused = self.create_parameter([2])

    def forward(self, x, first_row):
        y = self.head(self.conv(x))
        # Only the batch's first row has this term, so the other ranks have no gradient for it.
        return L.concat([y[:1] + self.rare, y[1:]]) if first_row == 0 else y


def batches():
    random, rows = np.random.RandomState(0), 12 // env.nranks
    for _ in range(3 if fault == "fewer" else 4):
        x, y = random.normal(size=(12, 1, 5, 5)).astype("float32"), random.randint(0, 3, (12, 1))
        for start in range(0, 12, rows):
            yield x[start : start + rows], y[start : start + rows], start


class Awkward(D.Layer):
    """Each row takes its own path, so the ranks use different parameters."""

    def __init__(self):
        super().__init__()
        self.table = D.Embedding([40, 4], is_sparse=True)
        self.double = self.create_parameter([3], dtype="float64")
        self.large = self.create_parameter([700, 1001])  # in several pieces, the last one short
        self.branches = D.ParameterList([self.create_parameter([2]) for _ in range(3)])

    def forward(self, step, row):
        terms = [self.double * (row + 1), self.large * self.large * 1e4 * row]
        if row < 2:
            terms.append(self.table(D.to_variable(np.array([step, 20 + row]))))
        if row == 5 * (step % 2):
            terms.append(self.branches[max(step - 1, 0) % 3] * (step + 1))
        return sum(L.cast(L.mean(term), "float32") for term in terms)


def train_awkward():
    """Two wrappers and two optimizers, and gradients that are never cleared."""
    net, other = Awkward(), D.Layer()
    other.only_first = other.create_parameter([2])
    wrappers = [D.DataParallel(layer, D.prepare_context()) for layer in (other, net)]
    # Every rank makes its own, after the broadcast. Its gradient does not depend on its value.
    net.late = net.create_parameter([2], default_initializer=Constant(env.local_rank))
    lazy = fluid.optimizer.Adam(0.1, parameter_list=[net.table.weight], lazy_mode=True)
    plain = fluid.optimizer.SGD(0.1, parameter_list=[*net.branches, net.double, net.large])
    rows = range(env.local_rank, 6, env.nranks)
    for step in range(4):
        loss = sum(net(step, row) for row in rows) * (1 / 6)
        loss.backward()
        wrappers[1].apply_collective_grads()
        lazy.minimize(loss)
        plain.minimize(loss)

    loss = wrappers[0].scale_loss(L.mean(net.late))
    if env.local_rank == 0:
        loss = loss + L.mean(other.only_first)
    loss.backward()
    for wrapper in wrappers:
        wrapper.apply_collective_grads()
    fluid.optimizer.SGD(0.1).minimize(loss)
    return {**net.state_dict(), **other.state_dict()}


def check_halves():
    layer = D.Linear(2, 1, bias_attr=False, dtype="float16")
    model = D.DataParallel(layer, D.prepare_context())
    model(D.to_variable(np.full((1, 2), env.local_rank + 1, "float16"))).backward()
    model.apply_collective_grads()
    assert layer.weight.gradient().dtype == "float16"
    assert (layer.weight.gradient() == env.nranks * (env.nranks + 1) // 2).all()


def press_ctrl_c(model):
    """As the launcher passes it on. Rank 1 gets it inside an exchange, and rank 0 outside."""
    try:
        if env.local_rank == 0:
            time.sleep(0.3)
            os.killpg(0, signal.SIGINT)
            time.sleep(60)
        else:
            threading.Timer(0.3, os.killpg, (0, signal.SIGINT)).start()
            model.apply_collective_grads()
    except KeyboardInterrupt:
        time.sleep(1.5 if env.local_rank == 0 else 0)
        D.save_dygraph(model.state_dict(), "interrupted")
        sys.exit()


def check_meeting_through_files(model):
    """All save, and then rank 0 waits for the others' results, as evaluation scripts do."""
    if env.local_rank == 0:
        D.save_dygraph(model.state_dict(), "meeting/only_first")
        time.sleep(0.3)
    D.save_dygraph(model.state_dict(), "meeting/common")
    assert os.path.exists("meeting/common.pdparams")
    os.mkdir(f"meeting/result_{env.local_rank}")
    deadline = time.monotonic() + 60
    while not all(os.path.exists(f"meeting/result_{rank}") for rank in range(env.nranks)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def check_collectives():
    size, rank = env.nranks, env.local_rank
    x = D.to_variable(np.full((size, 2), rank + 1, "float16"))
    total = size * (size + 1) // 2
    assert (collective._c_allreduce(x).numpy() == total).all()
    assert (collective._allreduce(x, reduce_type="max").numpy() == size).all()
    assert collective._c_allgather(x, size).numpy()[::size, 0].tolist() == [*range(1, size + 1)]
    assert collective._c_reducescatter(x, size).numpy().tolist() == [[total, total]]
    assert (collective._c_broadcast(x, size - 1).numpy() == size).all()


def check_replayed_exchanges():
    layer = D.Linear(2, 1, bias_attr=False)
    wrapped = D.DataParallel(layer, D.prepare_context())

    def step(x):
        wrapped(x).backward()
        wrapped.apply_collective_grads()
        collective._c_allreduce(x)  # though nobody reads it
        every = collective._c_allgather(x, env.nranks)
        return every + L.reshape(layer.weight._grad_ivar(), [2])

    replayed = gg.compile_step(step)
    for scale in (1, 10, 100, 1000):
        rows = np.arange(2 * env.nranks, dtype="float32").reshape(-1, 1, 2) * scale
        # One rank may step eagerly, as it would after a change that only it saw.
        run = step if (scale, env.local_rank) == (100, 1) else replayed
        found = run(D.to_variable(rows[env.local_rank])).numpy()
        assert found.tolist() == (rows + rows.sum(0))[:, 0].tolist()
    assert "plans=1" in repr(replayed)


if fault == "leave":
    sys.exit()
with D.guard(fluid.CUDAPlace(env.dev_id)):
    fluid.default_main_program().random_seed = 1 + env.local_rank
    model = D.DataParallel(Net(), D.prepare_context())
    optimizer = fluid.optimizer.Momentum(0.1, 0.9)
    for step, (x, y, start) in enumerate(fluid.contrib.reader.distributed_batch_reader(batches)()):
        logits = model(D.to_variable(x), start)
        loss = model.scale_loss(L.mean(L.softmax_with_cross_entropy(logits, D.to_variable(y))))
        loss.backward()
        if step == 2 and fault == "raise":
            print(1 / 0)
        if step == 2 and fault == "die":
            os.kill(os.getpid(), 9)
        if step == 2 and fault == "vanish":
            os._exit(0)
        if step == 2 and fault == "orphan":
            os.kill(os.getppid(), 9)
            time.sleep(300)
        if step == 2 and sys.argv[1] == "interrupt":
            press_ctrl_c(model)
        model.apply_collective_grads()
        optimizer.minimize(loss)
        model.clear_gradients()
    print(loss.place)
    if fault == "fewer":
        sys.exit()
    fluid.default_main_program().random_seed = 7 + env.local_rank
    weights = {**model.state_dict(), **train_awkward()}
    np.savez(f"weights_{env.local_rank}", **{k: v.numpy() for k, v in weights.items()})
    check_meeting_through_files(model)
    check_collectives()
    check_replayed_exchanges()
    check_halves()
    time.sleep(0.3 if env.local_rank == 0 else 0)
    D.save_dygraph(weights, f"model_{env.local_rank}")
    assert D.load_dygraph("model_0")[0].keys() == weights.keys()
