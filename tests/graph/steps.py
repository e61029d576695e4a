"""Being replaced by `gg.compile_step`: use that in new tests."""

import gpugraph as gg


def state_of(model, optimizer):
    return []


def Replayed(step, tensors, feeds):
    return gg.compile_step(step)
