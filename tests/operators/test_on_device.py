"""Every sample stays on the device, forward and backward, and runs in float16."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.ops.declare import OPERATORS
from tests.operators.test_detection import SMOOTH as REGIONS
from tests.operators.test_samples import FAMILY, SAMPLES, each, traced
from tests.support import op_types

#: Samples in which a tensor's values set the size of a result.
SIZED_BY_VALUES = {
    "affine_grid",
    "nonzero",
    "nonzero columns",
    "where true",
    "sequence_mask longest",
    "sequence_mask tensor",
    "sizes as tensors",
}
#: Samples that make float32 tensors of their own, or whose numbers lie outside float16.
NOT_FOR_HALVES = {
    "BCELoss at 0 and 1",
    "constants",
    "eye",
    "linspace, arange and full",
    "pool2d with empty windows",
    "softmax far apart",
}
#: Samples with a result that is float32 whatever the input.
SINGLE_RESULTS = ("accuracy", "chunk_eval", "shape, range and assign_value", "sizes as tensors")
HALVED = [
    sample
    for sample in SAMPLES
    if any(spec.dtype == np.float32 for spec in sample.inputs) and sample.name not in NOT_FOR_HALVES
]


def waits(device, sample):
    tensors = sample.tensors(fluid, sample.arrays())
    with device.counting() as counts:
        sums = [
            fluid.layers.reduce_sum(out.astype("float32"))
            for out in sample.outputs(fluid, tensors)
            if not out.stop_gradient
        ]
        if sums:
            fluid.layers.sum(sums).backward()
    return counts.downloads + counts.synchronizations


def is_marked(sample):
    with gg.guard(gg.CPUPlace()):
        return any(OPERATORS[type].on_host for type in op_types(traced(sample)))


@pytest.mark.parametrize("family", sorted({*FAMILY.values()}))
def test_only_marked_operators_wait_for_the_device(idle_device, family):
    samples = [s for s in SAMPLES if FAMILY[s] == family and s.name not in SIZED_BY_VALUES]
    assert [s.name for s in samples if not is_marked(s) and waits(idle_device, s)] == []


@pytest.mark.parametrize("sample", REGIONS, ids=lambda sample: sample.name)
def test_the_mark_says_which_detection_operators_wait(idle_device, sample):
    assert bool(waits(idle_device, sample)) == is_marked(sample)


def check_halves(sample):
    singles = [a.astype("f2").astype("f4") if a.dtype == "f4" else a for a in sample.arrays()]
    halves = [a.astype("f2") if a.dtype == "f4" else a.copy() for a in singles]
    if sample.name.startswith("BatchNorm"):  # its parameters stay in float32
        halves[1:] = [a.copy() for a in singles[1:]]
    found = sample.results(fluid, halves)
    with gg.guard(gg.CPUPlace()):
        expected = sample.results(fluid, singles)
    assert found.keys() == expected.keys()
    if not sample.name.startswith(SINGLE_RESULTS):
        assert found["out0"].dtype != np.float32
    for name, want in expected.items():
        size = max(np.abs(want.astype(float)).max(initial=0), 1)
        np.testing.assert_allclose(
            found[name].astype(float), want.astype(float), rtol=0, atol=0.01 * size, err_msg=name
        )


@each(HALVED)
def test_float16_follows_float32(on_cpu, sample):
    check_halves(sample)


@each([s for s in HALVED if s.name in ("softmax_with_cross_entropy", "gather overwriting", "gelu")])
def test_float16_on_cuda(cuda, sample):
    with gg.guard(cuda):
        check_halves(sample)


def test_multiplex_joins_its_inputs_and_gathers_once(idle_device):
    x, ids = gg.to_variable(np.ones((4, 20), "float32")), gg.to_variable(np.ones((4, 1), "int32"))
    with idle_device.counting() as counts:
        fluid.layers.multiplex([x, x, x], ids)
    assert (counts.launches, counts.uploads) == (3 + 1, 0)
