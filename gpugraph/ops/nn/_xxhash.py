"""XXH64, of many rows of one length and under many seeds at once."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_P1, _P2, _P3 = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)
_P4, _P5 = np.array([0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5], np.uint64)


def _rotated(x: Words, bits: int) -> Words:
    return (x << np.uint64(bits)) | (x >> np.uint64(64 - bits))


def _mixed(lane: Words, word: Words) -> Words:
    mixed: Words = _rotated(lane + word * _P2, 31) * _P1
    return mixed


def xxh64(rows: NDArray[np.uint32], seeds: Words) -> Words:
    """[rows, seeds] hashes of [rows, n] little-endian 32-bit words."""
    count = rows.shape[1]
    halves = rows.T.astype(np.uint64, order="C")
    words = halves[: count // 2 * 2 : 2] | (halves[1::2] << np.uint64(32))
    # Rows lie along the last axis, and what is the same under every seed is computed once.
    zero, start, striped = np.zeros(1, np.uint64), seeds[:, None], len(words) // 4 * 4
    h = np.broadcast_to(start + _P5, (len(seeds), len(rows)))
    if striped:
        lanes = [start + _P1 + _P2, start + _P2, start, start - _P1]
        for i in range(striped):
            lanes[i % 4] = _mixed(lanes[i % 4], words[i])
        h = sum(map(_rotated, lanes, (1, 7, 12, 18)), zero)
        for lane in lanes:
            h = (h ^ _mixed(zero, lane)) * _P1 + _P4
    h = h + np.uint64(4 * count)
    for word in words[striped:]:
        h = _rotated(h ^ _mixed(zero, word), 27) * _P1 + _P4
    if count % 2:
        h = _rotated(h ^ (halves[-1] * _P1), 23) * _P2 + _P3
    for shift, prime in ((33, _P2), (29, _P3)):
        h = (h ^ (h >> np.uint64(shift))) * prime
    hashes: Words = h ^ (h >> np.uint64(32))
    return hashes.T
