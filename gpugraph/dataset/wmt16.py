"""Multi30K English and German. A sample is the source, the target, and the target one on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpugraph.dataset import _archives, common
from gpugraph.errors import ArgumentError
from gpugraph.reader._threads import Reader

__all__ = ["fetch", "get_dict", "test", "train", "validation"]

DATA_URL = "http://paddlemodels.bj.bcebos.com/wmt/wmt16.tar.gz"
DATA_MD5 = "0c38be43600334966403524a40dcd81e"
TOTAL_EN_WORDS, TOTAL_DE_WORDS = 11250, 19220
START_MARK, END_MARK, UNK_MARK = "<s>", "<e>", "<unk>"


def _file() -> str:
    return common.download(DATA_URL, "wmt16", DATA_MD5, "wmt16.tar.gz")


def _column(lang: str) -> int:
    if lang not in ("en", "de"):
        raise ArgumentError(f"the language must be 'en' or 'de', not {lang!r}")
    return int(lang == "de")


def _vocabulary(path: str, column: int, size: int) -> dict[str, int]:
    pairs = _archives.sentence_pairs(path, "wmt16/train")
    counts = Counter(word for pair in pairs for word in pair[column])
    words = [START_MARK, END_MARK, UNK_MARK, *(word for word, _ in counts.most_common())]
    size = min(size, (TOTAL_EN_WORDS, TOTAL_DE_WORDS)[column])
    return {word: number for number, word in enumerate(words[:size] if size >= 3 else words)}


def _reader(part: str, source_size: int, target_size: int, lang: str) -> Reader:
    column, path = _column(lang), _file()
    sources = _vocabulary(path, column, source_size)
    targets = _vocabulary(path, 1 - column, target_size)
    start, end, unknown = (sources[mark] for mark in (START_MARK, END_MARK, UNK_MARK))

    def reader() -> Iterator[tuple[list[int], ...]]:
        for pair in _archives.sentence_pairs(path, f"wmt16/{part}"):
            source = [sources.get(word, unknown) for word in pair[column]]
            target = [targets.get(word, unknown) for word in pair[1 - column]]
            yield [start, *source, end], [start, *target], [*target, end]

    return reader


def train(src_dict_size: int, trg_dict_size: int, src_lang: str = "en") -> Reader:
    """The training pairs."""
    return _reader("train", src_dict_size, trg_dict_size, src_lang)


def test(src_dict_size: int, trg_dict_size: int, src_lang: str = "en") -> Reader:
    """The test pairs."""
    return _reader("test", src_dict_size, trg_dict_size, src_lang)


def validation(src_dict_size: int, trg_dict_size: int, src_lang: str = "en") -> Reader:
    """The validation pairs."""
    return _reader("val", src_dict_size, trg_dict_size, src_lang)


def get_dict(lang: str, dict_size: int, reverse: bool = False) -> dict[Any, Any]:
    """Each word's number, or with `reverse` each number's word."""
    numbers = _vocabulary(_file(), _column(lang), dict_size)
    return {number: word for word, number in numbers.items()} if reverse else numbers


def fetch() -> None:
    """Put the file in the cache."""
    _file()
