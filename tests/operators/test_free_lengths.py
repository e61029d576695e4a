"""A length that is inferred from free ones is right at every size that an operator accepts."""

import itertools
import tracemalloc

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import ArgumentError, Error, ShapeError
from gpugraph.graph.program import Op, run_op
from gpugraph.graph.shapes import Inference
from gpugraph.graph.symbolic import is_fixed, same
from gpugraph.ops.declare import OPERATORS
from tests.operators.test_shapes import mismatches

FLOAT, INT = np.dtype("float32"), np.dtype("int64")
SIZES = range(1, 8)
#: In a case, the two free lengths. An attribute may also be a function of them.
A, B = (lambda a, b: a), (lambda a, b: b)


def at(value, a, b):
    if isinstance(value, list):
        return [at(item, a, b) for item in value]
    return value(a, b) if callable(value) else value


def op_at(type, shapes, attrs, a, b):
    outputs = {slot.name: [slot.name + ".out"] for slot in OPERATORS[type].outputs}
    attrs = {name: at(value, a, b) for name, value in attrs.items()}
    return Op(type, {slot: [slot] for slot in shapes}, outputs, attrs)


def infer(type, shapes, attrs, lengths=(-1, -1)):
    inference = Inference()
    inference.give("@", lengths, INT)
    a, b = inference.shape("@")
    for slot, shape in shapes.items():
        inference.give(slot, at(shape, a, b), FLOAT)
    inference.run(op := op_at(type, shapes, attrs, a, b))
    return inference, inference.shape(op.output_arg_names[0])


def check(type, shapes, attrs, exact=True):
    inference, _ = infer(type, shapes, attrs)
    accepted = 0
    for a, b in itertools.product(SIZES, SIZES):
        op = op_at(type, shapes, attrs, a, b)
        values = {slot: gg.to_variable(np.ones(at(s, a, b), FLOAT)) for slot, s in shapes.items()}
        try:
            run_op(op, values)
        except Error:
            continue
        accepted += 1
        results = {name: values[name] for name in op.output_arg_names}
        wrong, unknown = mismatches(inference, results, {"@": (a, b)})
        assert not wrong, (op, a, b)
        assert not (exact and unknown), op
    assert accepted


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices(on_cpu, step):
    bounds = [0, 2, -1, -3, 2**31 - 1, B, lambda a, b: -b, lambda a, b: b - 4]
    for start, end in itertools.product(bounds, bounds):
        attrs = {"axes": [0], "starts": [start], "ends": [end], "strides": [step]}
        # Going backward, an end that may be -1 has two meanings.
        check("strided_slice", {"Input": [A]}, attrs, step > 0 or end not in bounds[-2:])


@pytest.mark.parametrize("algorithm", ["EXPLICIT", "SAME", "VALID"])
@pytest.mark.parametrize(("k", "stride"), [(1, 1), (1, 2), (2, 3), (3, 1), (3, 2), (B, 2), (2, B)])
def test_windows(on_cpu, algorithm, k, stride):
    attrs = {"strides": [stride, 1], "paddings": [1, 0, 0, 0], "padding_algorithm": algorithm}
    for ceil in (False, True):
        pool = {"pooling_type": "max", "ksize": [k, 1], "ceil_mode": ceil}
        check("pool2d", {"X": [1, 1, A, 1]}, attrs | pool)
    shapes = {"Input": [1, 1, A, 1], "Filter": [1, 1, k, 1]}
    for type in ("conv2d", "conv2d_transpose"):
        check(type, shapes, attrs | {"dilations": [2, 1]})


