"""Shape inference of the sequence, detection and loss operators that have no sample."""

import contextlib

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.core.lod import from_lengths, with_lod
from gpugraph.errors import Error
from gpugraph.graph.program import Op, run_op
from gpugraph.graph.shapes import Inference
from gpugraph.ops.declare import OPERATORS
from tests.operators.samples import UNSAMPLED
from tests.operators.test_shapes import mismatches
from tests.support import normal


def ints(*values, dtype="int32"):
    return np.array(values, dtype)[:, None]


def boxes(count):
    low = np.abs(normal(count, 2)) * 4
    return np.hstack([low, low + 5 + np.abs(normal(count, 2, seed=1))])


# A tuple is an array with the lengths of its sequences, level by level.
MAP, ROIS, TRUTH = normal(2, 12, 9, 8), (boxes(5), [2, 3]), (boxes(3), [1, 2])
CLASSES, CROWD = (ints(1, 2, 1), [1, 2]), (ints(0, 0, 0), [1, 2])
INFO, MATCHES = np.float32([[30, 40, 1]] * 2), np.int32([[0, -1, -1, -1], [-1, 1, 0, -1]])
BINS = {"pooled_height": 2, "pooled_width": 3}
ANCHORS = normal(2, 3, 4, 5), normal(2, 12, 4, 5), boxes(60), np.ones((60, 4), "float32")
PROPOSING = {"pre_nms_topN": 20, "post_nms_topN": 7, "nms_thresh": 0.5, "min_size": 1, "eta": 1}
OUTLINES = np.tile(np.float32([[1, 1], [9, 2], [5, 9]]), (3, 1)), [1, 2], [1, 1, 1], [3, 3, 3]
STATISTICS = np.zeros(23, "int64")

#: The inputs in the order of their slots, and the attributes.
CASES = {
    "viterbi_decode": ([normal(2, 5, 3), normal(3, 3), np.array([4, 2])], {}),
    "lod_reset": ([normal(5, 3)], {"target_lod": [0, 2, 5]}),
    "sequence_expand": ([normal(2, 3), ROIS], {}),
    "sequence_softmax": ([(normal(5, 1), [2, 3])], {}),
    "im2sequence": ([MAP], {"kernels": [2, 3], "strides": [2, 1]}),
    "lstm": ([(normal(5, 12), [2, 3]), None, None, normal(3, 12), normal(1, 21)], {}),
    "gru": ([(normal(5, 9), [2, 3]), None, normal(3, 9)], {}),
    "lstmp": (
        [(normal(5, 12), [2, 3]), None, None, normal(2, 12), normal(3, 2), normal(1, 21)],
        {},
    ),
    "sequence_concat": ([[ROIS, TRUTH]], {}),
    "sequence_conv": ([ROIS, normal(12, 2)], {"contextLength": 3}),
    "sequence_enumerate": ([CLASSES], {"win_size": 2}),
    "filter_by_instag": ([ROIS, CLASSES, ints(2)], {"is_lod": True}),
    "sequence_erase": ([CLASSES], {"tokens": [2]}),
    "sequence_expand_as": ([normal(2, 3), ROIS], {}),
    "sequence_pad": ([ROIS, normal(1)], {}),
    "sequence_pool": ([ROIS], {}),
    "sequence_reshape": ([ROIS], {"new_dim": 2}),
    "sequence_reverse": ([ROIS], {}),
    "sequence_scatter": ([normal(2, 4), CLASSES, normal(3, 1)], {}),
    "sequence_slice": ([ROIS, ints(0, 1), ints(2, 1)], {}),
    "sequence_unpad": ([normal(2, 3, 4), ints(2, 1)], {}),
    "beam_search": (
        [ints(1, 2, 3, 0, 1), normal(5, 1), None, ROIS],
        {"level": 0, "beam_size": 2, "end_id": 0},
    ),
    "rnn": (
        [normal(5, 4, 6), [normal(2, 4, 3)], [normal(9, 6), normal(9, 3)] * 2 + [normal(9)] * 4],
        {"mode": "GRU", "hidden_size": 3, "is_bidirec": True},
    ),
    "ctc_align": ([(ints(1, 1, 0, 2, 3), [2, 3])], {}),
    "auc": (
        [np.full((3, 2), 0.5, "float32"), ints(0, 1, 1, dtype="int64"), STATISTICS, STATISTICS],
        {"num_thresholds": 10},
    ),
    "center_loss": (
        [normal(3, 4), ints(0, 1, 1), normal(2, 4), normal(1)],
        {"cluster_num": 2, "need_update": True},
    ),
    "box_clip": ([ROIS, INFO], {}),
    "detection_map": ([(np.abs(normal(3, 6)), [1, 2])] * 2, {"class_num": 3}),
    "nms": ([boxes(5)], {"iou_threshold": 0.3}),
    "multiclass_nms2": (
        [(boxes(15).reshape(5, 3, 4), [2, 3]), normal(5, 3)],
        {"score_threshold": 0.0, "nms_top_k": 4, "keep_top_k": 4},
    ),
    "bipartite_match": ([(np.abs(normal(3, 4)), [1, 2])], {}),
    "target_assign": ([(normal(3, 1, 5), [1, 2]), MATCHES], {}),
    "mine_hard_examples": ([normal(2, 4), None, MATCHES, normal(2, 4)], {}),
    "roi_align": ([MAP, ROIS], BINS),
    "roi_pool": ([MAP, ROIS], BINS),
    "prroi_pool": ([MAP, ROIS], BINS),
    "psroi_pool": ([MAP, ROIS], {**BINS, "output_channels": 2}),
    "deformable_psroi_pooling": (
        [MAP, ROIS, normal(5, 2, 2, 3)],
        {**BINS, "no_trans": False, "spatial_scale": 1.0, "output_dim": 4, "group_size": [1, 1]}
        | {"part_size": [2, 3], "sample_per_part": 2, "trans_std": 0.1},
    ),
    "roi_perspective_transform": (
        [MAP, (np.float32([[1, 1, 6, 1, 6, 5, 1, 5]] * 3), [1, 2])],
        {"transformed_height": 4, "transformed_width": 5},
    ),
    "generate_proposals": ([*ANCHORS[:2], INFO, *ANCHORS[2:]], PROPOSING),
    "generate_proposals_v2": ([*ANCHORS[:2], INFO[:, :2], *ANCHORS[2:]], PROPOSING),
    "distribute_fpn_proposals": (
        [ROIS],
        {"min_level": 2, "max_level": 4, "refer_level": 3, "refer_scale": 6},
    ),
    "collect_fpn_proposals": ([[ROIS, TRUTH], [normal(5, 1), normal(3, 1)]], {"post_nms_topN": 6}),
    "rpn_target_assign": ([boxes(9), TRUTH, CROWD, INFO], {"rpn_straddle_thresh": 0.0}),
    "retinanet_target_assign": ([boxes(9), TRUTH, CLASSES, CROWD, INFO], {}),
    "generate_proposal_labels": (
        [ROIS, CLASSES, CROWD, TRUTH, INFO],
        {"batch_size_per_im": 4, "fg_fraction": 0.5, "fg_thresh": 0.5, "bg_thresh_hi": 0.5}
        | {"bg_thresh_lo": 0.0, "bbox_reg_weights": [1.0] * 4, "class_nums": 3},
    ),
    "generate_mask_labels": (
        [INFO, CLASSES, CROWD, OUTLINES, ROIS, (ints(1, 0, 2, 1, 0), [2, 3])],
        {"num_classes": 3, "resolution": 4},
    ),
}
PARTS = {"rnn": 1, "distribute_fpn_proposals": 3}


