"""The Penn Treebank, as in Mikolov's language models."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpugraph.dataset import _archives, common
from gpugraph.errors import ArgumentError
from gpugraph.reader._threads import Reader

__all__ = ["DataType", "build_dict", "test", "train"]

URL = "https://dataset.bj.bcebos.com/imikolov%2Fsimple-examples.tgz"
MD5 = "30177ea32e27c525793142b6bf2c8e2d"


class DataType:
    """What a sample is: a tuple of n words, or a sentence and the same one word on."""

    NGRAM = 1
    SEQ = 2


def _sentences(part: str) -> Iterator[list[Any]]:
    path = common.download(URL, "imikolov", MD5)
    for line in _archives.lines(path, f"simple-examples/data/ptb.{part}.txt"):
        yield ["<s>", *line.split(), "<e>"]


def build_dict(min_word_freq: int = 50) -> dict[Any, int]:
    """Numbers for the words (bytes) seen more often than that, and for "<s>", "<e>" and "<unk>"."""
    counts = Counter(w for part in ("train", "valid") for words in _sentences(part) for w in words)
    kept = [word for word, count in counts.items() if count > min_word_freq]
    kept.sort(key=lambda word: (-counts[word], os.fsencode(word)))
    return {word: number for number, word in enumerate([*kept, "<unk>"])}


def _reader(part: str, numbers: dict[Any, int], n: int, data_type: int) -> Reader:
    if data_type != DataType.SEQ and (data_type != DataType.NGRAM or n < 0):
        raise ArgumentError("data_type must be DataType.SEQ, or DataType.NGRAM with n at least 0")

    def reader() -> Iterator[tuple[Any, ...]]:
        unknown = numbers["<unk>"]
        for words in _sentences(part):
            ids = [numbers.get(word, unknown) for word in words]
            if data_type == DataType.NGRAM:
                yield from (tuple(ids[i : i + n]) for i in range(len(ids) - n + 1))
            elif not 0 < n < len(ids) - 1:
                yield ids[:-1], ids[1:]

    return reader


def train(word_idx: dict[Any, int], n: int, data_type: int = DataType.NGRAM) -> Reader:
    """The training text. For sentences, a positive `n` leaves out those that are longer."""
    return _reader("train", word_idx, n, data_type)


def test(word_idx: dict[Any, int], n: int, data_type: int = DataType.NGRAM) -> Reader:
    """The validation text."""
    return _reader("valid", word_idx, n, data_type)


def fetch() -> None:
    """Put the file in the cache."""
    common.download(URL, "imikolov", MD5)