IMAGE, VOLUME = {"X": [2, 4, A, B]}, {"X": [1, 2, A, B, 3]}
FILTERED = {"Input": [1, 2, A, B, 3], "Filter": [2, 2, 3, 2, 1]}
UNFOLD = {"kernel_sizes": [3, 2], "strides": [2, 1], "paddings": [0] * 4, "dilations": [1, 1]}
#: With free lengths that are all fixed at a vast number, these must take no time or memory.
CASES = [
    ("conv3d", FILTERED, {"strides": [2, 2, 1]}),
    ("conv3d", {"Input": [1, 1, A, 1, 1], "Filter": [1, 1, B, 1, 1]}, {}),
    ("conv3d_transpose", FILTERED, {"strides": [2, 3, 1]}),
    ("pool2d", {"X": [1, 1, 5, A]}, {"pooling_type": "avg", "ksize": [B, 2], "adaptive": True}),
    ("pool3d", VOLUME, {"pooling_type": "max", "ksize": [3, 2, 1], "strides": [2, 2, 1]}),
    ("max_pool2d_with_index", IMAGE, {"ksize": [3, 3], "strides": [2, 2]}),
    ("max_pool3d_with_index", VOLUME, {"ksize": [2, 2, 2], "adaptive": True}),
    ("unfold", IMAGE, UNFOLD),
    ("unfold", IMAGE, UNFOLD | {"kernel_sizes": [A, B]}),
    ("bilinear_interp", IMAGE, {"out_h": B, "out_w": 3}),
    ("bilinear_interp", IMAGE, {"scale": 2.0}),
    ("nearest_interp", IMAGE, {"scale": 0.5, "interp_method": "nearest"}),
    ("pad2d", IMAGE, {"paddings": [B, 0, 1, A], "mode": "edge"}),
    ("lrn", {"X": [1, A, 1, 1]}, {"n": lambda a, b: 2 * b + 1}),
    ("maxout", {"X": [1, A, 1, 1]}, {"groups": B}),
    ("temporal_shift", {"X": [A, B, 1, 1]}, {"seg_num": A}),
    ("affine_grid", {"Theta": [1, 2, 3]}, {"output_shape": [1, 1, A, B]}),
    ("crop_tensor", {"X": [A, A]}, {"offsets": [1, 0], "shape": [-1, B]}),
    ("roll", {"X": [A, B]}, {"shifts": [3], "dims": [0]}),
    ("flip", {"X": [A, B]}, {"dims": [1]}),
    ("cumsum", {"X": [A, B]}, {"exclusive": True}),
    ("top_k", {"X": [2, A]}, {"k": B}),
    ("cross", {"X": [A, B, 3], "Y": [A, B, 3]}, {}),
    ("eye", {}, {"num_rows": A, "num_columns": B}),
    ("diag_embed", {"Input": [A]}, {"offset": -2}),
    ("trace", {"Input": [A, B]}, {"offset": 2}),
    ("tril_triu", {"X": [A, B]}, {"lower": True}),
    ("matmul", {"X": [A, 1, 2, B], "Y": [A, 3, B, 2]}, {}),
    ("gaussian_random", {}, {"shape": [A, B]}),
    ("randint", {}, {"shape": [A, B], "low": 0, "high": 3}),
    ("randperm", {}, {"n": A}),
    ("random_crop", {"X": [2, A]}, {"shape": [B]}),
    ("sampling_id", {"X": [A, B]}, {}),
]
cases = pytest.mark.parametrize(("type", "shapes", "attrs"), CASES, ids=[c[0] for c in CASES])


@cases
def test_lengths_are_exact(on_cpu, type, shapes, attrs):
    check(type, shapes, attrs)


@cases
def test_inference_takes_no_memory_for_vast_lengths(type, shapes, attrs):
    tracemalloc.start()
    try:
        _, shape = infer(type, shapes, attrs, (2**22, 2**20))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert is_fixed(*shape)
    assert peak < 2**19


@pytest.mark.parametrize(
    ("type", "shapes", "attrs"),
    [
        ("bilinear_interp", IMAGE, {"scale": 0.7}),
        ("bilinear_interp", IMAGE, {"scale": B}),
        ("matmul", {"X": [A, 2, 2], "Y": [B, 2, 2]}, {}),
        (
            "strided_slice",
            {"Input": [A]},
            {"axes": [0], "starts": [0], "ends": [5], "strides": [B]},
        ),
    ],
)
def test_a_length_that_cannot_be_stated_is_not_guessed(on_cpu, type, shapes, attrs):
    check(type, shapes, attrs, exact=False)


