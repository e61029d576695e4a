"""The rule that enlarges a sample, and ways to write the cases that it does not suit."""

import numpy as np

from tests.operators.samples import FAMILIES
from tests.operators.samples.record import (
    Input,
    N,
    Sample,
    exactly,
    operator,
    real,
)

#: By the highest rank among the inputs: the batch size, and the factor for other lengths above 1.
GROWTH = {1: (100_000, 25_000), 2: (256, 256), 3: (32, 32), 4: (8, 12), 5: (2, 8)}
SAMPLES = {sample.name: sample for family in FAMILIES.values() for sample in family}


class Sequences(Input):
    """Rows with a LoD. A case that has any runs as a static graph."""

    def __init__(self, rows, *levels):
        super().__init__(rows.shape, rows.draw, rows.dtype, not rows.differentiable)
        self.levels = [list(map(int, lengths)) for lengths in levels]


def enlarged(sample):
    batch, factor = GROWTH[max(1, *(len(x.shape) for x in sample.inputs))]

    def grown(x):
        shape = [batch if n == N else n if n == 1 else n * factor for n in x.shape]
        return Input(shape, x.draw, x.dtype, not x.differentiable)

    return like(sample.name, *map(grown, sample.inputs))


def like(name, *inputs, case=""):
    """The sample of that name, on other inputs."""
    sample = SAMPLES[name]
    name = (name + " " + case).strip()
    return Sample(name, sample.call, *inputs, paddle_gradient=sample.paddle_gradient)


def fixed(*shape, **options):
    return real(*shape, constant=True, **options)


def chances(*shape, power=1):
    return Input(shape, lambda random, shape: random.rand(*shape) ** power, constant=True)


def filled(value, *shape, dtype="int64"):
    return exactly(np.broadcast_to(value, shape), dtype, constant=True)


def raw(type, slots, *inputs, outputs="Out", unused="", **attrs):
    def call(F, *xs):
        return operator(
            F, type, dict(zip(slots.split(), xs)), outputs.split(), unused.split(), **attrs
        )

    return Sample(type, call, *inputs)
