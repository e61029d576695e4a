"""Overlaps of polygons, and the merging of neighbours, against plain loops in float64."""

import numpy as np
import pytest

from gpugraph.ops.detection import merging
from gpugraph.ops.detection.overlaps import overlaps, survivors


def cross(a, b):
    return a[0] * b[1] - a[1] * b[0]


def area(points):
    return abs(sum(map(cross, points, [*points[1:], *points[:1]]))) / 2


def clipped_overlap(a, b):
    """`b` is convex, and runs anticlockwise."""
    a, b = (list(np.reshape(x, (-1, 2)).astype(np.float64)) for x in (a, b))
    points = a
    for start, end in zip(b, [*b[1:], b[0]], strict=True):
        sides, kept = [cross(end - start, p - start) for p in points], []
        for i, point in enumerate(points):
            if sides[i - 1] * sides[i] < 0:
                share = sides[i - 1] / (sides[i - 1] - sides[i])
                kept.append(points[i - 1] + (point - points[i - 1]) * share)
            if sides[i] >= 0:
                kept.append(point)
        points = kept
    return area(points) / (area(a) + area(b) - area(points))


def polygons(rng, centres, corners=4, dents=0.0):
    count = len(centres)
    angles = (np.arange(corners) + rng.uniform(0, 0.7, (count, corners))) * 2 * np.pi / corners
    radii = 1 - dents * rng.random((count, corners, 1))
    points = np.stack([30 * np.cos(angles), 8 * np.sin(angles)], 2) * radii + centres[:, None]
    return points.reshape(count, -1).astype(np.float32)


@pytest.mark.parametrize("corners", [4, 8, 16])
def test_overlaps_of_dented_polygons_far_from_the_origin(corners):
    rng = np.random.default_rng(corners)
    a, b = (polygons(rng, rng.normal(900, 8, (60, 2)), corners, dents) for dents in (0.8, 0))
    expected = np.array(list(map(clipped_overlap, a, b)))
    clockwise = a.reshape(60, -1, 2)[:, ::-1].reshape(60, -1)
    for found in (overlaps(a, b, True), overlaps(b, clockwise, True)):
        np.testing.assert_allclose(found, expected, atol=3e-6)
        assert not found[expected == 0].any()
    assert 0 < np.count_nonzero(expected) < 60


def test_upright_and_shared_edges():
    square = np.float32([0, 0, 2, 0, 2, 2, 0, 2])
    others = square + np.tile(np.float32([[0, 0], [1, 0], [1, 1], [2, 0], [0, 2], [0, 9]]), 4)
    found = overlaps(np.broadcast_to(square, others.shape), others, True)
    np.testing.assert_allclose(found, [1, 1 / 3, 1 / 7, 0, 0, 0], rtol=1e-6)


def test_survivors_among_more_polygons_than_a_block():
    rng = np.random.default_rng(0)
    boxes, kept = polygons(rng, rng.uniform(0, [150, 40], (230, 2))), []
    for i, box in enumerate(boxes):
        if all(clipped_overlap(box, boxes[k]) <= 0.2 for k in kept[::-1]):
            kept.append(i)
    assert survivors(boxes, 0.2, 1, True).tolist() == kept


@pytest.mark.parametrize("window", [7, 2048])
@pytest.mark.parametrize("stride", [0.5, 6])
def test_runs_merge_as_they_would_one_by_one(monkeypatch, window, stride):
    monkeypatch.setattr(merging, "_WINDOW", window)
    rng = np.random.default_rng(1)
    boxes = polygons(rng, np.cumsum(rng.normal([stride, 0], 1, (300, 2)), 0))
    scores = (rng.random(300) ** 9).astype(np.float32)
    means, totals, head = boxes.astype(np.float64), scores.astype(np.float64), 0
    for i in range(1, 300):
        if clipped_overlap(means[head], boxes[i]) > 0.3:
            means[head] = np.average(means[[head, i]], 0, totals[[head, i]])
            totals[head], totals[i] = totals[head] + totals[i], -np.inf
        else:
            head = i
    merging.merge_neighbours(boxes, scores, 0.3, True)
    np.testing.assert_allclose(scores, totals, rtol=1e-5)
    np.testing.assert_allclose(boxes, means, atol=1e-3)
    assert 3 < np.isfinite(totals).sum() < 200


@pytest.mark.parametrize("corners", [4, 8])
def test_a_threshold_of_one_keeps_equal_polygons(corners):
    rng = np.random.default_rng(0)
    boxes = np.repeat(polygons(rng, rng.uniform(0, 900, (40, 2)), corners), 2, 0)
    assert survivors(boxes, 1, 1, True).tolist() == list(range(80))
