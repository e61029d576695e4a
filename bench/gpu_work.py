"""What gpu_check.py runs in subprocesses. Each generator yields one result for the report."""

import gc
import importlib
import json
import os
import sys
import traceback

import gpugraph as gg
from bench import gpu_cases, timing
from bench.gpu_cases import CASES, COMPARED, FULL, OURS, TINY, difference, first_results
from bench.gpu_paths import PATHS
from gpugraph.backends import cuda
from gpugraph.backends.cuda.checks import library_cases, memory_bound_cases, selfcheck
from gpugraph.backends.cuda.launch import autotune


def _keep(name, row):
    """Into the report at once, whatever becomes of this process or of the stage."""
    if journal := os.environ.get("GPU_CHECK_JOURNAL"):
        with open(journal, "a") as file:
            print(json.dumps([name, row]), file=file)
    return row


def _verdict(found, tolerance):
    status = "passed" if found <= tolerance else "failed"
    return {"status": status, "difference": float(f"{found:.2g}"), "tolerance": tolerance}


def _on_both_places(work):
    results = []
    for place in (gg.CUDAPlace(0), gg.CPUPlace()):
        with gg.guard(place):
            results.append(work())
    return difference(*results)


def against_the_cpu(name):
    """Then the case runs at full size, so that the timings find its kernels compiled."""
    case, scale = CASES[name], TINY if cuda.emulating() else COMPARED
    autotune.BUDGET = 0
    found = _on_both_places(lambda: first_results(case.build(scale).ours))
    yield _keep(name, _verdict(found, case.tolerance))
    if not cuda.emulating():
        autotune.BUDGET = 45
        with gg.guard(gg.CUDAPlace(0)):
            first_results(case.build(FULL).ours)


def along_a_path(name):
    work, tolerance = PATHS[name]
    autotune.BUDGET = 2
    yield _keep(name, _verdict(_on_both_places(work), tolerance))


def _times(case, runs):
    if cuda.emulating():  # whose times would say nothing of the case, nor of a GPU
        timing.medians(runs, 1, 0)
        return {"stand-ins that ran": list(runs)}
    seconds = timing.medians(runs, 4, 0.08)
    row = {"ms": {name: round(time * 1e3, 4) for name, time in seconds.items()}}
    return row | (
        {"target on an H100": case.target, "met": case.meets(seconds)} if case.meets else {}
    )


def _timed(name, compiling):
    case = CASES[name]
    ours, makers = case.build(TINY if cuda.emulating() else FULL)
    own, peers, errors = first_results(ours), {}, {}
    row = _keep(name, {"status": "passed", **_times(case, {OURS: ours})})
    try:
        makers = makers(compiling)
    except Exception:
        makers, errors["all"] = {}, traceback.format_exc()[-1000:]
    for peer, make in makers.items():
        try:
            run = make()
            found = gpu_cases.against_peers(own, {peer: run})
            peers[peer] = run, found
        except Exception:  # the other times are still worth having
            errors[peer] = traceback.format_exc()[-1000:]
    if peers:
        row |= _verdict(max(found for _, found in peers.values()), case.tolerance)
        row |= _times(case, {OURS: ours} | {peer: run for peer, (run, _) in peers.items()})
    return row | ({"errors of peers": errors} if errors else {})


def _release_memory():
    """Each library's pool would keep what the next case needs in the other."""
    gc.collect()
    if not cuda.emulating():
        importlib.import_module("cupy").get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def timings(names, tuning_seconds, compiling):
    """Stops at the first error, which may have ruined this process's GPU."""
    autotune.BUDGET = tuning_seconds
    for name in names:
        try:
            with gg.guard(gg.CUDAPlace(0)):
                yield _keep(name, _timed(name, compiling))
        except Exception:
            yield _keep(name, {"status": "failed", "error": traceback.format_exc()[-2000:]})
            return
        _release_memory()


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
