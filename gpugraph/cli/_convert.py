"""Write the tensors of any checkpoint, weight folder or model in another format."""

from __future__ import annotations

from gpugraph.cli._paths import require_other, weight_file
from gpugraph.cli._terminal import byte_size, counted, progress, say
from gpugraph.formats import checkpoints
from gpugraph.formats.files import writing
from gpugraph.formats.weights import contents, write_weights

EXAMPLES = """\
gpugraph convert epoch_9.pdparams weights.safetensors
gpugraph convert ResNet50_pretrained.tar weights.npz
gpugraph convert model.safetensors model.pdparams
"""


def run(source: str, destination: str) -> int:
    target = weight_file(destination)
    require_other(source, destination)
    with progress(2) as step:
        step("Reading")
        found = contents(source)
        arrays = found.arrays
        names = {key: name for key, name in found.names.items() if key in arrays}
        step("Writing")
        if names and target.suffix == ".pdparams":
            # With its name table a checkpoint still fits its optimizer's state.
            with writing(target) as (file,):
                checkpoints.write(file, arrays, names)
        else:
            write_weights(target, arrays)
    say(f"Wrote {counted(len(arrays), 'tensor')} to {target} ({byte_size(target.stat().st_size)})")
    return 0
