"""Layers that hold other layers or parameters in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from gpugraph.core.tensor import Parameter
from gpugraph.fluid.dygraph.layers import Layer, Table, _children

__all__ = ["LayerList", "ParameterList", "Sequential"]


class Sequential(Layer):
    """Calls its layers in turn. Give it layers, or (name, layer) pairs."""

    def __init__(self, *layers: Layer | tuple[str, Layer]) -> None:
        super().__init__()
        for position, item in enumerate(layers):
            name, layer = item if isinstance(item, tuple) else (str(position), item)
            self.add_sublayer(name, layer)

    def _key(self, name: int | str) -> str:
        if str(name) in self._sub_layers or isinstance(name, str):
            return str(name)
        return list(self._sub_layers)[name]

    def __getitem__(self, name: int | str | slice) -> Any:
        if isinstance(name, slice):
            return Sequential(*_children(self)[name])
        return self._sub_layers[self._key(name)]

    def __setitem__(self, name: int | str, layer: Layer) -> None:
        self.add_sublayer(self._key(name) if name != len(self) else str(name), layer)

    def __delitem__(self, name: int | str) -> None:
        delattr(self, self._key(name))

    def __len__(self) -> int:
        return len(self._sub_layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(_children(self))

    def forward(self, input: Any) -> Any:
        for layer in _children(self):
            input = layer(input)
        return input


class LayerList(Layer):
    """A list whose layers count as sublayers."""

    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self.extend(sublayers or ())

    def _renumber(self, layers: list[Layer]) -> None:
        self._sub_layers = Table()
        self.extend(layers)

    def __getitem__(self, idx: int | slice) -> Any:
        found = _children(self)[idx]
        return LayerList(found) if isinstance(found, list) else found

    def __setitem__(self, idx: int, sublayer: Layer) -> None:
        self.add_sublayer(str(range(len(self))[idx]), sublayer)

    def __delitem__(self, idx: int | slice) -> None:
        layers = _children(self)
        del layers[idx]
        self._renumber(layers)

    def __len__(self) -> int:
        return len(self._sub_layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(_children(self))

    def append(self, sublayer: Layer) -> LayerList:
        self.add_sublayer(str(len(self)), sublayer)
        return self

    def extend(self, sublayers: Iterable[Layer]) -> LayerList:
        for layer in list(sublayers):
            self.append(layer)
        return self

    def insert(self, index: int, sublayer: Layer) -> None:
        *layers, _ = self.append(sublayer)
        layers.insert(index, sublayer)
        self._renumber(layers)


class ParameterList(Layer):
    """A list whose items count as parameters."""

    def __init__(self, parameters: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        for parameter in parameters or ():
            self.append(parameter)

    def __getitem__(self, idx: int) -> Any:
        return list(self._parameters.values())[idx]

    def __setitem__(self, idx: int, param: Parameter) -> None:
        self.add_parameter(str(range(len(self))[idx]), param)

    def __len__(self) -> int:
        return len(self._parameters)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parameters.values())

    def append(self, parameter: Parameter) -> ParameterList:
        self.add_parameter(str(len(self)), parameter)
        return self
