"""Detection with LoDs: regions, proposals, training targets, and the tensors that carry them."""

import numpy as np

INFO = np.array([[40, 48, 1.25], [36, 30, 0.8]], "float32")


def _tensor(paddle, array, *lengths, learned=False):
    x = paddle.fluid.dygraph.to_variable(array.astype("float32") if array.dtype == float else array)
    x.stop_gradient = not learned
    if lengths:
        x.value().get_tensor().set_recursive_sequence_lengths(list(lengths))
    return x


def _boxes(random, count, scale, smallest=0.1):
    low = random.uniform(0, 0.5, (count, 2))
    return scale * np.hstack([low, low + random.uniform(smallest, 0.5, (count, 2))])


def _with_lods(prefix, tensors):
    found = {}
    for i, x in enumerate(tensors):
        found[f"{prefix} {i}"] = x
        found[f"{prefix} {i} lod"] = x.value().get_tensor().lod()
    return found


def _differentiated(paddle, name, out, *inputs):
    weights = np.random.RandomState(1).uniform(0.5, 1.5, out.shape)
    for x in inputs:
        x.clear_gradient()
    paddle.fluid.layers.reduce_sum(out * _tensor(paddle, weights)).backward()
    return {name: out, **{f"{name} grad {i}": x.gradient() for i, x in enumerate(inputs)}}


def _statically(paddle, build, feeds):
    """What `build(*feeds)` gives. Paddle cannot run it eagerly, so there it is a static graph."""
    fluid = paddle.fluid
    if paddle.__name__ != "paddle":
        outputs = build(*feeds)
        learned = [x for x in feeds if not x.stop_gradient]
        if learned:
            fluid.layers.reduce_sum(outputs[0]).backward()
        return [*outputs, *(x.gradient() for x in learned)]
    feed = {f"x{i}": x.value().get_tensor() for i, x in enumerate(feeds)}
    main, start = fluid.Program(), fluid.Program()
    with fluid.framework._dygraph_guard(None), fluid.program_guard(main, start):
        inputs = []
        for (name, held), x in zip(feed.items(), feeds):
            shape = [None, *x.shape[1:]] if held.lod() else x.shape
            inputs.append(fluid.data(name, shape, x.dtype, len(held.lod())))
            inputs[-1].stop_gradient = x.stop_gradient
        outputs, learned = list(build(*inputs)), [x for x in inputs if not x.stop_gradient]
        if learned:
            outputs += fluid.gradients(fluid.layers.reduce_sum(outputs[0]), learned)
        executor = fluid.Executor(fluid.CPUPlace())
        if start.global_block().ops:
            executor.run(start)
        return [np.array(x) for x in executor.run(main, feed, outputs, return_numpy=False)]


def _numbered(name, values):
    return {f"{name} {i}": value for i, value in enumerate(values)}


def holders(paddle):
    fluid, found = paddle.fluid, {}
    place, rows = fluid.CPUPlace(), np.arange(10, dtype="float32").reshape(5, 2)
    np.random.seed(3)
    made = [
        fluid.create_lod_tensor(rows, [[2, 1], [1, 0, 4]], place),
        fluid.create_lod_tensor([[1, 2], [3]], [[2, 1]], place),
        fluid.create_random_int_lodtensor([[2, 3]], [2], place, 0, 9),
        fluid.LoDTensor(),
    ]
    made.append(fluid.create_lod_tensor(made[0], [[4, 1]], place))
    made[3].set(rows, place)
    made[3].set_lod([[0, 3, 5]])
    for i, held in enumerate(made):
        found[f"values {i}"], found[f"shape {i}"] = np.array(held), held.shape()
        found[f"lod {i}"] = str([held.lod(), held.recursive_sequence_lengths()])
    made[3].set(rows[:2], place)
    found["valid"] = [held.has_valid_recursive_sequence_lengths() for held in made]
    return found


def writing_through_a_holder(paddle):
    fluid = paddle.fluid
    layer, x = fluid.dygraph.Linear(2, 3), _tensor(paddle, np.ones((3, 2)), [1, 2])
    layer.weight.value().get_tensor().set(
        np.arange(6, dtype="float32").reshape(2, 3), fluid.CPUPlace()
    )
    found = _differentiated(paddle, "out", layer(x), layer.weight)
    found["weight"] = np.array(layer.weight.value().get_tensor())
    found.update(_with_lods("kept", [x, x.detach(), fluid.layers.assign(x)]))
    found["dropped"] = len((x * 2).value().get_tensor().lod())
    x.value().get_tensor().set(np.zeros((3, 1), "int64"), fluid.CPUPlace())
    return {**found, "changed": x.numpy()}


