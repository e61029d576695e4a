"""Every sample as a static graph, against Paddle's values, gradients and build-time facts."""

import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.core.modes import switched
from tests.operators import building
from tests.operators.test_samples import FAMILY, SAMPLES, each
from tests.paddle import recordings

BUILT = recordings.facts("built")
#: By the first word of their samples: Paddle states lengths that a run contradicts.
WRONG_SHAPES = {"detection_output", "edit_distance", "expand_as", "flatten", "matrix_nms", "sizes"}
WRONG_SHAPES |= {"locality_aware_nms", "multiclass_nms", "multiclass_nms2"}
WRONG_SHAPES |= {"retinanet_detection_output"}
#: Paddle has -1 for lengths that are known here.
VAGUE_SHAPES = {"affine_grid", "crop", "density_prior_box", "warpctc"}
#: Their results are numbered otherwise, since they are made of other operators here.
OTHER_NAMES = {"BCELoss", "L1Loss", "MSELoss", "NLLLoss", "addcmul", "clamp", "dice_loss", "eye"}
OTHER_NAMES |= {"BilinearTensorProduct", "continuous_value_model", "edit_distance", "linspace,"}
OTHER_NAMES |= {"fluid.one_hot", "logsumexp", "margin_rank_loss", "operators", "roll", "tril"}
OTHER_NAMES |= {"sampled_softmax_with_cross_entropy", "teacher_student_sigmoid_loss", "triu"}
OTHER_NAMES |= {"reshape act"}


def among(sample, kinds):
    return sample.name in kinds or sample.name.split()[0] in kinds


def check_results(sample, place, free):
    with gg.guard(gg.CPUPlace()):
        outputs = sample.outputs(fluid, sample.tensors(fluid, sample.arrays()))
    shapes = [None if out.stop_gradient else out.shape for out in outputs]
    with switched(place=None):
        actual = building.results(fluid, sample, place, free, shapes)
    recordings.assert_same(actual, recordings.arrays(FAMILY[sample], sample.name))


#: The samples were recorded in dygraph mode, where indexing and `+` treat these otherwise.
UNLIKE_DYGRAPH = {"index by steps", "linspace, arange and full"}
#: In a static graph, it stops its label's gradient.
UNLIKE_DYGRAPH |= {"label_smooth", "label_smooth prior"}
RECORDED = [sample for sample in SAMPLES if sample.name not in UNLIKE_DYGRAPH]


@each(RECORDED)
def test_values_and_gradients(sample):
    for free in (False, True):
        check_results(sample, gg.CPUPlace(), free)


@pytest.mark.slow
@each(RECORDED)
def test_values_and_gradients_on_cuda(cuda, sample):
    check_results(sample, cuda, free=True)


@each([sample for sample in SAMPLES if sample.name in BUILT])
def test_what_is_known_before_a_run(sample):
    actual, expected = building.description(fluid, sample), BUILT[sample.name]
    assert actual["stops"] == expected["stops"]
    if not among(sample, OTHER_NAMES):
        assert actual["names"] == expected["names"]
    for key in ("shapes", "free"):
        if among(sample, VAGUE_SHAPES):
            for ours, theirs in zip(actual[key], expected[key], strict=True):
                assert all(n in (m, -1) for m, n in zip(ours, theirs, strict=True))
        elif not among(sample, WRONG_SHAPES):
            assert actual[key] == expected[key]


# Suppression that keeps nothing gives one row of one element.
@each([sample for sample in RECORDED if not sample.name.endswith("nothing")])
def test_stated_lengths_are_those_of_a_run(sample):
    results = recordings.arrays(FAMILY[sample], sample.name)
    for i, shape in enumerate(building.description(fluid, sample)["free"]):
        assert all(m in (n, -1) for m, n in zip(shape, results[f"out{i}"].shape, strict=True))
