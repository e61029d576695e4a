"""`DataFeeder`, and the argument checks that programs borrow for layers of their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpugraph.backends.precision import name_of
from gpugraph.batch import batch
from gpugraph.core.dtypes import array_dtype
from gpugraph.core.modes import in_dygraph_mode
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError
from gpugraph.fluid import _namespace
from gpugraph.fluid.dataloader import _feeds
from gpugraph.fluid.framework import Program, Variable, cpu_places, cuda_places
from gpugraph.fluid.lod_tensor import LoDTensor, _checked_place
from gpugraph.reader._threads import Reader

__all__ = ["DataFeeder", "check_dtype", "check_type", "check_variable_and_dtype", "convert_dtype"]
__getattr__ = _namespace.explain_missing(__name__)


class DataFeeder:
    """Turns lists of samples into feeds for the variables of `feed_list`, or their names."""

    def __init__(self, feed_list: Any, place: Place, program: Program | None = None) -> None:
        self._variables = _feeds.variables_of(feed_list, program)
        self.feed_names = [var.name for var in self._variables]
        self.feed_dtypes = [var.dtype for var in self._variables]
        self.feed_shapes = [var.shape for var in self._variables]
        self.feed_lod_level = [var.lod_level for var in self._variables]
        self.place = place

    def feed(self, iterable: Iterable[Any]) -> dict[str, LoDTensor]:
        """Each field takes its variable's element type, rank and levels of LoD."""
        return self._feed(iterable, _checked_place("DataFeeder", self.place))

    def _feed(self, samples: Iterable[Any], place: Place) -> dict[str, LoDTensor]:
        return _feeds.from_samples(self._variables, samples).feed(self._variables, place)

    def _places(self, count: int | None) -> list[Place]:
        if isinstance(self.place, CUDAPlace):
            return cuda_places(None if count is None else range(count))
        return cpu_places(count)

    def feed_parallel(
        self, iterable: Sequence[Any], num_places: int | None = None
    ) -> Iterator[dict[str, LoDTensor]]:
        """A feed for each place, from a list of samples for each."""
        if len(iterable) != len(places := self._places(num_places)):
            raise ArgumentError(
                f"feed_parallel: got {len(iterable)} batches for {len(places)} places"
            )
        return map(self._feed, iterable, places)

    def decorate_reader(
        self,
        reader: Reader,
        multi_devices: bool,
        num_places: int | None = None,
        drop_last: bool = True,
    ) -> Reader:
        """A reader of feeds or, with `multi_devices`, of lists with a feed for each place."""

        def groups() -> Iterator[Any]:
            count = len(self._places(num_places))
            for group in batch(reader, count, drop_last)():
                yield list(self.feed_parallel(group, count))

        return groups if multi_devices else lambda: map(self.feed, reader())


def convert_dtype(dtype: Any) -> str:
    """The name of a VarType or a NumPy type, such as "float32"."""
    return name_of(array_dtype(dtype))


def check_type(
    input: Any, input_name: str, expected_type: Any, op_name: str, extra_message: str = ""
) -> None:
    """Refuse an object of another type. As in Paddle, dygraph mode skips the check."""
    if not in_dygraph_mode() and not isinstance(input, expected_type):
        raise ArgumentTypeError(
            f"{op_name}: {input_name} must be {expected_type}, not {type(input)}. {extra_message}"
        )


def check_dtype(
    input_dtype: Any, input_name: str, expected_dtype: Any, op_name: str, extra_message: str = ""
) -> None:
    """Refuse a dtype that is not listed. As in Paddle, dygraph mode skips the check."""
    if not in_dygraph_mode() and (name := convert_dtype(input_dtype)) not in expected_dtype:
        raise DTypeError(
            f"{op_name}: {input_name} must be one of {expected_dtype}, not {name}. {extra_message}"
        )


def check_variable_and_dtype(
    input: Any, input_name: str, expected_dtype: Any, op_name: str, extra_message: str = ""
) -> None:
    """Both checks, for a tensor."""
    check_type(input, input_name, Variable, op_name, extra_message)
    check_dtype(input.dtype, input_name, expected_dtype, op_name, extra_message)
