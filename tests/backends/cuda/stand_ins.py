"""An emulated GPU that keeps time, and a library for it that computes in NumPy."""

import ctypes
import subprocess
import tempfile
from functools import partial

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import check_all
from gpugraph.backends.cuda.checks.product_cases import convolved
from gpugraph.backends.cuda.checks.selfcheck import VARIANTS
from gpugraph.backends.cuda.emulator import compiler
from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.emulator.memory import live
from gpugraph.backends.cuda.runtime.device import byte_range
from gpugraph.backends.cuda.runtime.library import VENDORS, AttentionTask, Method
from gpugraph.backends.precision import decoded, encoded
from gpugraph.errors import DeviceError

ACTIVATIONS = {None: lambda x: x, "relu": lambda x: np.maximum(x, 0), "clip": np.clip}


class Bench(EmulatedDevice):
    """`cost` drives its clock. `library` stands in for every vendor's, or they come by name."""

    keeps_time = True

    def __init__(self, name, cost=lambda kernel: 1, library=None, **libraries):
        super().__init__(0)
        self.identity, self.cost = name, cost
        self.launched, self.clock, self.timings = [], 0, 0
        for vendor, each in (dict.fromkeys(VENDORS, library) if library else libraries).items():
            self._libraries[VENDORS[vendor]], each.device = each, self

    def _prepare(self, kernel, blocks, arguments):
        run = super()._prepare(kernel, blocks, arguments)

        def timed():
            self.launched.append(kernel)
            self.clock += self.cost(kernel)
            run()

        return timed

    def time(self, work):
        self.synchronize()
        start, self.timings = self.clock, self.timings + 1
        work()
        self.synchronize()
        return self.clock - start

    def has_library(self, vendor):
        return vendor in self._libraries

    def queue(self, stream, work, cost):
        """As a library's kernel: it runs late, or is captured."""

        def timed():
            self.launched.append("library")
            self.clock += cost
            with np.errstate(all="ignore"):
                work()

        (stream.put if stream.captured is None else stream.captured.append)(timed)


def try_in_this_process(monkeypatch):
    """Another process would not have the stand-in."""

    def here(device, name, case):
        return VARIANTS[name].judge(CudaBackend(device), VARIANTS[name].examples[case])

    monkeypatch.setattr(check_all, "try_apart", here)


def load_library(name, source=""):
    """Make this process find a shared library of this name, which has only that source."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{name}"
        options = "-shared", "-fPIC", f"-Wl,-soname,{name}", "-x", "c++", "-", "-o", path
        subprocess.run([*compiler.find().command, *options], input=source, text=True, check=True)
        ctypes.CDLL(path)


def at(address, where):
    """The emulated memory with this layout."""
    size = len(byte_range(where))
    memory = (ctypes.c_char * size).from_address(address)
    return np.ndarray(where.shape, where.dtype, memory, strides=where.strides)


def require_memory(address, size):
    span = range(address, address + size)
    if size and not any(memory.holds(span) for memory in live()):
        raise DeviceError("A library was given memory that is not there.")


def read(address, where):
    return decoded(at(address, where)).astype(np.float64)


def convolution(kind, a, b, shape, window, groups):
    """One pass, by the definitions of a Task."""
    out = np.zeros(shape)
    x, weight, dy = {"Forward": (a, b, out), "DataGrad": (out, b, a), "WeightGrad": (b, out, a)}[
        kind
    ]
    parts = zip(
        np.split(x, groups, 1), np.split(weight, groups), np.split(dy, groups, 1), strict=True
    )
    which = ["Forward", "DataGrad", "WeightGrad"].index(kind)
    return np.concatenate([convolved(*part, window)[which] for part in parts], int(which < 2))


def attention(q, k, v, mask, scale):
    """By the definition of an AttentionTask, whose scores are float32."""
    scores = (scale * q @ k.swapaxes(2, 3) + mask).astype(np.float32).astype(np.float64)
    powers = np.exp(scores - scores.max(3, keepdims=True))
    return powers / powers.sum(3, keepdims=True) @ v


class Library:
    """Right and fast, unless its options or a subclass say otherwise."""

    version = "1"

    def __init__(self, cost=0.1, workspace=1000, activations=ACTIVATIONS):
        self.cost, self.workspace, self.activations = cost, workspace, activations
        self.tasks = []

    def offers(self, task, stream):
        if task.activation not in self.activations:
            return {}
        return {"only": partial(Method, self.workspace, partial(self.enqueue, task))}

    def offers_attention(self, task, stream):
        return {"only": partial(Method, self.workspace, partial(self.enqueue, task))}

    def enqueue(self, task, stream, addresses):
        assert not any(address % 16 for address in addresses)
        require_memory(addresses.workspace, self.workspace)
        self.tasks.append(task)
        self.device.queue(stream, partial(self.compute, task, addresses), self.cost)

    def product(self, task, a, b):
        if task.kind == "Matmul":
            return a @ b
        return convolution(task.kind, a, b, task.out.shape, task.window, task.groups)

    def attend(self, q, k, v, mask, scale):
        return attention(q, k, v, mask, scale)

    def compute(self, task, addresses):
        if self.workspace:
            ctypes.memset(addresses.workspace, 0xFF, self.workspace)
        if isinstance(task, AttentionTask):
            given = (
                read(*pair) if pair[0] else 0 for pair in zip(addresses, task[:4], strict=False)
            )
            result = self.attend(*given, task.scale)
            at(addresses.out, task.out)[...] = encoded(result, task.out.dtype)
            return
        sums = self.product(task, read(addresses.a, task.a), read(addresses.b, task.b))
        if task.bias is not None:
            shape = (task.out.shape[1], 1, 1) if task.window else task.out.shape[-1:]
            sums += read(addresses.bias, layout.dense(shape, task.bias))
        if task.residual is not None:
            order = layout.CHANNELS_LAST if task.window else None
            sums += read(addresses.residual, layout.dense(sums.shape, task.residual, order))
        result = self.activations[task.activation](sums, *task.parameters)
        at(addresses.out, task.out)[...] = encoded(result, task.out.dtype)
