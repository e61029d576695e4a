"""The first three runs of a case of gpu_cases.py with an empty cache, on a device that poses as an
H100 and runs nothing. NVRTC compiles all that it would there, for the self-check and tuning too.

    python -m bench.cold_start CASE [WORKERS]
"""

import os
import sys
import tempfile
import time
from unittest import mock

import gpugraph as gg
from bench import gpu_cases
from gpugraph.backends import cuda
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import selfcheck
from gpugraph.backends.cuda.emulator.device import IdleDevice
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.runtime import builds, nvrtc


class _CompilingDevice(IdleDevice):
    processors, keeps_time = 132, True

    def _open(self):
        self.identity, self.loaded = "cold", set()

    def launch(self, kernel, blocks, arguments):
        if kernel not in self.loaded:
            nvrtc.cubin(kernel, self.capability)
            self.loaded.add(kernel)

    def time(self, work):
        return 1.0


def first_runs(name):
    """Their seconds, and how many kernels they loaded."""
    backend = CudaBackend(_CompilingDevice())
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, GPUGRAPH_CACHE_DIR=folder),
        mock.patch.object(cuda, "open_backend", return_value=backend),
        mock.patch.object(selfcheck, "_mismatch", return_value=""),  # nothing has been computed
        mock.patch.object(autotune, "BUDGET", 3600),  # so that each start does the same work
        gg.guard(gg.CUDAPlace(0)),
    ):
        run = gpu_cases.CASES[name].build(gpu_cases.FULL).ours
        start = time.perf_counter()
        gpu_cases.first_results(run)
        return time.perf_counter() - start, len(backend.device.loaded)


if __name__ == "__main__":
    builds.WORKERS = int(sys.argv[2]) if sys.argv[2:] else builds.WORKERS
    print(*first_runs(sys.argv[1]))
