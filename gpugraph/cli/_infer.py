"""Run an inference model on the arrays in a file, and save its outputs as out0, out1, ..."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpugraph.cli._paths import Source, require_other, weight_file
from gpugraph.cli._running import read_inputs, tensors_of
from gpugraph.cli._terminal import progress, say, table
from gpugraph.compiled import compile
from gpugraph.core.display import counted
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import guard, no_grad
from gpugraph.core.places import Place
from gpugraph.debug import profiler
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _profile_report
from gpugraph.formats.files import as_path
from gpugraph.formats.weights.loading import write_weights
from gpugraph.graph.program import Program

EXAMPLES = """\
gpugraph infer exported/ --inputs in.npz --outputs out.npz
gpugraph infer det_infer.tar --inputs in.npz --outputs out.npz --place cuda:0
gpugraph infer exported/ --inputs in.npz --outputs out.npz --fetch pool2d_1.tmp_0
gpugraph infer exported/ --inputs in.npz --outputs out.npz --profile --trace trace.json

numpy.savez("in.npz", image=batch) writes an input named "image";
`gpugraph inspect` shows the names that a model takes. An input "words" with a LoD
has its offsets in "words.lod0", such as [0, 2, 5] for sequences of 2 and 3 rows.
"""


def _events(model: Callable[..., Any], feeds: Sequence[Any]) -> list[profiler.Event]:
    """Of a second call, since the first builds kernels and packs weights."""
    profile = profiler.start()
    try:
        model(*feeds)
        profile.events.clear()
        model(*feeds)
    finally:
        profiler.stop()
    return profile.events


def _profile(program: Program, feeds: Sequence[Any], place: Place, trace: str | None) -> None:
    events = []
    with guard(place), no_grad():
        for title, model in (("Operators", program), ("Compiled kernels", compile(program))):
            found = _events(model, feeds)
            print(f"\n{title}\n{_profile_report.table(found, 'total')}")
            events += found
    if trace is not None:
        _profile_report.write_trace(events, trace)
        say(f"Wrote the trace to {trace}")


def _check_trace(trace: str, inputs: str, outputs: str) -> None:
    """Only an earlier trace may be replaced: a model's files can have any name, `.json` too."""
    path = as_path(trace)
    taken = path.resolve() in (as_path(inputs).resolve(), as_path(outputs).resolve())
    if taken or (path.exists() and not _profile_report.is_trace(path)):
        raise ArgumentError(f"the trace would overwrite {trace}, which is no trace; name another")


def run(
    source: Source, inputs: str, outputs: str, place: Place, profile: bool, trace: str | None
) -> int:
    target = weight_file(outputs)
    require_other(inputs, outputs)
    require_other(source.path, outputs)
    if trace is not None:
        _check_trace(trace, inputs, outputs)
    with progress(3) as step:
        step("Loading")
        program = source.program()
        feeds = read_inputs(inputs, program)
        step("Running")
        tensors = {f"out{i}": x for i, x in enumerate(tensors_of(program, feeds, place))}
        results = {key: x.numpy() for key, x in tensors.items()}
        # Only these say which image a detector's rows belong to.
        offsets = {
            f"{key}.lod{level}": np.array(starts, np.int64)
            for key, x in tensors.items()
            for level, starts in enumerate(lod_of(x))
        }
        step("Writing")
        write_weights(target, results | offsets)
    say(f"Ran on {place} and wrote {counted(len(results), 'output')} to {target}")
    rows = zip(results.items(), program.fetch_names, strict=True)
    table(
        ("Output", "Variable", "Type", "Shape"),
        ((key, name, x.dtype, list(x.shape)) for (key, x), name in rows),
    )
    if profile or trace is not None:
        _profile(program, feeds, place, trace)
    return 0
