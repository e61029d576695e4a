"""Detection in static graphs: what each layer declares, and its values, LoDs and gradients."""

import functools

import numpy as np

from tests.paddle.scenarios._static import static
from tests.paddle.scenarios.regions import INFO, _boxes

ANCHORS = [10, 13, 40, 60]


class _Graph:
    """Declares feeds from their values. Their first length is free, unless they are `fixed`."""

    def __init__(self, session):
        self.session, self.fluid, self.random = session, session.fluid, session.random
        self.feed, self.learned = {}, []

    def tensor(self, array, *lengths):
        array = array.astype({"f": "float32", "i": "int32"}[array.dtype.kind])
        place = self.fluid.CPUPlace()
        return self.fluid.create_lod_tensor(array, list(lengths), place) if lengths else array

    def data(self, array, *lengths, free=(0,), learned=False):
        name, shape = f"x{len(self.feed)}", list(array.shape)
        self.feed[name] = self.tensor(array, *lengths)
        for axis in free:
            shape[axis] = -1
        x = self.fluid.data(name, shape, np.array(self.feed[name]).dtype.name, len(lengths))
        x.stop_gradient = not learned
        self.learned += [x] * learned
        return x

    def fixed(self, array):
        return self.data(array, free=())

    def noise(self, *shape, **settings):
        return self.data(self.random.uniform(-1, 1, shape), **settings)

    def scores(self, *shape, **settings):
        return self.data(self.random.uniform(0, 1, shape), **settings)

    def image(self, channels=8, learned=False):
        return self.noise(2, channels, 6, 6, free=(0, 2, 3), learned=learned)

    def boxes(self, lengths=(2, 3), scale=20.0):
        return self.data(_boxes(self.random, sum(lengths), scale, 0.25), list(lengths))

    def column(self, *values):
        return self.data(np.array(values)[:, None], [2, len(values) - 2])

    def priors(self, scale=1.0):
        return self.fixed(_boxes(self.random, 7, scale, 0.25)), self.fixed(np.full((7, 4), 0.2))

    def shared_boxes(self):
        return self.data(_boxes(self.random, 14, 1.0).reshape(2, 7, 4))

    def run(self, fetches, program=None):
        return self.session.run(self.feed, fetches, program, return_numpy=False)


def _flat(x):
    return [z for y in x for z in _flat(y)] if isinstance(x, (list, tuple)) else [x]


def _describe(build, fluid, session):
    """The first declared length is left out, as Paddle often states one that the run belies."""
    g, L, gradients = _Graph(session), fluid.layers, []
    outputs = _flat(build(g))
    if g.learned:
        squares = [L.reduce_sum(L.square(x)) for x in outputs if not x.stop_gradient]
        gradients = fluid.gradients(L.sum(squares), g.learned)
    values = g.run(outputs + gradients)
    found = {str(i): np.array(value) for i, value in enumerate(values)}
    for i, (x, value) in enumerate(zip(outputs, values)):
        found[f"{i} lod"] = str(value.lod())
        found[f"{i} declared"] = str([x.shape[1:], x.lod_level, x.stop_gradient])
    return found


def _described(paddle, **builders):
    return {
        f"{name} {key}": value
        for name, build in builders.items()
        for key, value in static(functools.partial(_describe, build))(paddle).items()
    }


def _anchors(g, L, image):
    return L.anchor_generator(image, [8.0, 16.0], [1.0], [1.0] * 4, [6.0, 6.0])


def priors(paddle):
    L = paddle.fluid.layers
    return _described(
        paddle,
        plain=lambda g: L.prior_box(g.image(), g.noise(2, 3, 24, 24), [4.0], [8.0], [2.0]),
        dense=lambda g: L.density_prior_box(g.image(), g.noise(2, 3, 24, 24), [2], [6.0], [1.0]),
        anchors=lambda g: _anchors(g, L, g.image()),
    )


