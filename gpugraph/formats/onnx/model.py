"""Puts a translated program into ONNX's file, and large weights into one beside it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from gpugraph.formats.files import writing
from gpugraph.formats.onnx.graph import OPSET, described, element_type, pruned
from gpugraph.formats.onnx.translation import Translation
from gpugraph.graph.symbolic import is_fixed

_IR_VERSION = 8
#: A protobuf message holds less than 2 GiB.
LARGEST_FILE = 2**31 - 2**20
#: Smaller tensors stay in the model, where shape inference can read them.
_SMALLEST_EXTERNAL = 1024
_PAGE = 4096


def _model(translation: Translation) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
    """The model without its constants, and those."""
    g, inputs, outputs = translation.g, translation.inputs, translation.outputs
    free = {
        n.terms: f"{x.name}_{axis}"
        for x in inputs
        for axis, n in enumerate(x.shape)
        if not is_fixed(n)
    }

    stored = {x.name for x in inputs} | g.constants.keys()
    named = [
        helper.make_node("Identity", [x.name], [n]) for n, x in outputs.items() if n not in stored
    ]
    nodes, needed = pruned(g.nodes + named, outputs)
    graph = helper.make_graph(
        nodes,
        "program",
        [described(x.name, x, free) for x in inputs],
        [described(name, x, free) for name, x in outputs.items()],
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="gpugraph",
    )
    return model, {name: array for name, array in g.constants.items() if name in needed}


def _external(name: str, array: NDArray[Any], file: BinaryIO, location: str) -> onnx.TensorProto:
    file.write(bytes(-file.tell() % _PAGE))  # so that it can be mapped
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array).data)
    return tensor


def write(translation: Translation, path: Path) -> None:
    model, constants = _model(translation)
    size = model.ByteSize() + sum(a.nbytes + len(name) + 64 for name, a in constants.items())
    beside = [path.with_name(f"{path.name}.data")] if size > LARGEST_FILE else []
    with writing(*beside, path) as files:
        for name, array in constants.items():
            if beside and array.nbytes >= _SMALLEST_EXTERNAL:
                tensor = _external(name, array, files[0], beside[0].name)
            else:
                tensor = numpy_helper.from_array(array, name)
            model.graph.initializer.append(tensor)
        files[-1].write(model.SerializeToString())
