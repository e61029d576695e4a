"""Report the CPU kernels, GPU, driver and packages that were found, and check each place."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpugraph as gg
from gpugraph.backends import cpu, cuda
from gpugraph.backends.cuda.checks import check_all, selfcheck
from gpugraph.core.places import Place
from gpugraph.errors import DeviceError
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Pool2D, Sequential

EXAMPLES = "gpugraph doctor\n"

_TOLERANCE = 1e-4
_LONG = 60


def _section(title: str, facts: Mapping[str, str]) -> None:
    print(title)
    first_with: dict[str, str] = {}
    width = max(16, *(len(name) for name in facts if len(name) < _LONG))
    for name, fact in facts.items():
        # One missing part is often the answer to several questions.
        earlier = first_with.setdefault(fact, name) if len(fact) > _LONG else name
        print(f"  {name:{width}}  {fact if earlier == name else f'see {earlier}'}")


def _version(package: str, cure: str = "") -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"not installed{cure}"


def _results(place: Place, dtype: str) -> list[NDArray[Any]]:
    """A small network's compiled output, eager output, and a gradient."""
    numbers = np.random.default_rng(0)
    with gg.guard(place):
        network = Sequential(
            Conv2D(3, 18, 3, padding=1, dtype=dtype),
            BatchNorm(18, "relu", dtype=dtype),
            Conv2D(18, 18, 3, stride=2, groups=18, dtype=dtype),
            Pool2D(2),
            Linear(4, 5, dtype=dtype),
        )
        for name, parameter in network.named_parameters():
            low = 0.5 if name.endswith("_variance") else -1
            parameter.set_value(numbers.uniform(low, 1, parameter.shape).astype(dtype))
        network.eval()
        x = gg.to_variable(numbers.normal(size=(2, 3, 9, 11)).astype(dtype))
        out = network(x)
        out.backward()
        compiled: Any = gg.compile(network)(x)
        return [compiled.numpy(), out.numpy(), network[0].weight.gradient()]


def _check(open_place: Callable[[], Place]) -> tuple[bool, str]:
    """Float64 on the CPU, which NumPy computes, is the reference."""
    try:
        pairs = zip(
            _results(open_place(), "float32"), _results(gg.CPUPlace(), "float64"), strict=True
        )
    except DeviceError as error:
        return False, f"FAILED: {error}"
    worst = np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])
    if worst <= _TOLERANCE:
        return True, f"ok, within {worst:.0e} of float64"
    return False, f"FAILED: off by {worst:.0e}; please report this, with the lines above"


def check_gpu(number: int) -> Iterator[tuple[bool, str]]:
    """For a subprocess."""
    yield _check(partial(gg.CUDAPlace, number))


def _variant_checks(number: int) -> dict[str, tuple[bool, str]]:
    # The emulator has no hardware to examine, and compiles slowly.
    findings = check_all.examine(number, most=1 if cuda.emulating() else None)
    checks = {}
    for name, variant in selfcheck.VARIANTS.items():
        own = [finding for finding in findings if finding.variant == name]
        if own:
            right = sum(not finding.fault for finding in own)
            checks[f"GPU {number}: {name}"] = True, f"ok in {right} of {len(own)} cases"
        elif variant.need:
            checks[f"GPU {number}: {name}"] = True, f"not used, since it needs {variant.need.what}"
        for _, case, fault in own:
            if fault:
                checks[f"GPU {number}: {case}"] = False, f"FAILED: {fault}"
    return checks


def _gpu_checks(number: int) -> dict[str, tuple[bool, str]]:
    """Each fast variant, then a network, which by then uses only those that passed."""
    try:
        checks = _variant_checks(number)
    except DeviceError as error:
        return {f"CUDAPlace({number})": (False, f"FAILED: {error}")}
    found, death = check_all.in_subprocess(__name__, check_gpu.__name__, number)
    checks[f"CUDAPlace({number})"] = tuple(found[0]) if found else (False, f"FAILED: {death}")
    return checks


def _why_no_gpu() -> str:
    try:
        gg.CUDAPlace(0)
    except DeviceError as error:
        return f"not available: {error}"
    return "not available"


def run() -> int:
    hub = "; pretrained weights need: pip install huggingface_hub"
    # Four distributions provide `cv2`.
    opencv = metadata.packages_distributions().get("cv2", ["opencv-python"])[0]
    _section(
        f"gpugraph {gg.__version__}",
        {
            "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
            "NumPy": np.__version__,
            "protobuf": _version("protobuf"),
            "huggingface_hub": _version("huggingface_hub", hub),
            "OpenCV": _version(opencv, "; pictures need: pip install opencv-python-headless"),
        },
    )
    _section("CPU", cpu.describe())
    _section("CUDA", {**cuda.describe(), "Source hash": selfcheck.source_hash()})
    checks = {"CPUPlace": _check(gg.CPUPlace)}
    # The emulator's devices are all the same.
    for number in range(1 if cuda.emulating() else cuda.device_count()):
        checks.update(_gpu_checks(number))
    if len(checks) == 1:
        checks["CUDAPlace"] = True, _why_no_gpu()
    _section("Self-check", {name: text for name, (_, text) in checks.items()})
    return 0 if all(passed for passed, _ in checks.values()) else 1
