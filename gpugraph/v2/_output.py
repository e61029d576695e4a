"""What the layer functions share: names, parameters, and the object that they return."""

from __future__ import annotations

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.formats.v2.config import V2
from gpugraph.v2.activation import Base
from gpugraph.v2.attr import ExtraAttr, ParamAttr
from gpugraph.v2.data_type import InputType

Bias = ParamAttr | bool | None
T = TypeVar("T")

_counts: Counter[str] = Counter()
_order = itertools.count()


def reset_parser() -> None:
    """Number the layers from 0 again, as in a new process."""
    _counts.clear()


def named(name: str | None, kind: str) -> str:
    if name is not None:
        return expect("name", name, str)
    _counts[kind] += 1
    return f"__{kind}_{_counts[kind] - 1}__"


def expect(argument: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        module = kind.__module__.rpartition(".")[2]
        wanted = (
            f"{module}.{kind.__name__}" if module in ("activation", "pooling") else kind.__name__
        )
        raise ArgumentTypeError(f"{argument} must be an instance of {wanted}, got {value!r}")
    return value


def count(argument: str, value: Any, least: int = 1) -> int:
    # Python 2 scripts divide with `/`, which now gives floats.
    if not isinstance(value, numbers.Real) or value % 1 or not least <= float(value) < 2**31:
        raise ArgumentError(f"{argument} is {value!r}, expected a whole number from {least} up")
    return int(float(value))


def several(argument: str, given: LayerOutput | Sequence[LayerOutput]) -> list[LayerOutput]:
    layers = list(given) if isinstance(given, list | tuple) else [given]
    if not layers:
        raise ArgumentError(f"{argument} is empty, expected at least one layer")
    return [expect(argument, layer, LayerOutput) for layer in layers]


class LayerOutput:
    """A layer of a network, with all that leads up to it. The functions of `layer` make one."""

    def __init__(
        self,
        name: str,
        layer_type: str,
        parents: Sequence[LayerOutput],
        activation: Base,
        layer_attr: ExtraAttr | None,
        num_filters: int | None = None,
        **fields: Any,
    ) -> None:
        self.name, self.layer_type, self.parents = name, layer_type, list(parents)
        self.activation = expect("act", activation, Base)
        #: The number of channels, if the layer is known to give an image.
        self.num_filters = num_filters
        self.data_type: InputType | None = None
        if layer_attr is not None:
            fields |= expect("layer_attr", layer_attr, ExtraAttr).attr
        self._config = V2.LayerConfig(
            name=name,
            type=layer_type,
            active_type=activation.name,
            inputs=[{"input_layer_name": parent.name} for parent in parents],
            **fields,
        )
        self._parameters: list[Any] = []
        self._initializers: dict[str, Callable[[str], NDArray[Any]]] = {}
        self._order = next(_order)

    @property
    def size(self) -> int:
        return int(self._config.size)

    @property
    def height(self) -> int:
        return int(self._config.height)

    @property
    def width(self) -> int:
        return int(self._config.width)

    def __repr__(self) -> str:
        return f"<{self.layer_type} layer {self.name} of size {self.size}>"

    def _image(self, channels: int | None) -> tuple[int, int, int]:
        """The channels, height and width that a later layer sees. Unless stated, it is square."""
        if channels is None and self.num_filters is None:
            raise ArgumentError(f"{self.name} has no known channels; pass num_channels")
        channels = count("num_channels", self.num_filters if channels is None else channels)
        pixels = self.size // channels
        width = self.width or math.isqrt(pixels) or 1
        height = self.height or pixels // width
        if channels * height * width != self.size:
            raise ShapeError(
                f"{self.name} has {self.size} values, which are not {channels} channels of "
                f"{height} by {width}; check num_channels, and the data layer's height and width"
            )
        return channels, height, width

    def _parameter(
        self, suffix: str, attr: ParamAttr, size: int, dims: Sequence[int], **fields: Any
    ) -> str:
        expect("a parameter's attribute", attr, ParamAttr)
        name = attr.name or f"_{self.name}.{suffix}"
        usual = {
            "initial_mean": 0,
            "initial_std": 0.01,
            "initial_strategy": 0,
            "initial_smart": False,
        }
        config = V2.ParameterConfig(name=name, size=size, dims=dims, **usual | attr.attr | fields)
        if config.initial_smart:
            config.initial_std = 1 / math.sqrt(dims[0] if dims else size)
        if self._config.HasField("device"):
            config.device = self._config.device
        if attr.initializer is not None:
            self._initializers[name] = attr.initializer
        self._parameters.append(config)
        return name

    def _add_weight(
        self, index: int, attr: ParamAttr, size: int, dims: Sequence[int] = (), **fields: Any
    ) -> None:
        name = self._parameter(f"w{index}", attr, size, dims, **fields)
        self._config.inputs[index].input_parameter_name = name

    def _add_bias(self, attr: Bias, *dims: int) -> None:
        """None and True ask for zeros, and False for no bias."""
        if attr is not False:
            attr = ParamAttr(initial_std=0) if attr is None or attr is True else attr
            self._config.bias_parameter_name = self._parameter("wbias", attr, math.prod(dims), dims)