def _pooling_inputs(paddle, channels):
    random = np.random.RandomState(0)
    x = _tensor(paddle, random.randn(3, channels, 7, 9), learned=True)
    odd = [[-5, -3, 6, 30], [3, 3, 3.2, 3.1], [14, 10, 25, 19], [40, 40, 50, 50], [9, 8, 4, 2]]
    return x, np.vstack([_boxes(random, 3, 15), odd])


def pooling(paddle):
    L, (x, boxes), found = paddle.fluid.layers, _pooling_inputs(paddle, 2), {}
    rois, plain = _tensor(paddle, boxes, [3, 0, 5]), _tensor(paddle, boxes)
    starts = _tensor(paddle, np.array([0, 1, 6, 8], "int64"))
    cases = {
        "align": lambda: L.roi_align(x, rois, 2, 3, 0.5),
        "align by 2": lambda: L.roi_align(x, plain, 3, 2, 0.6, 2, rois_lod=starts),
        "align to 1": lambda: L.roi_align(x, rois),
        "pool": lambda: L.roi_pool(x, rois, 2, 3, 0.5),
        "pool by offsets": lambda: L.roi_pool(x, plain, 3, 1, rois_lod=starts),
    }
    for name, case in cases.items():
        found.update(_differentiated(paddle, name, case(), x))
    return found


def position_sensitive_pooling(paddle):
    x, boxes = _pooling_inputs(paddle, 12)
    out = paddle.fluid.layers.psroi_pool(x, _tensor(paddle, boxes, [3, 1, 4]), 2, 0.5, 2, 3)
    return _differentiated(paddle, "out", out, x)


def precise_pooling(paddle):
    L, (x, boxes) = paddle.fluid.layers, _pooling_inputs(paddle, 2)
    counts = _tensor(paddle, np.array([2, 2, 4], "int64"))
    found = {"by counts": L.prroi_pool(x, _tensor(paddle, boxes), 0.7, 3, 1, counts)}
    # The gradients of a tiny region are mostly rounding, and Paddle's of an inverted one are NaN.
    rois = _tensor(paddle, np.delete(boxes, [4, 7], 0), [3, 1, 2], learned=True)
    return {**found, **_differentiated(paddle, "by lod", L.prroi_pool(x, rois, 0.5, 2, 3), x, rois)}


class _Divisor(int):
    """Paddle divides the channels by the bins with `/`, and needs Python 2's integer result."""

    def __rtruediv__(self, other):
        return other // int(self)


def deformable_pooling(paddle):
    L, (x, boxes), found = paddle.fluid.layers, _pooling_inputs(paddle, 8), {}
    # Paddle's gradients are right only if part_size is square.
    rois, random = _tensor(paddle, boxes, [3, 0, 5]), np.random.RandomState(2)
    shifts = _tensor(paddle, random.randn(8, 4, 2, 2), learned=True)
    out = L.deformable_roi_pooling(x, rois, shifts, False, 0.5, [1, 1], 4, 3, [2, 2], 2, 0.05)
    found.update(_differentiated(paddle, "shifted", out, x, shifts))
    shifts = _tensor(paddle, random.randn(8, 2, 2, 3))
    found["oblong"] = L.deformable_roi_pooling(x, rois, shifts, False, 0.5, [1, 1], 4, 3, [2, 3])
    shifts = _tensor(paddle, random.randn(8, 2, 2, 2))
    sizes = {"spatial_scale": 0.6, "sample_per_part": 3}
    sizes.update(pooled_height=_Divisor(2), pooled_width=_Divisor(2))
    found["still"] = L.deformable_roi_pooling(x, rois, shifts, True, **sizes)
    sizes.update(group_size=[2, 2], position_sensitive=True)
    found["by position"] = L.deformable_roi_pooling(x, rois, shifts, **sizes)
    return found