def use_of(type):
    """The operator of a case, and its inputs by name."""
    (given, attrs), declared, inputs, values = CASES[type], OPERATORS[type], {}, {}
    for slot, held in zip(declared.inputs, given, strict=False):
        for i, x in enumerate(held if isinstance(held, list) else [] if held is None else [held]):
            array, *levels = x if isinstance(x, tuple) else [x]
            inputs.setdefault(slot.name, []).append(name := f"{slot.name} {i}")
            values[name] = with_lod(gg.to_variable(array.copy()), from_lengths(*levels))
    outputs = {
        slot.name: [f"{slot.name}.{i}" for i in range(PARTS[type] if slot.many else 1)]
        for slot in declared.outputs
    }
    return Op(type, inputs, outputs, attrs), values


def inferred(op, values, shape_of):
    inference = Inference()
    for name in op.input_arg_names:
        inference.give(name, shape_of(values[name]._shape), values[name]._dtype)
    inference.run(op)
    return inference


def test_every_such_operator_has_a_case():
    families = ("ops.sequence", "ops.detection", "ops.losses", "ops.nn.metrics")
    # That one takes tensor arrays.
    lacking = UNSAMPLED - CASES.keys() - {"beam_search_decode"}
    left = [OPERATORS[type].formula.__module__ for type in lacking]
    assert not [module for module in left if any(family in module for family in families)]


@pytest.mark.parametrize("type", CASES)
@pytest.mark.parametrize("free", [False, True])
def test_shapes_are_those_of_a_real_run(on_cpu, type, free):
    op, values = use_of(type)
    axes = {name: x._shape for name, x in values.items()}
    inference = inferred(op, values, lambda shape: [-1 if free and n > 1 else n for n in shape])
    run_op(op, values)
    wrong, _ = mismatches(inference, {name: values[name] for name in op.output_arg_names}, axes)
    assert not wrong


@pytest.mark.parametrize("type", CASES)
def test_shapes_from_a_damaged_file_take_no_memory_and_give_our_errors(on_cpu, type):
    op, values = use_of(type)
    for damage in (lambda s: (), lambda s: s[1:], lambda s: (*s, 2), lambda s: [10**15] * len(s)):
        with contextlib.suppress(Error):
            assert inferred(op, values, damage).values.keys() >= {*op.output_arg_names}
