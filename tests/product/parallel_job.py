"""A data-parallel program in Paddle's API. Its argument is "train", or a fault for rank 1."""

import os
import sys

import numpy as np
from paddle import fluid
from paddle.fluid import layers as L
from paddle.fluid.layers import collective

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


def check_collectives():
    size, rank = env.nranks, env.local_rank
    x = D.to_variable(np.full((size, 2), rank + 1, "float16"))
    total = size * (size + 1) // 2
    assert (collective._c_allreduce(x).numpy() == total).all()
    assert (collective._allreduce(x, reduce_type="max").numpy() == size).all()
    assert collective._c_allgather(x, size).numpy()[::size, 0].tolist() == [*range(1, size + 1)]
    assert collective._c_reducescatter(x, size).numpy().tolist() == [[total, total]]
    assert (collective._c_broadcast(x, size - 1).numpy() == size).all()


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
        model.apply_collective_grads()
        optimizer.minimize(loss)
        model.clear_gradients()
    print(loss.place)
    D.save_dygraph(model.state_dict(), f"model_{env.local_rank}")
    np.savez(f"weights_{env.local_rank}", **{k: v.numpy() for k, v in model.state_dict().items()})
    if sys.argv[1] == "train":
        check_collectives()
