"""`paddle.v2.topology`: the part of a network that some outputs need, as a ModelConfig."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.formats.v2.config import V2
from gpugraph.v2._output import LayerOutput, several
from gpugraph.v2.data_type import InputType

__all__ = ["Topology"]

Layers = LayerOutput | Sequence[LayerOutput]


def _ancestry(ends: list[LayerOutput]) -> dict[str, LayerOutput]:
    """The layers and all before them, by name, in the order that they were made."""
    found: dict[str, LayerOutput] = {}
    while ends:
        layer = ends.pop()
        if layer.name not in found:
            found[layer.name] = layer
            ends += layer.parents
        elif found[layer.name] is not layer:
            raise ArgumentError(f"two layers of the network are named {layer.name}")
    return dict(sorted(found.items(), key=lambda item: item[1]._order))


class Topology:
    """The network whose outputs are `layers`. `extra_layers` belong to it, but are no outputs."""

    def __init__(self, layers: Layers, extra_layers: Layers | None = None) -> None:
        self.layers = several("layers", layers)
        extra = several("extra_layers", extra_layers) if extra_layers else []
        self._used = _ancestry(self.layers + extra)
        parameters: dict[str, Any] = {}
        for layer in self._used.values():
            for config in layer._parameters:
                first = parameters.setdefault(config.name, config)
                if (first.size, first.dims) != (config.size, config.dims):
                    raise ShapeError(
                        f"{layer.name} needs the shared parameter {config.name} as "
                        f"{config.dims or config.size}, but it is {first.dims or first.size}"
                    )
        inputs, outputs = list(self.data_layers()), [layer.name for layer in self.layers]
        self._model = V2.ModelConfig(
            type="nn",
            layers=[layer._config for layer in self._used.values()],
            parameters=list(parameters.values()),
            input_layer_names=inputs,
            output_layer_names=outputs,
        )
        self._model.sub_models.add(
            name="root",
            layer_names=list(self._used),
            input_layer_names=inputs,
            output_layer_names=[name for name in self._used if name in outputs],
            is_recurrent_layer_group=False,
            reversed=False,
        )

    def proto(self) -> Any:
        """The ModelConfig message."""
        return self._model

    def get_layer(self, name: str) -> LayerOutput | None:
        """The layer of this name, if the network has one."""
        return self._used.get(name)

    def get_layer_proto(self, name: str) -> Any:
        """Its LayerConfig message, or None."""
        return next((layer for layer in self._model.layers if layer.name == name), None)

    def data_layers(self) -> dict[str, LayerOutput]:
        """The inputs by name."""
        return {name: layer for name, layer in self._used.items() if layer.layer_type == "data"}

    def data_type(self) -> list[tuple[str, InputType | None]]:
        """Each input's name and type, in feed order."""
        return [(name, layer.data_type) for name, layer in self.data_layers().items()]