def box_arithmetic(paddle):
    L, decode = paddle.fluid.layers, "decode_center_size"

    def of_classes(g, *shape):
        return g.data(g.random.uniform(0, 1, (5, *shape)), [2, 3])

    return _described(
        paddle,
        overlaps=lambda g: L.iou_similarity(g.boxes(), g.priors(20.0)[0]),
        encoded=lambda g: L.box_coder(*g.priors(20.0), g.boxes()),
        decoded=lambda g: L.box_coder(*g.priors(), g.noise(2, 7, 4), decode),
        regions=lambda g: L.box_coder(
            g.boxes(), [0.1] * 4, g.noise(5, 3, 4), decode, False, axis=1
        ),
        clipped=lambda g: L.box_clip(g.boxes(scale=60.0), g.data(INFO)),
        assigned=lambda g: L.box_decoder_and_assign(
            g.boxes(), g.fixed(np.full(4, 0.1)), of_classes(g, 12), of_classes(g, 3), 4.0
        ),
        polygons=lambda g: L.polygon_box_transform(g.image(2)),
    )


def suppression(paddle):
    L, limits = paddle.fluid.layers, (0.1, 5, 6)

    def of_regions(g):
        boxes = g.data(_boxes(g.random, 15, 1.0).reshape(5, 3, 4), [2, 3])
        return L.multiclass_nms(boxes, g.data(g.random.uniform(0, 1, (5, 3)), [2, 3]), *limits)

    def ssd(g, **settings):
        return L.detection_output(g.noise(2, 7, 4), g.noise(2, 7, 3), *g.priors(), **settings)

    return _described(
        paddle,
        shared=lambda g: L.multiclass_nms(g.shared_boxes(), g.scores(2, 3, 7), *limits),
        nothing=lambda g: L.multiclass_nms(g.shared_boxes(), g.scores(2, 3, 7), 2.0, 5, 6),
        regions=of_regions,
        matrix=lambda g: L.matrix_nms(
            g.shared_boxes(), g.scores(2, 3, 7), 0.1, *limits, return_index=True
        ),
        local=lambda g: L.locality_aware_nms(g.shared_boxes(), g.scores(2, 1, 7), *limits),
        ssd=ssd,
        indexed=lambda g: ssd(g, return_index=True),
        retina=lambda g: L.retinanet_detection_output(
            [g.noise(2, 7, 4), g.noise(2, 7, 4)],
            [g.scores(2, 7, 3), g.scores(2, 7, 3)],
            [g.priors(30.0)[0], g.priors(30.0)[0]],
            g.data(INFO),
        ),
    )


def one_stage_losses(paddle):
    L = paddle.fluid.layers

    def ssd(g):
        guesses = g.noise(2, 7, 4, learned=True), g.noise(2, 7, 3, learned=True)
        return L.ssd_loss(*guesses, g.boxes(scale=1.0), g.column(1, 2, 2, 1, 1), *g.priors())

    def matched(g):
        matches, similarity = L.bipartite_match(g.data(g.random.uniform(0, 1, (5, 7)), [2, 3]))
        rows = g.data(g.random.uniform(0, 1, (5, 7, 4)), [2, 3])
        return matches, similarity, L.target_assign(rows, matches, mismatch_value=0)

    def yolo(g):
        truth = g.scores(2, 3, 4), g.data(np.array([[0, 2, 1], [1, 1, 0]]))
        return L.yolov3_loss(g.image(16, learned=True), *truth, ANCHORS, [0, 1], 3, 0.3, 16)

    return _described(
        paddle,
        ssd=ssd,
        matched=matched,
        yolo=yolo,
        boxes=lambda g: L.yolo_box(
            g.noise(2, 16, 3, 3), g.data(np.full((2, 2), 48)), ANCHORS, 3, 0.4, 16
        ),
        focal=lambda g: L.sigmoid_focal_loss(
            g.noise(3, 2, learned=True), g.data(np.array([[0], [2], [-1]])), g.fixed(np.array([2]))
        ),
    )


def _outlines(g, boxes):
    """A triangle in each of five boxes."""
    return g.data(boxes[:, [0, 1, 2, 1, 0, 3]].reshape(15, 2), [2, 3], [1] * 5, [3] * 5)


