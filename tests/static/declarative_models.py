"""Dygraph code with control flow on tensors. Each takes `x` of shape [batch, 3] and a count `n`."""

import functools
import itertools

import numpy as np

from gpugraph import fluid
from gpugraph.fluid import dygraph, layers
from gpugraph.fluid.dygraph import to_variable

OFFSET = np.array([1, 2, 3], "float32")


def branches(x, n):
    if layers.mean(x) > 0.5:
        y, scale = x + 1, 2
    elif layers.mean(x) > 0:
        y, scale = x * x, 0.5
    else:
        y, scale = x - to_variable(OFFSET), 2
        if n > 2:
            y = -y
    return scale * y, (x if n > 1 else x * 3)


def logic(x, n):
    mean = layers.mean(x)
    if (mean > 0 and not n > 3) or n == 0:
        x = x + 1
    if 0 < n < 4:
        x = x * 2
    if mean:  # a negative tensor is false, and a negative array is true
        x = x + 10
    if mean.numpy():
        x = x + 100
    return x + 1 if n < x.shape[0] and layers.mean(x[n]) > 0 else x


def on_the_host(x, n):
    if layers.mean(x).numpy()[0] > 0:
        x = x + float(n) / 2
    if (x.numpy() > 0.8).any() or np.max(x.numpy()) < -0.1:
        x = x * max(int(n), 2)
    k = n.numpy()[0] - 3
    return x + abs(k) + k // 2 * 10 + k % 2 * 100, to_variable(x.numpy() * 2)


def counting(x, n):
    i, total = 0, 0
    while i < n:
        i += 1
        total = total + i * x / 2 + i / 4
    return x + total, x * i


def ranges(x, n):
    a, b = x, x + 1
    for i in range(n):
        a, b = b, a + b
        for j in range(i, 0, -2):
            a = a + j
    for i in range(1, n.numpy()[0], 2):
        b = b * 0.5 + i
    return a, b


def jumps(x, n):
    for i in range(n):
        if i == 1:
            continue
        if layers.mean(x) > 2:
            break
        x = x + 1
    else:
        x = x * 2
    return x


def returns(x, n):
    if n == 0:
        return x, 0
    for i in range(n):
        x = x + 0.5
        while layers.mean(x) > 1:
            if i > 0:
                return x * 2, i
            x = x - 1
    if layers.mean(x) < 0:
        return -x, -1
    return x * 3, -2


def endless(x, n):
    x = layers.abs(x) + 0.1
    for step in itertools.count():  # noqa: B007
        x = x * 1.5
        if layers.mean(x) > 2:
            break
    while True:
        x = x * 2
        if layers.mean(x) > 10 * n.astype("float32"):
            return x + step


def python_loops(x, n):
    factors = {0: 2.0, 1: 3.0, 2: -1.0, 3: 0.5}
    for i in range(4):
        if n == i:
            break
        x = x * factors[i]
    for i in range(10_000):
        if n < i:
            break
        x = x + i
    return x


def _note(found, x):
    if layers.mean(x) > 0:
        found.append(x * 2)


def lists(x, n):
    found = [x]
    for _ in range(n):
        found.append(found[-1] + 0.5)
        _note(found, found[0])
    total = x
    for i, each in enumerate(found):
        total = total + each * i
    return layers.concat(found), layers.stack(found, axis=1), total * len(found)


def lengths(x, n):
    rows = []
    for i in range(x.shape[0]):
        rows.append(x[i] * i)
    for row, other in zip(x, reversed(rows), strict=False):
        x = x + row * other
    while x.shape[0] < n:
        x = layers.concat([x, x + 1])
    if len(x) > 2:
        x = x / x.shape[0]
    return layers.reshape(x, [x.shape[0] * x.shape[1]]), layers.zeros(x.shape, "float32")


def containers(x, n):
    state, pair = {"h": x, "steps": 0}, [x, x]
    for _ in range(n):
        state["h"] = layers.tanh(state["h"] + pair[1])
        state["steps"] += 1
        pair[0] = pair[0] + 1
        pair = [pair[1], pair[0]]
    return state["h"] * state["steps"], pair[0], pair[1]


def _logged(function):
    @functools.wraps(function)
    def call(*args):
        return function(*args)

    return call


@_logged
@dygraph.no_grad
def _flipped(x):
    return -x if layers.mean(x) < 0 else x


def closures(x, n):
    count = 0

    def step(y):
        nonlocal count
        if layers.mean(y) < 1:
            count += 1
        return _flipped(y) + 0.4

    for _ in range(n):
        x = step(x)
    return (lambda y: y + count if count > 1 else y)(x)


class Gate(dygraph.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = dygraph.Linear(3, 3), dygraph.Linear(3, 3, act="tanh")
        self.__shift = to_variable(OFFSET)

    def forward(self, x):
        self.last = x
        if layers.mean(x) > 0:
            self.last = self.up(x)
            return self.last
        return self.down(x) + self.__shift


class Base(dygraph.Layer):
    def forward(self, x, n):
        return x * 2 if n > 2 else x


class Network(Base):
    def __init__(self):
        super().__init__()
        self.cell = dygraph.Sequential(Gate(), dygraph.BatchNorm(3), dygraph.Dropout(0.25))
        self.gain = self.create_parameter([3], default_initializer=fluid.initializer.Constant(0.7))

    @dygraph.declarative
    def forward(self, x, n, residual=True):
        for i in range(n):
            y = self.cell(x) * (self.gain * (i / 2 + 1))
            x = x + y if residual else y
        return super().forward(x, n)


FUNCTIONS = [branches, logic, on_the_host, counting, ranges, jumps, returns, endless]
FUNCTIONS += [python_loops, lists, lengths, containers, closures]
