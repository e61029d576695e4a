"""`gpugraph launch ... rank_steps.py SIDE STEPS`: rank 0 prints the seconds of each step."""

import sys
import time

import numpy as np

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import dygraph, layers

WARM_UP = 2

side, steps = map(int, sys.argv[1:])
with gg.guard():
    model = dygraph.DataParallel(gg.models.resnet18(), dygraph.prepare_context())
    optimizer = fluid.optimizer.Momentum(1e-4, 0.9, model.parameters())
    rank = dygraph.ParallelEnv().local_rank
    images = gg.to_variable(np.random.default_rng(rank).random((8, 3, side, side), np.float32))
    labels = gg.to_variable(np.arange(8).reshape(8, 1))
    for step in range(WARM_UP + steps):
        start = time.perf_counter()
        loss = layers.mean(layers.softmax_with_cross_entropy(model(images), labels))
        model.scale_loss(loss).backward()
        model.apply_collective_grads()
        optimizer.minimize(loss)
        model.clear_gradients()
        if step >= WARM_UP and rank == 0:
            print(time.perf_counter() - start)
