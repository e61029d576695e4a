"""Detection where Paddle 1.8.5 gives no reference: its faults, bad input, and LoDs in programs."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import (
    ArgumentError,
    OutOfRangeError,
    ShapeError,
    UnsupportedOperatorError,
)
from gpugraph.fluid import layers as L
from tests.operators.samples.detection import boxes as box_input
from tests.operators.samples.record import Sample, exactly, real
from tests.operators.test_samples import check_derivatives
from tests.support import Net, assert_close, normal

ROIS = np.float32([[0.3, 1.2, 6.6, 4.1], [2.2, 0.4, 3.7, 5.3], [1.1, 2.6, 7.2, 3.9]])


def tensor(values, lengths=None, dtype="float32"):
    x = gg.to_variable(np.array(values, dtype))
    return grouped(x, lengths) if lengths else x


def grouped(x, lengths=(2, 1)):
    x.value().get_tensor().set_recursive_sequence_lengths([lengths])
    return x


def yolo(x, boxes, labels, anchors=(6, 4)):
    return L.yolov3_loss(x, boxes, labels, anchors, [0], 2, 0.7, 8)


FEATURES, REGIONS = real(2, 4, 6, 8), exactly(ROIS, constant=True)
SMOOTH = [
    Sample(
        "an oblong grid",
        lambda F, *inputs: yolo(*inputs),
        real(1, 7, 2, 3),
        exactly([[[0.1, 0.2, 0.3, 0.4], [0.8, 0.3, 0.2, 0.5]]], constant=True),
        exactly([[0, 1]], "int32"),
    ),
    Sample("align", lambda F, x, r: L.roi_align(x, grouped(r), 2, 3), FEATURES, REGIONS),
    Sample("pool", lambda F, x, r: L.roi_pool(x, grouped(r), 2, 3), FEATURES, REGIONS),
    Sample("position", lambda F, x, r: L.psroi_pool(x, grouped(r), 1, 1, 2, 2), FEATURES, REGIONS),
    Sample(
        "precise", lambda F, x, r: L.prroi_pool(x, grouped(r), 0.93, 2, 2), FEATURES, exactly(ROIS)
    ),
    Sample(
        "oblong parts",
        lambda F, x, r, t: L.deformable_roi_pooling(
            x, grouped(r), t, pooled_height=2, pooled_width=3
        ),
        FEATURES,
        REGIONS,
        real(3, 2, 2, 3),
    ),
]


@pytest.mark.parametrize("sample", SMOOTH, ids=lambda sample: sample.name)
def test_derivatives(on_cpu, sample):
    check_derivatives(sample)


def test_yolo_loss_treats_width_and_height_alike(on_cpu):
    x, boxes = normal(1, 7, 2, 5), np.float32([[[0.7, 0.3, 0.2, 0.4], [1.0, 1.0, 0.3, 0.3]]])
    labels, swap = tensor([[0, 1]], dtype="int32"), [1, 0, 3, 2, 4, 5, 6]
    turned = yolo(tensor(x[:, swap].swapaxes(2, 3)), tensor(boxes[..., swap[:4]]), labels, (4, 6))
    assert_close(yolo(tensor(x), tensor(boxes), labels).numpy(), turned.numpy())


def test_float16_yolo_loss_finds_cells_beyond_2048(on_cpu):
    boxes, labels = tensor([[[61.5 / 64, 50.5 / 64, 0.1, 0.1]]]), tensor([[1]], dtype="int32")
    x = tensor(np.zeros((1, 7, 64, 64)), dtype="float16")
    x.stop_gradient = False
    loss = yolo(x, boxes.astype("float16"), labels)
    loss.backward()
    assert loss.numpy().dtype == np.float16
    assert np.argwhere(x.gradient()[0, 4] < 0).tolist() == [[50, 61]]


def test_float16_anchors_of_a_large_area_are_matched(on_cpu):
    def labels(dtype):
        anchors = tensor([[0, 0, 400, 390], [500, 500, 900, 900], [0, 0, 400, 400]], dtype=dtype)
        predictions = (tensor(normal(1, 3, n), dtype=dtype) for n in (4, 1))
        truth = anchors[2:], tensor([[0]], dtype="int32"), tensor([[999, 999, 1]], dtype=dtype)
        found = L.rpn_target_assign(*predictions, anchors, None, *truth, use_random=False)
        return found[2].numpy().ravel().tolist()

    assert labels("float16") == labels("float32") == [1, 1, 0]


def test_an_oblong_yolo_loss_is_not_saved(on_cpu, tmp_path):
    inputs = tensor(normal(1, 7, 2, 5)), tensor([[[0.5] * 4]]), tensor([[0]], dtype="int32")
    program = gg.trace(Net(lambda net, *xs: yolo(*xs)), list(inputs))[1]
    with pytest.raises(UnsupportedOperatorError, match="square"):
        program.save(tmp_path)


@pytest.mark.parametrize(
    ("box", "label", "cause"),
    [([0.5] * 4, 2, "a label"), ([0.5] * 4, -1, "a label"), ([30, 0.5, 8, 8], 0, "fractions")],
)
def test_yolo_loss_refuses_bad_truth(place, box, label, cause):
    with pytest.raises(OutOfRangeError, match=cause):
        yolo(tensor(normal(1, 7, 2, 2)), tensor([[box]]), tensor([[label]], dtype="int32")).numpy()


def test_labels_and_matches_out_of_range(place):
    labels, matches = tensor([[3]], dtype="int32"), tensor([[2], [0]], dtype="int32")
    with pytest.raises(OutOfRangeError, match="a label"):
        L.sigmoid_focal_loss(tensor([[0, 0]]), labels, tensor([1], dtype="int32")).numpy()
    with pytest.raises(OutOfRangeError, match=r"a matched index, .* has no such row"):
        L.target_assign(tensor(ROIS[:, None], [2, 1]), matches)[0].numpy()


def test_detection_output_honours_its_background(on_cpu):
    priors = tensor(box_input(6).make(np.random.RandomState(0), 1))
    inputs = tensor(normal(1, 6, 4)), tensor(normal(1, 6, 3)), priors, priors * 0.1
    assert set(L.detection_output(*inputs, background_label=2).numpy()[:, 0]) == {0, 1}


def test_locality_aware_nms_leaves_its_inputs(on_cpu):
    boxes, scores = tensor([[[0, 0, 4, 4], [0, 0, 4, 6]]]), tensor([[[0.25, 0.75]]])
    assert L.locality_aware_nms(boxes, scores, 0.1, 5, 5).numpy().tolist() == [[0, 1, 0, 0, 4, 5.5]]
    assert (boxes.numpy()[0, 0, 3], scores.numpy()[0, 0, 0]) == (4, 0.25)


def test_regions_must_say_which_image_they_belong_to(on_cpu):
    x = tensor(normal(2, 1, 6, 8))
    alone = L.roi_align(x[:1], tensor(ROIS)).numpy()
    assert_close(alone, L.roi_align(x, tensor(ROIS, [3, 0])).numpy())
    with pytest.raises(ArgumentError, match=r"roi_align: ROIs .*set_recursive_sequence_lengths"):
        L.roi_align(x, tensor(ROIS))
    with pytest.raises(ShapeError, match="for 2 images"):
        L.roi_align(x, tensor(ROIS, [1, 1, 1]))
    with pytest.raises(ShapeError, match=r"grouped at \[2, 1\]"):
        L.roi_pool(x, tensor(ROIS), rois_lod=tensor([2, 1], dtype="int64"))
    with pytest.raises(ArgumentError, match="NaN"):
        L.roi_align(x, tensor(ROIS * np.nan, [2, 1]))
    with pytest.raises(ArgumentError, match="no LoD for shape"):
        tensor(ROIS, [2, 2])


def test_pooling_no_regions(on_cpu):
    x, none = tensor(normal(1, 4, 6, 8)), tensor(np.zeros((0, 4)))
    for pool in (L.roi_align, L.roi_pool, L.prroi_pool):
        assert pool(x, none, pooled_height=2, pooled_width=3).shape == [0, 4, 2, 3]
    assert L.psroi_pool(x, none, 1, 1.0, 2, 2).shape == [0, 1, 2, 2]


def test_random_sampling_keeps_its_quota_and_follows_the_seed(on_cpu):
    def sample():
        rois, info = tensor(ROIS[:1] + np.linspace(0, 9, 60)[:, None]), tensor([[20, 20, 1]])
        truth = tensor([[1]], dtype="int32"), tensor([[0]], dtype="int32"), tensor(ROIS[:1])
        found = L.generate_proposal_labels(rois, *truth, info, 8, class_nums=2)
        assert found[1].numpy().ravel().tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
        return found[0].numpy().tolist()

    gg.seed(1)
    first, second = sample(), sample()
    gg.seed(1)
    assert sample() == first != second


def test_an_image_without_true_boxes_has_only_negatives(on_cpu):
    crowd, info = tensor([[0]], [0, 1], "int32"), tensor([[20, 20, 1]] * 2)
    predictions = tensor(normal(2, 3, 4)), tensor(normal(2, 3, 1))
    truth = tensor(ROIS[:1], [0, 1])
    found = L.rpn_target_assign(*predictions, tensor(ROIS), None, truth, crowd, info)
    assert found[2].numpy().ravel().tolist()[:4] == [0, 0, 0, 1]


@pytest.mark.parametrize("source", ["fed", "set in forward", "held"])
def test_a_lod_reaches_traced_and_compiled_layers(place, source):
    x, held = tensor(normal(2, 3, 6, 8)), tensor(ROIS, [1, 2])

    def forward(net, x, rois):
        if source != "fed":
            rois = held if source == "held" else grouped(rois * 1.0, [1, 2])
        return L.roi_align(x, rois, 2, 2)

    net, rois = Net(forward), held if source == "fed" else tensor(ROIS)
    expected, program = gg.trace(net, [x, rois])
    for run in (program, gg.compile(program), gg.compile(net)):
        assert_close(run(x, rois).numpy(), expected.numpy())


def test_an_executor_is_fed_a_lod(on_cpu):
    x, rois = normal(2, 3, 6, 8), tensor(ROIS, [2, 1])
    net = Net(lambda net, x, rois: (L.roi_pool(x, rois), rois * 2))
    program = gg.trace(net, [tensor(x), rois], ["x", "rois"], ["out", "doubled"])[1]
    feed = {"x": x, "rois": fluid.create_lod_tensor(ROIS, [[1, 2]], gg.CPUPlace())}
    executor = fluid.Executor(gg.CPUPlace())
    out, doubled = executor.run(program, feed, ["out", "doubled"], return_numpy=False)
    assert (out.lod(), doubled.lod()) == ([], [[0, 1, 3]])
    assert_close(np.array(out), L.roi_pool(tensor(x), tensor(ROIS, [1, 2])).numpy())


def test_a_compiled_layer_sees_weights_set_through_their_holder(place):
    layer, x = fluid.dygraph.Linear(2, 1, bias_attr=False), tensor([[1, 2]])
    compiled = gg.compile(layer)
    compiled(x)
    layer.weight.value().get_tensor().set(np.float32([[3], [4]]), gg.CPUPlace())
    assert (layer.weight.place, compiled(x).numpy().item()) == (place, 11)


def test_average_precision_of_nothing_found_and_of_further_classes(place):
    box = [0.1, 0.1, 0.5, 0.5]
    truth = tensor([[1, *box], [7, *box]], [1, 1])
    assert L.detection.detection_map(tensor([[-1]], [1]), truth, 2).numpy().tolist() == [0]
    found = tensor([[7, 0.9, *box]], [0, 1])
    assert L.detection.detection_map(found, truth, 2).numpy().tolist() == [0.5]


@pytest.mark.parametrize(
    ("found", "truth", "error", "words"),
    [
        (np.ones((2, 5)), np.ones((2, 5)), ShapeError, "DetectRes"),
        (np.ones((2, 6)), np.ones((2, 4)), ShapeError, "Label has shape"),
        (np.ones((2, 6)), -np.ones((2, 5)), OutOfRangeError, "Label holds the class -1"),
    ],
)
def test_average_precision_of_bad_rows(on_cpu, found, truth, error, words):
    with pytest.raises(error, match=words):
        L.detection.detection_map(tensor(found, [1, 1]), tensor(truth, [1, 1]), 2)