def perspective(paddle):
    (x, _), random = _pooling_inputs(paddle, 2), np.random.RandomState(4)
    quads = np.array([2, 2, 12, 2, 12, 9, 2, 9]) + random.uniform(-2, 2, (4, 8))
    quads[2] += 6
    quads[3] = [2, 2, 6, 2, 6, 10, 2, 10]
    rois = _tensor(paddle, quads, [1, 2, 1])
    out, mask, matrix = paddle.fluid.layers.roi_perspective_transform(x, rois, 4, 7, 0.5)
    return {"mask": mask, "matrix": matrix, **_differentiated(paddle, "out", out, x)}


def _proposed(paddle, seed=0, size=12.0, **options):
    L, random = paddle.fluid.layers, np.random.RandomState(seed)
    scores = _tensor(paddle, random.rand(2, 3, 5, 6))
    deltas = _tensor(paddle, random.randn(2, 12, 5, 6))
    anchors = L.anchor_generator(scores, [size], [0.5, 1.0, 2.0], [0.2, 0.3, 0.5, 0.6], [8.0, 8.0])
    return L.generate_proposals(scores, deltas, _tensor(paddle, INFO), *anchors, **options)


def proposals(paddle):
    few = {"pre_nms_top_n": 40, "post_nms_top_n": 12, "min_size": 9.0, "return_rois_num": True}
    found = _with_lods("few", _proposed(paddle, **few))
    found.update(_with_lods("adaptive", _proposed(paddle, nms_thresh=0.7, eta=0.8)))
    found.update(_with_lods("all", _proposed(paddle, nms_thresh=0.0, post_nms_top_n=3)))
    found.update(_with_lods("none", _proposed(paddle, min_size=500.0)))
    return found


def pyramids(paddle):
    L = paddle.fluid.layers
    levels = [_proposed(paddle, i, 8.0 * i, post_nms_top_n=9) for i in (1, 2, 3)]
    parts, restore = L.distribute_fpn_proposals(levels[1][0], 2, 5, 4, 16)
    (collected,) = _statically(
        paddle,
        lambda *inputs: [L.collect_fpn_proposals(list(inputs[::2]), list(inputs[1::2]), 2, 4, 20)],
        [x for level in levels for x in level],
    )
    return {**_with_lods("part", parts), "restore": restore, "collected": collected}


def boxes_of_each_class(paddle):
    L, random = paddle.fluid.layers, np.random.RandomState(5)
    boxes = _boxes(random, 42, 70).reshape(14, 3, 4) - 8
    clipped = L.box_clip(_tensor(paddle, boxes, [9, 5]), _tensor(paddle, INFO))
    boxes, scores = (
        _tensor(paddle, boxes, [9, 1, 4]),
        _tensor(paddle, random.rand(14, 3), [9, 1, 4]),
    )
    rows = L.multiclass_nms(boxes, scores, 0.1, 7, 8, 0.25, normalized=False)
    shared = _tensor(paddle, _boxes(random, 12, 1).reshape(2, 6, 4))
    scores = _tensor(paddle, random.rand(2, 3, 6))
    results = [
        rows,
        L.multiclass_nms(shared, scores, 0.5, -1, -1),
        L.multiclass_nms(shared, scores, 2.0, -1, -1),
        L.matrix_nms(shared, scores, 0.5, 0.2, -1, -1),
    ]
    return {"clipped": clipped, **_with_lods("rows", results)}


def matching(paddle):
    L, random = paddle.fluid.layers, np.random.RandomState(6)
    table = random.rand(5, 7) * (random.rand(5, 7) > 0.4)
    found = _numbered("one", L.bipartite_match(_tensor(paddle, table), "bipartite", 0.5))
    matches, near = L.bipartite_match(_tensor(paddle, table, [2, 3]), "per_prediction", 0.6)
    negatives = _tensor(paddle, np.array([[0], [4], [6]], "int32"), [1, 2])
    labels = _tensor(paddle, random.randint(1, 9, (5, 1, 1)).astype("int32"), [2, 3])
    found.update(_numbered("labels", L.target_assign(labels, matches, negatives, -2)))
    offsets = _tensor(paddle, random.randn(5, 7, 4), [2, 3])
    found.update(_numbered("offsets", L.target_assign(offsets, matches, mismatch_value=0)))
    return {"matches": matches, "near": near, **found}


