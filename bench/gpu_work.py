"""What gpu_check.py runs in subprocesses. Each generator yields one result for the report."""

import gc
import importlib
import traceback

import gpugraph as gg
from bench import gpu_cases, timing
from bench.gpu_cases import CASES, COMPARED, FULL, OURS, TINY, difference, first_results
from gpugraph.backends import cuda
from gpugraph.backends.cuda.checks import library_cases, memory_bound_cases, selfcheck
from gpugraph.backends.cuda.launch import autotune


def _verdict(found, case):
    status = "passed" if found <= case.tolerance else "failed"
    return {"status": status, "difference": float(f"{found:.2g}"), "tolerance": case.tolerance}


def against_the_cpu(name):
    """Then the case runs at full size, so that the timings find its kernels compiled."""
    case, results = CASES[name], []
    autotune.BUDGET = 0
    for place in (gg.CUDAPlace(0), gg.CPUPlace()):
        with gg.guard(place):
            results.append(first_results(case.build(TINY if cuda.emulating() else COMPARED).ours))
    yield _verdict(difference(*results), case)
    if not cuda.emulating():
        autotune.BUDGET = 45
        with gg.guard(gg.CUDAPlace(0)):
            first_results(case.build(FULL).ours)


def _timed(case):
    tiny = cuda.emulating()
    ours, make_peers = case.build(TINY if tiny else FULL)
    peers, row = {}, {}
    try:
        peers = make_peers()
    except Exception:  # our own time is still worth having
        row["error of the peer"] = traceback.format_exc()[-1000:]
    if peers:
        row |= _verdict(gpu_cases.against_peers(ours, peers), case)
    seconds = timing.medians({OURS: ours, **peers}, *((1, 0) if tiny else (4, 0.12)))
    row = {"status": "passed", **row, "ms": {k: round(s * 1e3, 4) for k, s in seconds.items()}}
    if case.meets and not tiny:
        row |= {"target on an H100": case.target, "met": case.meets(seconds)}
    return row


def timings(names):
    """Stops at the first error, which may have ruined this process's GPU."""
    autotune.BUDGET = 8
    for name in names:
        try:
            with gg.guard(gg.CUDAPlace(0)):
                yield _timed(CASES[name])
        except Exception:
            yield {"status": "failed", "error": traceback.format_exc()[-2000:]}
            return
        gc.collect()


def run_trials():
    """The ragged cases of the self-check, for a sanitizer to watch."""
    gpu, tiny = cuda.open_backend(0), cuda.emulating()
    if not tiny:
        # Inside the pool's large blocks, an overrun would pass for a valid access.
        importlib.import_module("cupy").cuda.set_allocator(None)
    # The vendors' libraries are not ours to watch.
    variants = [v for v in selfcheck.VARIANTS.values() if v.name not in library_cases.LIBRARIES]
    variants = [v for v in variants if v.suits(gpu.device)]
    for variant in [memory_bound_cases.transpose] if tiny else variants:
        for key in variant.examples[: 1 if tiny else None]:
            variant.check_reference(gpu, key)
            if fault := variant.judge(gpu, key):
                raise SystemExit(f"{variant.label(key)}: {fault}")
            print("ok:", variant.label(key), flush=True)
