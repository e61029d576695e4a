"""Ranks that save in every way. Each has its own number as its weight."""

import os
import time

import numpy as np
from paddle import fluid
from paddle.fluid.layers import collective

import gpugraph as gg
from gpugraph.distributed import saving
from gpugraph.formats import drafts

D = fluid.dygraph
rank, size = D.ParallelEnv().local_rank, D.ParallelEnv().nranks
commit, written = drafts.Draft.commit, []


def counted(draft, targets, *rest):
    commit(draft, targets, *rest)
    if not draft.file(0).exists():
        written.append(targets[-1])


def weight(path):
    (found,) = gg.read_weights(path).values()
    return found.item()


def writes():
    """How many saves all ranks have written since the last call. It is an exchange."""
    count = collective._c_allreduce(D.to_variable(np.array([len(written)], "float32")))
    written.clear()
    return count.numpy().item()


drafts.Draft.commit = counted
# So that a busy machine does not change who writes.
saving.PATIENCE_SECONDS = saving.TOGETHER_SECONDS = 100
with D.guard(fluid.CPUPlace()):
    layer, x = D.Linear(1, 1, bias_attr=False), D.to_variable(np.ones((1, 1), "float32"))
    layer.weight.set_value(np.full((1, 1), rank, "float32"))
    traced = D.TracedLayer.trace(layer, [x])[1]
    ways = {
        "checkpoint": lambda path: D.save_dygraph(layer.state_dict(), path),
        "program": traced.program.save,
        "traced": traced.save_inference_model,
        "jit": lambda path: D.jit.save(layer, path, [x]),
    }
    writes()
    for name, save in ways.items():
        for path, savers in (("all", range(size)), ("some", range(1, size)), (rank, [rank])):
            if rank in savers:
                time.sleep(0.02 if rank == savers[0] else 0)
                save(f"{name}_{path}")
                assert weight(f"{name}_{path}") == savers[0]
        assert writes() == 2 + size

    # The same path twice between two exchanges.
    for number in (10, 20):
        D.save_dygraph({"w": np.full(1, number + rank)}, "twice.pdparams")
    assert (weight("twice"), writes()) == (20, 2)

    # The last rank saves after rank 0 has finished: other weights, the same, and to a moved file.
    saving.TOGETHER_SECONDS = 0.01
    writes()
    for name, number, count in (("other", rank, 2), ("same", 0, 1), ("moved", 0, 2)):
        while rank == size - 1 and not os.path.exists(f"{name}.done"):
            time.sleep(0.01)
        if rank in (0, size - 1):
            D.save_dygraph({"w": np.full(1, number)}, name)
            assert weight(name) == number
        if rank == 0:
            if name == "moved":
                os.rename("moved.pdparams", "elsewhere.pdparams")
            open(f"{name}.done", "w").close()
        assert writes() == count

    # Rank 0 fails, and goes on.
    try:
        D.save_dygraph({"w": np.full(1, rank) if rank else print}, "failed.pdparams")
    except TypeError:
        assert rank == 0
    saving.PATIENCE_SECONDS = 0.1
    assert (writes(), weight("failed")) == (1, 1)

    # Rank 0 comes to no exchange until it has the files of the others.
    if rank:
        ways["checkpoint"](f"awaited_{rank}")
    while not all(os.path.exists(f"awaited_{other}.pdparams") for other in range(1, size)):
        time.sleep(0.01)
    if rank == size - 1:
        ways["checkpoint"]("after_the_others_ended")
