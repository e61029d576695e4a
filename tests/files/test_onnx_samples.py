"""Every operator sample goes through ONNX Runtime at other batch sizes, or is refused."""

import pytest

from gpugraph.errors import UnsupportedOperatorError
from tests.files.onnx_runtime import Exported
from tests.files.saved_cases import SAMPLES, traced
from tests.operators.samples.record import N
from tests.support import op_types

#: They compute on the host, from the values of their inputs.
REFUSED = {"chunk_eval", "hash", "similarity_focus", "unique"}
REFUSED |= {"unique_with_counts", "locality_aware_nms"}
#: Samples of operators that are exported in other uses.
REFUSED_USES = {"multiclass_nms of quadrilaterals"}
#: Their samples need a fixed batch size.
FIXED = {"diag", "max_pool2d_with_index", "max_pool3d_with_index", "warpctc"}
#: A batch of 1 is too small for them, or changes what they do, so the model fails on it.
LARGE_BATCHES = {"crop_tensor", "pad_constant_like", "index", "index_select rows", "squeeze all"}
LARGE_BATCHES |= {"trace", "trace integers"}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
@pytest.mark.filterwarnings("ignore:.*in training mode")
def test_sample(on_cpu, tmp_path, sample):
    program, path = traced(sample), tmp_path / "m.onnx"
    types = set(op_types(program))
    fixed = {name: x.shape for name, x in zip(program.feed_names, sample.arrays(5), strict=True)}
    free = {
        name: [-1 if spec.shape[axis : axis + 1] == (N,) else n for axis, n in enumerate(shape)]
        for (name, shape), spec in zip(fixed.items(), sample.inputs, strict=True)
    }
    try:
        model, batches = Exported(program, path, **free), (5, 1)
    except UnsupportedOperatorError as error:
        named = {line.split(":")[0].strip() for line in str(error).splitlines()[1:]}
        assert not path.exists()
        if named & REFUSED or sample.name in REFUSED_USES:
            return
        assert named <= FIXED
        model, batches = Exported(program, path, **fixed), (5,)
    assert not types & REFUSED
    for batch in batches[: 1 if sample.name in LARGE_BATCHES else 2]:
        model.compare(*sample.arrays(batch))