def proposals_and_targets(paddle):
    L = paddle.fluid.layers

    def proposed(g):
        scores = g.scores(2, 2, 6, 6, free=(0, 2, 3))
        return L.generate_proposals(scores, g.image(), g.data(INFO), *_anchors(g, L, scores), 30, 9)

    def guesses(g, classes):
        anchors = [L.reshape(x, [-1, 4]) for x in _anchors(g, L, g.image())]
        return [g.noise(2, 72, n, learned=True) for n in (4, classes)] + anchors + [g.boxes()]

    def truth(g):
        return g.column(1, 2, 2, 1, 1), g.column(0, 0, 0, 1, 0)

    def masks(g):
        boxes = _boxes(g.random, 5, 20.0)
        regions = g.data(boxes + 1, [2, 3]), g.column(1, 0, 2, 0, 1)
        return L.generate_mask_labels(g.data(INFO), *truth(g), _outlines(g, boxes), *regions, 3, 4)

    def collected(g):
        scores = [g.data(g.random.uniform(0, 1, (5, 1)), [2, 3]) for _ in range(2)]
        return L.collect_fpn_proposals([g.boxes(), g.boxes()], scores, 2, 3, 7)

    return _described(
        paddle,
        proposed=proposed,
        anchors=lambda g: L.rpn_target_assign(
            *guesses(g, 1), truth(g)[1], g.data(INFO), 8, use_random=False
        ),
        retina=lambda g: L.retinanet_target_assign(*guesses(g, 2), *truth(g), g.data(INFO), 2),
        regions=lambda g: L.generate_proposal_labels(
            g.boxes((6, 5)), *truth(g), g.boxes(), g.data(INFO), 8, class_nums=3, use_random=False
        ),
        masks=masks,
        spread=lambda g: L.distribute_fpn_proposals(g.boxes((6, 5)), 2, 3, 3, 8),
        collected=collected,
    )


