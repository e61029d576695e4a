"""Classify a picture with a pretrained ResNet-50, then trace, fold and compile the network."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpugraph as gg
from gpugraph.backends import cuda
from gpugraph.cli._images import SAMPLE_CREDIT, load_batch
from gpugraph.core.places import Place
from gpugraph.errors import DownloadError
from gpugraph.models._weights import download

EXAMPLES = """\
gpugraph demo
gpugraph demo photo.jpg --place cuda:0
"""

_SHOWN = 5
_MOST_RUNS, _MOST_SECONDS = 50, 1.0


def _network() -> tuple[gg.Layer, bool]:
    try:
        return gg.models.resnet50(pretrained=True), True
    except DownloadError as error:
        print(f"No pretrained weights: {error}")
        print("Running on seeded weights instead, so the classes mean nothing.")
        gg.seed(0)
        return gg.models.resnet50(), False


def _class_names() -> dict[str, str]:
    try:
        config = download("microsoft/resnet-50", "config.json")
    except DownloadError as error:
        print(f"No class names: {error}")
        return {}
    names: dict[str, str] = json.loads(config.read_text(encoding="utf-8"))["id2label"]
    return names


def _timed(run: Callable[[], Any]) -> tuple[NDArray[Any], float]:
    """The result, and the median time once warm, with the copy to the host."""
    # The CPU keeps a packed weight only from its second use, so that run is slow too.
    run()
    result = run().numpy()
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _MOST_SECONDS:
        start = time.perf_counter()
        run().numpy()
        times.append(time.perf_counter() - start)
    return result, statistics.median(times)


def run(image: str | None, place: Place) -> int:
    batch = load_batch(image)
    with gg.guard(place), gg.no_grad():
        model, pretrained = _network()
        names = _class_names() if pretrained else {}
        model.eval()
        x = gg.to_variable(batch)
        _, program = gg.trace(model, [x], feed_names=["image"], fetch_names=["logits"])
        fused, report = gg.fuse_bn(program)
        fast = gg.compile(fused)
        runs = {
            "eager": _timed(lambda: model(x)),
            "folded": _timed(lambda: fused(x)),
            "compiled": _timed(lambda: fast(x)),
        }

    eager, eager_time = runs["eager"]
    logits = runs["compiled"][0][0].astype(np.float64)
    odds = np.exp(logits - logits.max())
    emulated = " (emulated)" if isinstance(place, gg.CUDAPlace) and cuda.emulating() else ""
    print(f"ResNet-50 on {place}{emulated}: {image or SAMPLE_CREDIT}\n")
    for index in np.argsort(-logits)[:_SHOWN]:
        print(f"  {odds[index] / odds.sum():6.1%}  {names.get(str(index), f'class {index}')}")
    change = max(float(np.abs(result - eager).max()) for result, _ in runs.values())
    print(f"\n{len(report.folded)} batch norms folded, {len(report.left)} left")
    print(
        f"Largest change in the logits: {change:.1e}, on logits up to {np.abs(eager).max():.3g}\n"
    )
    for name, (_, seconds) in runs.items():
        print(f"  {name:9}{seconds * 1e3:9.2f} ms {eager_time / seconds:6.1f}x")
    return 0
