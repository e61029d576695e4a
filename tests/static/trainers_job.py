"""Trains a static graph on this rank's share of each batch, in each way, and saves the weights."""

import numpy as np
import paddle.fluid as fluid
from paddle.fluid.incubate.fleet.base import role_maker
from paddle.fluid.incubate.fleet.collective import DistributedStrategy, fleet

fleet.init(role_maker.PaddleCloudRoleMaker(is_collective=True))
rank, size = fleet.worker_index(), fleet.worker_num()
place = fluid.CUDAPlace(fluid.dygraph.ParallelEnv().dev_id)  # `--place cpu` makes it the CPU
executor = fluid.Executor(place)


def train(way):
    ids, y = fluid.data("ids", [None], "int64"), fluid.data("y", [None, 1])
    # Only the first rank starts from the right values.
    table = fluid.initializer.NumpyArrayInitializer(
        np.sin(np.arange(60, dtype="f") + rank).reshape(20, 3)
    )
    rows = fluid.embedding(ids, [20, 3], is_sparse=True, param_attr=table)
    out = fluid.layers.fc(rows, 1, param_attr=fluid.initializer.Constant(0.3 + rank))
    loss = fluid.layers.mean(fluid.layers.square_error_cost(out, y))
    optimizer, strategy = fluid.optimizer.Adam(0.01, lazy_mode=True), DistributedStrategy()
    if way == "collective":
        strategy.mode, strategy.collective_mode = "collective", "grad_allreduce"
    fleet.distributed_optimizer(optimizer, strategy).minimize(loss)
    executor.run(fluid.default_startup_program())
    program = fleet.main_program
    if way == "places":
        program = fluid.CompiledProgram(fluid.default_main_program())
        program.with_data_parallel(loss.name, strategy, places=[place] * 2)
    for step in range(8):
        stream = np.random.RandomState(step)
        whole = {"ids": stream.randint(0, 20, 12), "y": stream.rand(12, 1).astype("f")}
        # A rank with new fetches has no plan, while the others have one.
        fetches = [loss] * (1 + rank * step)
        executor.run(program, {name: x[rank::size] for name, x in whole.items()}, fetches)
    fleet.save_persistables(executor, f"{way}_{rank}")
    if fleet.is_first_worker():
        fleet.save_inference_model(executor, f"{way}_model", ["ids"], [out])


for way in ("nccl2", "collective", "places"):
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        train(way)
fleet.barrier_worker()
print(fleet.split_files(list("abc")))
