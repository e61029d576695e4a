"""Run an inference model on the arrays in a file, and save its outputs as out0, out1, ..."""

from __future__ import annotations

from gpugraph.cli._paths import Source, require_other, weight_file
from gpugraph.cli._running import outputs_of, read_inputs
from gpugraph.cli._terminal import counted, progress, say, table
from gpugraph.core.places import Place
from gpugraph.formats.weights import write_weights

EXAMPLES = """\
gpugraph infer exported/ --inputs in.npz --outputs out.npz
gpugraph infer det_infer.tar --inputs in.npz --outputs out.npz --place cuda:0

numpy.savez("in.npz", image=batch) writes an input named "image";
`gpugraph inspect` shows the names that a model takes.
"""


def run(source: Source, inputs: str, outputs: str, place: Place) -> int:
    target = weight_file(outputs)
    require_other(inputs, outputs)
    with progress(3) as step:
        step("Loading")
        program = source.program()
        feeds = read_inputs(inputs, program)
        step("Running")
        results = {f"out{i}": x for i, x in enumerate(outputs_of(program, feeds, place))}
        step("Writing")
        write_weights(target, results)
    say(f"Ran on {place} and wrote {counted(len(results), 'output')} to {target}")
    rows = zip(results.items(), program.fetch_names, strict=True)
    table(
        ("Output", "Variable", "Type", "Shape"),
        ((key, name, x.dtype, list(x.shape)) for (key, x), name in rows),
    )
    return 0
