"""A program that is exported, checked, and loaded into ONNX Runtime."""

import numpy as np
import onnx
import pytest

import gpugraph as gg
from tests.files.saved_cases import results
from tests.support import assert_close


class Exported:
    def __init__(self, program, path, /, **shapes):
        gg.export_onnx(program, path, input_shapes=shapes)
        onnx.checker.check_model(path, full_check=True)
        onnxruntime = pytest.importorskip("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.program, self.graph = program, onnx.load(path, load_external_data=False).graph
        self.types = {node.op_type for node in self.graph.node}

    def __call__(self, *inputs):
        return self.session.run(None, dict(zip(self.program.feed_names, inputs, strict=True)))

    def compare(self, *inputs, tolerance=1e-4):
        for got, want in zip(self(*inputs), results(self.program, inputs), strict=True):
            assert got.dtype == want.dtype
            if want.dtype.kind == "f":
                assert_close(got, want, max(tolerance, 2 * np.finfo(want.dtype).eps))
            else:
                np.testing.assert_array_equal(got, want, strict=True)
