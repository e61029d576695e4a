"""Each operator's launches and waits at a realistic size, worst first. It needs no GPU.

    python -m bench.gpu_counts [PATTERN]

The device computes nothing, so an operator that reads values sees zeros, and may refuse them.
"""

import re
import sys
from unittest import mock

import gpugraph as gg
from bench.operator_cases import CASES
from bench.operator_runs import Runner
from gpugraph.backends import cuda
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import IdleDevice

#: Calls before the one that counts, after which recurring work has its plan.
_WARMING = 6


def counted(name):
    """By direction: the launches, with a graph as one; the kernels; the waits; and the uploads."""
    backend, rows = CudaBackend(IdleDevice()), {}
    backend.device.processors = 132
    with (
        mock.patch.object(cuda, "open_backend", return_value=backend),
        Runner(gg.fluid).ways(name, gg.CUDAPlace(0)) as ways,
    ):
        for way, run in ways.items():
            for _ in range(_WARMING):
                run()
            with backend.device.counting() as n:
                run()
            launches = n.launches + n.graph_launches
            rows[way] = launches, n.kernels.total(), n.synchronizations, n.uploads
    return rows


def main(pattern=""):
    rows, refused = [], []
    for name in filter(re.compile(pattern).search, CASES):
        try:
            rows += [(*counts, f"{name}, {way}") for way, counts in counted(name).items()]
        except Exception as error:
            refused.append(f"{name} was not counted: {type(error).__name__}: {error}")
    print("launches  kernels    waits  uploads")
    for *counts, label in sorted(rows, reverse=True):
        print(*(f"{n:8}" for n in counts), "", label)
    print(*refused, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