@pytest.mark.parametrize(
    ("type", "attrs", "stride"),
    [
        ("conv2d", {"paddings": [1, 1]}, 1),
        ("conv2d", {"paddings": [1, 1], "strides": [2, 2]}, 2),
        ("conv2d", {"padding_algorithm": "SAME", "strides": [2, 2]}, 2),
        ("slice", {"axes": [2], "starts": [0], "ends": [A]}, 1),
        ("strided_slice", {"axes": [2], "starts": [0], "ends": [2**31 - 1], "strides": [2]}, 2),
    ],
)
def test_equal_lengths_are_seen_to_be_equal(type, attrs, stride):
    shapes = {"Input": [1, 1, A, B]} | ({"Filter": [1, 1, 3, 3]} if type == "conv2d" else {})
    inference, shape = infer(type, shapes, attrs)
    assert same(shape[2:3], [(inference.shape("@")[0] - 1) // stride + 1])


@pytest.mark.parametrize("step", [1, 2, -2])
def test_a_range_between_lengths(step):
    inference = Inference()
    inference.give("@", (-1, -1), INT)
    slots = dict(zip(("Start", "End", "Step"), (*inference.shape("@"), step), strict=True))
    for slot, n in slots.items():
        inference.give(slot, (1,), INT, np.array([n], object))
    inference.run(Op("range", {slot: [slot] for slot in slots}, {"Out": ["out"]}, {}))
    for a, b in itertools.product(SIZES, SIZES):
        found = inference.lengths.evaluate(inference.shape("out")[0], {"@": (a, b)})
        assert found == len(range(a, b, step))


def test_a_rank_that_follows_a_free_length_is_refused():
    inference = Inference()
    inference.give("x", (2, 3), FLOAT)
    inference.give("index", (4, -1), INT)
    with pytest.raises(ShapeError, match="decides the result's rank"):
        inference.run(Op("gather_nd", {"X": ["x"], "Index": ["index"]}, {"Out": ["out"]}, {}))


@pytest.mark.parametrize("type", ["split", "unstack"])
def test_a_vast_number_of_parts_is_refused(type):
    with pytest.raises(ArgumentError, match="num is"):
        infer(type, {"X": [A]}, {"num": 2**40})


def ints(*values):
    return np.array(values, "int32")


def floats(*values):
    return np.array(values, FLOAT)


X = np.ones((2, 4, 5, 6), FLOAT)
BOUNDS = {"Input": X, "StartsTensor": ints(-3), "EndsTensor": ints(4)}
FROM_TENSORS = [
    ("top_k", {"X": X, "K": ints(2)}, {}),
    ("crop_tensor", {"X": X, "Shape": ints(1, -1, 2, 2), "Offsets": ints(0, 1, 1, 1)}, {}),
    ("slice", BOUNDS, {"axes": [1]}),
    ("slice", BOUNDS, {"axes": [1], "decrease_axis": [1]}),
    ("strided_slice", BOUNDS | {"StridesTensor": ints(2)}, {"axes": [1]}),
    ("reshape2", {"X": X, "Shape": ints(0, -1, 3)}, {}),
    ("split", {"X": X, "SectionsTensorList": ints(4)}, {"axis": 1}),
    ("expand", {"X": X, "ExpandTimes": ints(1, 2, 1, 1)}, {}),
    ("pad2d", {"X": X, "Paddings": ints(1, 2, 0, 1)}, {"mode": "reflect"}),
    ("bilinear_interp", {"X": X, "OutSize": ints(3, 2)}, {}),
    ("bilinear_interp", {"X": X, "Scale": floats(1.5)}, {"out_h": 2, "out_w": 2}),
    ("clip", {"X": X, "Min": floats(0.5)}, {"max": 6.0}),
    ("fill_constant", {"ShapeTensor": ints(2, 3), "ValueTensor": floats(0.5)}, {}),
    ("gaussian_random", {"ShapeTensor": ints(3, 3)}, {}),
    ("random_crop", {"X": X, "Seed": ints(1)}, {"shape": [2, 2]}),
    ("one_hot_v2", {"X": ints(1, 9), "depth_tensor": ints(3)}, {"allow_out_of_range": True}),
    ("range", {"Start": floats(0), "End": floats(1), "Step": floats(0.3)}, {}),
    ("linspace", {"Start": floats(0), "Stop": floats(1), "Num": ints(4)}, {}),
]


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize(
    ("type", "arrays", "attrs"), FROM_TENSORS, ids=[c[0] for c in FROM_TENSORS]
)
def test_attributes_may_come_from_unknown_tensors(on_cpu, type, arrays, attrs, free):
    op, inference = op_at(type, arrays, attrs, None, None), Inference()
    for slot, x in arrays.items():
        inference.give(slot, [-1] * 4 if free and x is X else x.shape, x.dtype)
    inference.run(op)
    run_op(op, values := {slot: gg.to_variable(x) for slot, x in arrays.items()})
    results = {name: values[name] for name in op.output_arg_names}
    wrong, _ = mismatches(inference, results, {slot: x.shape for slot, x in arrays.items()})
    assert not wrong