def ssd_losses(paddle):
    L, found = paddle.fluid.layers, {}
    other = {
        "background_label": 3,
        "overlap_threshold": 0.3,
        "neg_pos_ratio": 1.5,
        "neg_overlap": 0.2,
    }
    other.update(loc_loss_weight=2.0, conf_loss_weight=0.5, normalize=False)
    for name, options in enumerate([{}, other, {"match_type": "bipartite"}]):
        random = np.random.RandomState(7)
        feeds = [
            _tensor(paddle, random.randn(2, 20, 4), learned=True),
            _tensor(paddle, random.randn(2, 20, 4), learned=True),
            _tensor(paddle, _boxes(random, 5, 1, 0.3), [2, 3]),
            _tensor(paddle, random.randint(1, 3, (5, 1)).astype("int32"), [2, 3]),
            _tensor(paddle, _boxes(random, 20, 1, 0.2)),
            _tensor(paddle, random.uniform(0.1, 0.3, (20, 4))),
        ]
        results = _statically(paddle, lambda *xs, more=options: [L.ssd_loss(*xs, **more)], feeds)
        found.update(_numbered(name, results))
    return found


def ssd_heads(paddle):
    """The weights are random, so only the shapes of the predictions are compared."""
    L, found = paddle.fluid.layers, {}
    image, *maps = (_tensor(paddle, np.ones((2, 2, n, n))) for n in (24, 3, 2, 2, 1))
    ratios = [[2.0], [2.0, 3.0], 2.0, [2.0]]
    sized = {"min_sizes": [4.0, [6.0, 7.0]], "max_sizes": [[], [9.0, 11.0]], "steps": [8.0, 12.0]}
    sized.update(flip=False, clip=True, kernel_size=3, pad=1, min_max_aspect_ratios_order=True)
    single = {
        "min_sizes": [4.0],
        "max_sizes": [6.0],
        "step_w": [5.0],
        "step_h": [7.0],
        "offset": 0.1,
    }
    for n, options in ((4, {"min_ratio": 20, "max_ratio": 90}), (2, sized), (1, single)):

        def build(image, *inputs, n=n, options=options):
            return L.multi_box_head(list(inputs), image, 24, 3, ratios[:n], **options)

        offsets, logits, *priors = _statically(paddle, build, [image, *maps[:n]])
        found.update(_numbered(n, [list(offsets.shape), list(logits.shape), *priors]))
    return found


def _truth(paddle):
    random = np.random.RandomState(8)
    boxes = _boxes(random, 6, 36, 0.25)
    boxes[1] = [10, 10, 12, 12]  # too small for any anchor, so its best one is also negative
    classes = np.array([[1], [2], [3], [2], [1], [3]], "int32")
    crowd = np.array([[0], [0], [1], [0], [0], [0]], "int32")
    return [_tensor(paddle, x, [4, 2]) for x in (boxes, classes, crowd)]


def anchor_targets(paddle):
    L, random, found = paddle.fluid.layers, np.random.RandomState(9), {}
    grid = L.anchor_generator(
        _tensor(paddle, np.ones((1, 1, 5, 6))), [10, 16], [1.0], stride=[8, 8]
    )
    anchors = [L.reshape(x, [-1, 4]) for x in grid]
    deltas, logits = (_tensor(paddle, random.randn(2, 60, n), learned=True) for n in (4, 1))
    (boxes, classes, crowd), info = _truth(paddle), _tensor(paddle, INFO)
    for name, options in (("rpn", ()), ("few", (8, -1.0, 0.25, 0.4, 0.2)), ("wide", (40, 3.0))):
        inputs = (deltas, logits, *anchors, boxes, crowd, info, *options)
        found.update(_numbered(name, L.rpn_target_assign(*inputs, use_random=False)))
    found.update(_differentiated(paddle, "learned", found["rpn 1"], deltas))
    logits = _tensor(paddle, random.randn(2, 60, 3))
    inputs = deltas, logits, *anchors, boxes, classes, crowd, info, 3, 0.45, 0.3
    return {**found, **_numbered("retinanet", L.retinanet_target_assign(*inputs))}