def pooling(paddle):
    L = paddle.fluid.layers

    def inputs(g):
        return g.image(learned=True), g.boxes(scale=5.0)

    def straightened(g):
        quads = _boxes(g.random, 5, 5.0)[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        return L.roi_perspective_transform(g.noise(2, 3, 6, 6), g.data(quads, [2, 3]), 2, 3)

    return _described(
        paddle,
        aligned=lambda g: L.roi_align(*inputs(g), 2, 3),
        largest=lambda g: L.roi_pool(*inputs(g), 2, 3),
        by_position=lambda g: L.psroi_pool(*inputs(g), 2, 1.0, 2, 2),
        precise=lambda g: L.prroi_pool(g.image(), g.boxes(scale=5.0), 1.0, 2, 3),
        deformed=lambda g: L.deformable_roi_pooling(
            *inputs(g), g.noise(5, 2, 2, 2), pooled_height=2, pooled_width=2
        ),
        straightened=straightened,
    )


def _detected(g, truth, classes, lengths):
    """Three detections near each true box, not all of its class. Some reach beyond the image."""
    boxes = truth.repeat(3, 0) + g.random.normal(0, 0.04, (3 * len(truth), 4))
    guessed = np.where(g.random.rand(len(boxes), 1) < 0.8, classes.repeat(3, 0), 3)
    rows = np.hstack([guessed, g.random.rand(len(boxes), 1), boxes])
    return g.tensor(rows, [3 * n for n in lengths])


def _precisions(session, kind, marked, **settings):
    g, found = _Graph(session), {}
    rows = g.data(np.zeros((2, 6)), [1, 1])
    label, boxes, hard = g.column(0, 0), g.boxes(), g.column(0, 0)
    metric = kind(rows, label, boxes, hard if marked else None, 4, **settings)
    session.start()
    for step in range(5):
        truth, classes = _boxes(g.random, 10, 1.0), g.random.randint(0, 3, (10, 1))
        g.feed[rows.name] = _detected(g, truth, classes, [4, 6])
        for x, values in (
            (label, classes),
            (boxes, truth),
            (hard, g.random.randint(0, 2, (10, 1))),
        ):
            g.feed[x.name] = g.tensor(values, [4, 6])
        if step == 3:
            metric.reset(session.executor)
        found[str(step)] = list(map(np.array, g.run(metric.get_map_var())))
    return found


@static
def integral_precision(fluid, session):
    return _precisions(session, fluid.metrics.DetectionMAP, False)


@static
def precision_at_eleven_points(fluid, session):
    kind = fluid.evaluator.DetectionMAP
    return _precisions(session, kind, True, ap_version="11point", overlap_threshold=0.7)


@static
def precision_without_difficult_boxes(fluid, session):
    return _precisions(session, fluid.metrics.DetectionMAP, True, evaluate_difficult=False)


def _trained(g, losses):
    g.fluid.optimizer.Momentum(0.01, 0.9).minimize(g.fluid.layers.sum(losses))
    g.session.start()
    return [list(map(np.array, g.run(losses))) for _ in range(3)]


@static
def training_ssd(fluid, session):
    g, L = _Graph(session), fluid.layers
    image = g.noise(2, 3, 16, 16)
    maps = [L.conv2d(image, 4, 3, stride, 1, act="relu") for stride in (4, 8)]
    offsets, logits, *priors = L.multi_box_head(
        maps, image, 16, 3, [[2.0], [2.0]], min_sizes=[4.0, 8.0], max_sizes=[8.0, 12.0]
    )
    loss = L.ssd_loss(offsets, logits, g.boxes(scale=1.0), g.column(1, 2, 2, 1, 1), *priors)
    rows = L.detection_output(offsets, logits, *priors, keep_top_k=5)
    testing = fluid.default_main_program().clone(for_test=True)
    losses = _trained(g, [L.reduce_sum(loss)])
    (rows,) = g.run([rows], testing)
    return {"losses": losses, "rows": np.array(rows), "lod": rows.lod()}


@static
def training_mask_rcnn(fluid, session):
    g, L = _Graph(session), fluid.layers
    features = L.conv2d(g.noise(2, 3, 36, 36, free=(0, 2, 3)), 4, 6, 6, act="tanh")
    truth = _boxes(g.random, 5, 28.0, 0.3)
    boxes, info = g.data(truth, [2, 3]), g.data(INFO)
    classes, crowd = g.column(1, 2, 2, 1, 1), g.column(0, 0, 0, 0, 0)
    logits, deltas = (L.conv2d(features, n, 1) for n in (2, 8))
    anchors = _anchors(g, L, features)

    def by_anchor(x, n):
        return L.reshape(L.transpose(x, [0, 2, 3, 1]), [0, -1, n])

    def place_loss(x, target, weight):
        return L.reduce_mean(L.smooth_l1(x, target, weight, weight))

    flat = by_anchor(deltas, 4), by_anchor(logits, 1), *(L.reshape(x, [-1, 4]) for x in anchors)
    scored, placed, marks, *wanted = L.rpn_target_assign(
        *flat, boxes, crowd, info, 16, use_random=False
    )
    marks = L.cast(marks, "float32")
    marks.stop_gradient = True
    losses = [L.reduce_mean(L.sigmoid_cross_entropy_with_logits(scored, marks))]
    losses.append(place_loss(placed, *wanted))

    rois, _ = L.generate_proposals(L.sigmoid(logits), deltas, info, *anchors, 40, 12)
    rois, labels, targets, weights, _ = L.generate_proposal_labels(
        rois, classes, crowd, boxes, info, 10, 0.5, class_nums=3, use_random=False
    )
    levels, restore = L.distribute_fpn_proposals(rois, 2, 3, 3, 12)
    pooled = L.concat([L.roi_align(features, x, 2, 2, 1 / 6) for x in levels])
    pooled = L.lod_reset(L.gather(pooled, restore), rois)
    kinds = L.cast(labels, "int64")
    kinds.stop_gradient = True
    losses.append(L.reduce_mean(L.softmax_with_cross_entropy(L.fc(pooled, 3), kinds)))
    losses.append(place_loss(L.fc(pooled, 12), targets, weights))

    outlines = _outlines(g, truth)
    rois, _, masks = L.generate_mask_labels(info, classes, crowd, outlines, rois, labels, 3, 4)
    seen = L.reshape(L.conv2d(L.roi_align(features, rois, 4, 4, 1 / 6), 3, 1), [-1, 48])
    masks = L.cast(masks, "float32")
    masks.stop_gradient = True
    losses.append(L.reduce_sum(L.sigmoid_cross_entropy_with_logits(seen, masks, -1, None, True)))
    return {"losses": _trained(g, losses)}
