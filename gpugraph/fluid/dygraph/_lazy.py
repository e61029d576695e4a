"""The base class of the standard layers whose 1.6 constructors leave out the input's size."""

from __future__ import annotations

from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentTypeError
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.nesting import leaves


class Lazy(Layer):
    """Makes its parameters in `__init__`, or at the first call after a 1.6 constructor.

    `__init__` keeps its settings as attributes and ends with `_gpugraph_start()`.
    """

    def _gpugraph_infer(self, *inputs: Any, **kwargs: Any) -> None:
        """Set the attributes that a 1.6 constructor left as None, given `forward`'s arguments."""

    def _gpugraph_create(self) -> None:
        """Make the parameters."""
        raise NotImplementedError

    def _gpugraph_start(self) -> None:
        if self._gpugraph_old and self._gpugraph_old.lazy:
            self._gpugraph_deferred = True
            state.names.unbuilt.add(self)
        else:
            self._gpugraph_create()

    def _gpugraph_will_build(self) -> bool:
        if type(self)._build_once is Lazy._build_once:
            return self._gpugraph_deferred
        return super()._gpugraph_will_build()

    def _build_once(self, *inputs: Any, **kwargs: Any) -> None:
        if not self._gpugraph_deferred:
            return
        first = next(iter(leaves([inputs, kwargs])), None)
        if not isinstance(first, Tensor):
            raise ArgumentTypeError(
                f"{type(self).__name__}: the input must be a Tensor, got {type(first).__name__}; "
                "make one with to_variable"
            )
        if self._gpugraph_old and self._gpugraph_old.follows_dtype:
            self._dtype = first.dtype
        self._gpugraph_infer(*inputs, **kwargs)
        self._gpugraph_create()
        self._gpugraph_deferred = False
        state.names.unbuilt.discard(self)
