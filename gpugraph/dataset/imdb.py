"""IMDB reviews. A sample is a list of word numbers, and 0 if it is positive or 1 if not."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpugraph.dataset import _archives, common
from gpugraph.reader._threads import Reader

__all__ = ["build_dict", "test", "train", "word_dict"]

URL = "https://dataset.bj.bcebos.com/imdb%2FaclImdb_v1.tar.gz"
MD5 = "7c2ac02c03563afcf9b574c7e56c153a"


def tokenize(pattern: re.Pattern[str]) -> Iterator[list[bytes]]:
    """The lower-case words of each review whose file name matches."""
    for _, text in _archives.members(common.download(URL, "imdb", MD5), pattern.match):
        yield text.translate(None, string.punctuation.encode()).lower().split()


def build_dict(pattern: re.Pattern[str], cutoff: int) -> dict[Any, int]:
    """Numbers for the words (bytes) seen more than `cutoff` times, and last for "<unk>"."""
    counts = Counter(word for words in tokenize(pattern) for word in words)
    ranked = sorted((-count, word) for word, count in counts.items() if count > cutoff)
    return {**{word: i for i, (_, word) in enumerate(ranked)}, "<unk>": len(ranked)}


def word_dict() -> dict[Any, int]:
    """`build_dict` over all labelled reviews, with a cutoff of 150."""
    return build_dict(re.compile(r"aclImdb/(train|test)/(pos|neg)/.*\.txt$"), 150)


def _reader(part: str, numbers: dict[Any, int]) -> Reader:
    unknown = numbers["<unk>"]
    samples = [
        ([numbers.get(word, unknown) for word in words], label)
        for label, folder in enumerate(("pos", "neg"))
        for words in tokenize(re.compile(rf"aclImdb/{part}/{folder}/.*\.txt$"))
    ]
    return lambda: iter(samples)


def train(word_idx: dict[Any, int]) -> Reader:
    """The training reviews, the positive ones first."""
    return _reader("train", word_idx)


def test(word_idx: dict[Any, int]) -> Reader:
    """The test reviews, the positive ones first."""
    return _reader("test", word_idx)


def fetch() -> None:
    """Put the file in the cache."""
    common.download(URL, "imdb", MD5)
