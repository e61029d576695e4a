"""MovieLens 1M. A sample is a user's values, a movie's values, and [2 * stars - 5]."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from gpugraph.dataset import common
from gpugraph.reader._threads import Reader

__all__ = [
    "age_table",
    "get_movie_title_dict",
    "max_job_id",
    "max_movie_id",
    "max_user_id",
    "movie_categories",
    "movie_info",
    "test",
    "train",
    "user_info",
]

URL = "https://dataset.bj.bcebos.com/movielens%2Fml-1m.zip"
MD5 = "c4d9eecfca2ab87c1945afe126590906"
age_table = [1, 18, 25, 35, 45, 50, 56]


@dataclass
class MovieInfo:
    """A movie. Its title lacks the year."""

    index: int
    categories: list[str]
    title: str
    _catalogue: _Catalogue = field(repr=False, compare=False)

    def value(self) -> list[Any]:
        """Its number, and the numbers of its categories and of its title's words."""
        known = self._catalogue
        words = [known.words[word] for word in self.title.lower().split()]
        return [self.index, [known.categories[name] for name in self.categories], words]


@dataclass
class UserInfo:
    """A user. `age` is a position in `age_table`."""

    index: int
    is_male: bool
    age: int
    job_id: int

    def value(self) -> list[int]:
        """The user's number, gender (0 for male), age and job."""
        return [self.index, int(not self.is_male), self.age, self.job_id]


def _rows(path: str, table: str) -> Iterator[list[str]]:
    with zipfile.ZipFile(path) as archive, archive.open(f"ml-1m/{table}.dat") as file:
        for line in file:
            yield line.decode("latin1").strip().split("::")


def _numbered(names: set[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(names))}


class _Catalogue:
    def __init__(self, path: str) -> None:
        self.path = path
        self.movies = {
            int(number): MovieInfo(int(number), kinds.split("|"), title.rpartition("(")[0], self)
            for number, title, kinds in _rows(path, "movies")
        }
        self.users = {
            int(number): UserInfo(int(number), gender == "M", age_table.index(int(age)), int(job))
            for number, gender, age, job, _ in _rows(path, "users")
        }
        movies = self.movies.values()
        self.categories = _numbered({name for movie in movies for name in movie.categories})
        self.words = _numbered({word for movie in movies for word in movie.title.lower().split()})


_cached = lru_cache(1)(_Catalogue)


def _catalogue() -> _Catalogue:
    return _cached(common.download(URL, "movielens", MD5))


def _reader(seed: int, test_ratio: float, held_out: bool) -> Reader:
    def reader() -> Iterator[list[Any]]:
        known = _catalogue()
        # Paddle reseeds and draws from the global stream, so other draws mix its two parts.
        draw = np.random.RandomState(seed).random_sample
        for user, movie, stars, _ in _rows(known.path, "ratings"):
            if (draw() < test_ratio) == held_out:
                values = known.users[int(user)].value() + known.movies[int(movie)].value()
                yield [*values, [float(stars) * 2 - 5]]

    return reader


def train(*, rand_seed: int = 0, test_ratio: float = 0.1) -> Reader:
    """The ratings that `test` leaves."""
    return _reader(rand_seed, test_ratio, False)


def test(*, rand_seed: int = 0, test_ratio: float = 0.1) -> Reader:
    """A random `test_ratio` of the ratings."""
    return _reader(rand_seed, test_ratio, True)


def get_movie_title_dict() -> dict[str, int]:
    """The number of each word of the titles."""
    return _catalogue().words


def movie_categories() -> dict[str, int]:
    """The number of each category."""
    return _catalogue().categories


def movie_info() -> dict[int, MovieInfo]:
    """The movies, by number."""
    return _catalogue().movies


def user_info() -> dict[int, UserInfo]:
    """The users, by number."""
    return _catalogue().users


def max_movie_id() -> int:
    """The largest number of a movie."""
    return max(movie_info())


def max_user_id() -> int:
    """The largest number of a user."""
    return max(user_info())


def max_job_id() -> int:
    """The largest number of a job."""
    return max(user.job_id for user in user_info().values())


def fetch() -> None:
    """Put the file in the cache."""
    _catalogue()
