"""`paddle.reader`. A reader is a function without arguments that returns an iterable of samples."""

from gpugraph.reader import decorator
from gpugraph.reader.decorator import *  # noqa: F403

__all__ = decorator.__all__