def _sampled(paddle, *settings, **options):
    boxes, classes, crowd = _truth(paddle)
    inputs = _proposed(paddle, size=16.0)[0], classes, crowd, boxes, _tensor(paddle, INFO)
    return paddle.fluid.layers.generate_proposal_labels(
        *inputs, *settings, use_random=False, **options
    )


def region_targets(paddle):
    found = _with_lods("plain", _sampled(paddle, 24, class_nums=4))
    settings = 12, 0.5, 0.4, 0.3, 0.05, [0.5, 0.4, 0.3, 0.2], 2
    found.update(_with_lods("agnostic", _sampled(paddle, *settings, is_cls_agnostic=True)))
    found.update(_with_lods("cascade", _sampled(paddle, class_nums=4, is_cascade_rcnn=True)))
    return found


def mask_targets(paddle):
    (boxes, classes, crowd), random = _truth(paddle), np.random.RandomState(10)
    rois, labels = _sampled(paddle, 24, class_nums=4)[:2]
    parts, points = [1, 1, 1, 2, 1, 1], []
    for box in np.repeat(boxes.numpy(), parts, 0):
        points.append(random.uniform(box[:2] - 1, box[2:] + 1, (6, 2)))
    outlines = _tensor(paddle, np.vstack(points), [4, 2], parts, [6] * 7)
    inputs = _tensor(paddle, INFO), classes, crowd, outlines, rois, labels
    return _with_lods("masks", paddle.fluid.layers.generate_mask_labels(*inputs, 4, 7))


def crowds(paddle):
    """More candidates than are compared at once, of which few or many survive."""
    L, random, found = paddle.fluid.layers, np.random.RandomState(5), {}
    for objects, per_class, most, eta in (
        (3, -1, 20, 1),
        (60, 30, 10, 1),
        (60, 450, 150, 1),
        (20, -1, -1, 1),
        (20, 250, 25, 0.95),
    ):
        boxes = _boxes(random, objects, 60)[random.randint(objects, size=(2, 500))]
        boxes = _tensor(paddle, boxes + random.uniform(-2, 2, boxes.shape))
        scores = L.transpose(_tensor(paddle, random.rand(2, 500, 3)), [0, 2, 1])
        rows = L.multiclass_nms(boxes, scores, 0.1, per_class, most, 0.6, False, eta)
        lowered = L.matrix_nms(boxes, scores, 0.1, 0.3, per_class, most, eta < 1, 2.0, -1, False)
        found.update(_with_lods(f"{objects} {most}", [rows, lowered]))
    return found


def ragged_masks(paddle):
    """Objects of several polygons that cross themselves, and reach out of their regions."""
    random = np.random.RandomState(6)
    parts, truth = [1, 3, 2, 1], _boxes(random, 4, 30, 0.3)
    lengths = random.randint(3, 10, sum(parts)).tolist()
    bounds = truth.repeat(parts, 0).repeat(lengths, 0)
    points = np.round(random.uniform(bounds[:, :2], bounds[:, 2:]) * 2) / 2
    rois = truth.repeat(6, 0) + random.uniform(-3, 3, (24, 4))
    targets = paddle.fluid.layers.generate_mask_labels(
        _tensor(paddle, np.ones((2, 3))),
        *(_tensor(paddle, np.full((4, 1), n, "int32"), [2, 2]) for n in (1, 0)),
        _tensor(paddle, points, [2, 2], parts, lengths),
        _tensor(paddle, rois, [12, 12]),
        _tensor(paddle, random.randint(0, 3, (24, 1)).astype("int32"), [12, 12]),
        3,
        14,
    )
    return _with_lods("masks", targets)


def yolo_loss_after_a_convolution(paddle):
    """The predictions then lie channels last. The true boxes end in padding."""
    L, random = paddle.fluid.layers, np.random.RandomState(7)
    x = _tensor(paddle, random.randn(2, 4, 4, 14), learned=True)
    truth = random.uniform(0.1, 0.8, (2, 5, 4))
    truth[:, 3:] = truth[0, 1] = 0
    labels = _tensor(paddle, random.randint(0, 2, (2, 5)).astype("int32"))
    settings = [10, 13, 40, 60, 90, 80], [1, 2], 2, 0.3, 32
    loss = L.yolov3_loss(L.transpose(x, [0, 3, 1, 2]), _tensor(paddle, truth), labels, *settings)
    return _differentiated(paddle, "loss", loss, x)
