"""Write the tensors of any weights or model in another format, or a model as ONNX."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph._export import export_onnx
from gpugraph.cli._paths import Source, require_other, weight_file
from gpugraph.cli._running import GivenShape, shapes_by_name
from gpugraph.cli._terminal import byte_size, progress, say
from gpugraph.core.display import counted
from gpugraph.errors import ArgumentError
from gpugraph.formats.files import as_path, suffix_of
from gpugraph.formats.weights.loading import contents, write_weights

EXAMPLES = """\
gpugraph convert epoch_9.pdparams weights.safetensors
gpugraph convert ResNet50_pretrained.tar weights.npz
gpugraph convert model.safetensors model.pdparams
gpugraph convert ch_PP-OCRv4_det_infer det.onnx
gpugraph convert yolov3/ head.onnx --fetch concat_0.tmp_0 --fetch concat_1.tmp_0
"""


def _export(source: Source, destination: str, shapes: Sequence[GivenShape]) -> int:
    target = as_path(destination)
    require_other(source.path, destination)
    with progress(2) as step:
        step("Reading")
        program = source.program()
        step("Writing")
        export_onnx(program, target, input_shapes=shapes_by_name(program, shapes))
    size = byte_size(target.stat().st_size)
    say(f"Wrote {counted(len(program.ops), 'operator')} to {target} ({size})")
    return 0


def run(given: Source, destination: str, shapes: Sequence[GivenShape]) -> int:
    if suffix_of(destination) == ".onnx":
        return _export(given, destination, shapes)
    source = given.path
    if shapes or given != Source(source):
        raise ArgumentError(
            "--shape, --fetch, --model-filename and --params-filename are only for ONNX"
        )
    target = weight_file(destination)
    require_other(source, destination)
    with progress(2) as step:
        step("Reading")
        found = contents(source)
        arrays = found.arrays
        names = {key: name for key, name in found.names.items() if key in arrays}
        step("Writing")
        # With its name table a checkpoint still fits its optimizer's state.
        write_weights(target, arrays, names or None)
    say(f"Wrote {counted(len(arrays), 'tensor')} to {target} ({byte_size(target.stat().st_size)})")
    return 0
