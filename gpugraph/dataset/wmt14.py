"""A part of WMT14 French and English. Samples are laid out as in `wmt16`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpugraph.dataset import _archives, common
from gpugraph.reader._threads import Reader

__all__ = ["gen", "get_dict", "test", "train"]

URL_TRAIN = "http://paddlemodels.bj.bcebos.com/wmt/wmt14.tgz"
MD5_TRAIN = "0791583d57d5beb693b9414c5b36798c"
START, END, UNK, UNK_IDX = "<s>", "<e>", "<unk>", 2
_LONGEST = 80


def _file() -> str:
    return common.download(URL_TRAIN, "wmt14", MD5_TRAIN)


def _vocabulary(path: str, side: str, size: int) -> dict[str, int]:
    lines = _archives.lines(path, f"{side}.dict")[: max(size, 0)]
    return {line.strip().decode(): number for number, line in enumerate(lines)}


def _reader(part: str, size: int) -> Reader:
    path = _file()
    sources, targets = _vocabulary(path, "src", size), _vocabulary(path, "trg", size)

    def reader() -> Iterator[tuple[list[int], ...]]:
        for left, right in _archives.sentence_pairs(path, f"{part}/{part}"):
            source = [sources.get(word, UNK_IDX) for word in (START, *left, END)]
            target = [targets.get(word, UNK_IDX) for word in right]
            if max(len(source), len(target)) <= _LONGEST:
                yield source, [targets[START], *target], [*target, targets[END]]

    return reader


def train(dict_size: int) -> Reader:
    """The training pairs of at most 80 words."""
    return _reader("train", dict_size)


def test(dict_size: int) -> Reader:
    """The test pairs."""
    return _reader("test", dict_size)


def gen(dict_size: int) -> Reader:
    """The pairs for trying generation."""
    return _reader("gen", dict_size)


def get_dict(dict_size: int, reverse: bool = True) -> tuple[dict[Any, Any], ...]:
    """For the source and the target: each number's word, or without `reverse` the converse."""
    path = _file()
    both = tuple(_vocabulary(path, side, dict_size) for side in ("src", "trg"))
    return tuple({n: word for word, n in side.items()} for side in both) if reverse else both


def fetch() -> None:
    """Put the file in the cache."""
    _file()
