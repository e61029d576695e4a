"""Runs an operator by Paddle's type, slots and attributes, for `append_op` and `core.ops`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpugraph.core.dtypes import VarType, var_type
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError


class Unset(Tensor):
    """A tensor that waits to be an operator's output, and then becomes an ordinary one."""

    __slots__ = ()

    def __init__(self, dtype: Any = None, name: str | None = None, stop: bool = False) -> None:
        self._place = current_place("creating a variable")
        self._node, self._shared, self._name = None, False, name
        vars(self).update(declared=var_type(dtype or VarType.FP32), stop=stop)
        vars(self)["why"] = "it has not been the output of any operator"

    def __getattr__(self, name: str) -> Any:
        if name == "_data":
            raise ArgumentError(f"the tensor {self.name} has no value: {vars(self)['why']}")
        raise AttributeError(name)

    @property
    def dtype(self) -> VarType:
        declared: VarType = vars(self)["declared"]
        return declared

    @property
    def stop_gradient(self) -> bool:
        return bool(vars(self)["stop"])

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        vars(self)["stop"] = stop

    def _become(self, result: Tensor) -> None:
        stop = self.stop_gradient
        for key in ("declared", "stop", "why"):
            del vars(self)[key]
        self.__class__, self._data = Tensor, result._data  # type: ignore[assignment]
        self._become(result)
        if stop:
            self.stop_gradient = True

    def __repr__(self) -> str:
        return f"Tensor(name={self.name!r}, without a value)"


def unset(
    type: Any = None,
    name: str | None = None,
    shape: Any = None,
    dtype: Any = None,
    persistable: bool | None = None,
    stop_gradient: bool = False,
    **unused: Any,
) -> Tensor:
    """A tensor for an operator to store its output in. The operator decides the shape."""
    return Unset(dtype, name, stop_gradient)


def run_operator(
    type: str,
    inputs: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    stop_gradient: bool | None = False,
) -> None:
    """Run the operator, or append it outside a guard, with its results in those of `outputs`."""
    # It brings the importers of all file formats with it, which few programs need.
    from gpugraph.static import raw_running

    for slot, tensors in raw_running.run(type, inputs, outputs, attrs, stop_gradient).items():
        for tensor in tensors:
            if isinstance(tensor, Unset):
                vars(tensor)["why"] = f"gpugraph does not compute the output {slot} of {type}"
