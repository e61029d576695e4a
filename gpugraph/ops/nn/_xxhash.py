"""XXH64, of many rows of one length and under many seeds at once."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_P1, _P2, _P3 = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)
_P4, _P5 = np.array([0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5], np.uint64)


def _rotated(x: Words, bits: int) -> Words:
    high: Words = x << np.uint64(bits)
    high |= x >> np.uint64(64 - bits)
    return high


def _mixed(word: Words, lane: Words | None = None) -> Words:
    mixed = _rotated(word * _P2 if lane is None else lane + word * _P2, 31)
    mixed *= _P1
    return mixed


def xxh64(rows: NDArray[np.uint32], seeds: Words) -> Words:
    """[rows, seeds] hashes of [rows, n] little-endian 32-bit words."""
    count = rows.shape[1]
    words = np.ascontiguousarray(rows[:, : count // 2 * 2]).view(np.uint64).T
    # Rows lie along the last axis, and what is the same under every seed is computed once.
    start, striped = seeds[:, None], len(words) // 4 * 4
    h = start + _P5
    if striped:
        lanes = [start + _P1 + _P2, start + _P2, start, start - _P1]
        for i in range(striped):
            lanes[i % 4] = _mixed(words[i], lanes[i % 4])
        h = sum(map(_rotated, lanes, (1, 7, 12, 18)), np.zeros(1, np.uint64))
        for lane in lanes:
            h = (h ^ _mixed(lane)) * _P1 + _P4
    h = h + np.uint64(4 * count)
    tail = [(_mixed(word), 27, _P1, _P4) for word in words[striped:]]
    if count % 2:
        tail.append((rows[:, -1].astype(np.uint64) * _P1, 23, _P2, _P3))
    for value, bits, factor, offset in tail:
        h = _rotated(h ^ value, bits)
        h *= factor
        h += offset
    for shift, prime in ((33, _P2), (29, _P3)):
        h ^= h >> np.uint64(shift)
        h *= prime
    h ^= h >> np.uint64(32)
    return np.broadcast_to(h, (len(seeds), len(rows))).T
