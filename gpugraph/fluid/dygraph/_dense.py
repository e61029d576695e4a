"""Layers that multiply by a weight or look rows up in one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid import _parameters
from gpugraph.fluid._arguments import activate, check_activation, integers
from gpugraph.fluid._parameters import finish, require, shape_of
from gpugraph.fluid.dygraph._lazy import Lazy
from gpugraph.fluid.dygraph._old import Old, old_constructor
from gpugraph.fluid.dygraph.layers import Layer, OwnParameter
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.math import products
from gpugraph.ops.nn import bilinear, fused_layers
from gpugraph.ops.tensor import indexing


class Linear(Layer):
    """`act(input @ weight + bias)`; the weight is [input_dim, output_dim]."""

    weight: Any = OwnParameter()
    bias: Any = OwnParameter()

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        act: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        require("Linear", param_attr=param_attr)
        check_activation(act)
        self._act = act
        self.weight = self.create_parameter([input_dim, output_dim], param_attr, dtype)
        self.bias = self.create_parameter([output_dim], bias_attr, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        out = fused_layers.dense(input, weight, bias, self._act)
        return finish(products.matmul(input, weight), bias, -1, self._act) if out is None else out


class FC(Lazy):
    """Paddle 1.6's `Linear`. It flattens its input, or each of a list, at `num_flatten_dims`."""

    def __init__(
        self,
        name_scope: str,
        size: int,
        num_flatten_dims: int = 1,
        param_attr: Attr | Sequence[Attr] = None,
        bias_attr: Attr = None,
        act: str | None = None,
        is_test: bool = False,
        dtype: Any = "float32",
    ) -> None:
        aliases = {"_w": "weight", "_w0": "weight", "_b": "bias"}
        self._gpugraph_old = Old(name_scope, aliases, lazy=True)
        super().__init__(dtype=dtype)
        require("FC", param_attr=param_attr)
        check_activation(act)
        self._size = size
        self._num_flatten_dims = num_flatten_dims
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._act = act
        self._gpugraph_start()

    def _gpugraph_infer(self, input: Tensor | Sequence[Tensor]) -> None:
        self._gpugraph_widths = _parameters.fc_widths("FC", input, self._num_flatten_dims)

    def _gpugraph_create(self) -> None:
        self.weight, *others = _parameters.fc_weights(
            self.create_parameter, self._gpugraph_widths, self._size, self._param_attr, self._dtype
        )
        for i, weight in enumerate(others, 1):
            self.add_parameter(f"_w{i}", weight)
        self.bias = self.create_parameter([self._size], self._bias_attr, self._dtype, is_bias=True)

    def forward(self, input: Tensor | Sequence[Tensor]) -> Tensor:
        others = (getattr(self, f"_w{i}") for i in range(1, len(self._gpugraph_widths)))
        return _parameters.fully_connected(
            input, [self.weight, *others], self.bias, self._num_flatten_dims, self._act
        )


class Embedding(Layer):
    """The rows of a table of shape `size` that the input names; zeros for `padding_idx`.

    With `is_sparse`, a step of SGD, Adagrad or lazy Adam costs by the rows that were looked up.
    """

    @old_constructor(
        "size is_sparse is_distributed padding_idx param_attr dtype", aliases={"_w": "weight"}
    )
    def __init__(
        self,
        size: Sequence[int],
        is_sparse: bool = False,
        is_distributed: bool = False,
        padding_idx: int | None = None,
        param_attr: Attr = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        require("Embedding", param_attr=param_attr)
        self._padding_idx = _parameters.padding_row("Embedding", size, is_distributed, padding_idx)
        self._size = size
        self._is_sparse = is_sparse
        self._is_distributed = is_distributed
        self._param_attr = param_attr
        self.weight = self.create_parameter(integers(size), param_attr, dtype)

    def forward(self, input: Tensor) -> Tensor:
        row, is_sparse = self._padding_idx, bool(self._is_sparse)
        if self._gpugraph_old:
            owner = "Embedding with a name_scope"
            return _parameters.look_up_column(owner, self.weight, input, row, is_sparse)
        return indexing.lookup_table_v2(self.weight, input, padding_idx=row, is_sparse=is_sparse)


class BilinearTensorProduct(Lazy):
    """`x @ weight[i] @ y + bias[0, i]` for each row of the inputs and each output `i`."""

    _size: int

    @old_constructor(
        "size name act param_attr bias_attr",
        inferred="input1_dim input2_dim output_dim",
        aliases={"_w": "weight", "_bias_param": "bias"},
    )
    def __init__(
        self,
        input1_dim: int,
        input2_dim: int,
        output_dim: int,
        name: str | None = None,
        act: str | None = None,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        require("BilinearTensorProduct", param_attr=param_attr)
        check_activation(act)
        self._input1_dim = input1_dim
        self._input2_dim = input2_dim
        self._output_dim = output_dim
        self._name = name
        self._act = act
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._gpugraph_start()

    def _gpugraph_infer(self, x: Tensor, y: Tensor) -> None:
        self._input1_dim = shape_of("BilinearTensorProduct", x, 2, 2)[1]
        self._input2_dim = shape_of("BilinearTensorProduct", y, 2, 2)[1]
        self._output_dim = self._size

    def _gpugraph_create(self) -> None:
        shape = [self._output_dim, self._input1_dim, self._input2_dim]
        self.weight = self.create_parameter(shape, self._param_attr, self._dtype)
        self.bias = self.create_parameter([1, shape[0]], self._bias_attr, self._dtype, True)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return activate(bilinear.bilinear_tensor_product(x, y, self.weight, self.bias), self._act)


class TreeConv(Lazy):
    """A convolution over each node of a tree and those below it. Nodes are numbered from 1."""

    @old_constructor(
        "output_size num_filters max_depth act param_attr bias_attr name",
        inferred="feature_size",
        aliases={"W": "weight", "_bias_param": "bias"},
    )
    def __init__(
        self,
        feature_size: int,
        output_size: int,
        num_filters: int = 1,
        max_depth: int = 2,
        act: str | None = "tanh",
        param_attr: Attr = None,
        bias_attr: Attr = None,
        name: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        require("TreeConv", param_attr=param_attr)
        check_activation(act)
        self._feature_size = feature_size
        self._output_size = output_size
        self._num_filters = num_filters
        self._max_depth = max_depth
        self._act = act
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._name = name
        self._gpugraph_start()

    def _gpugraph_infer(self, nodes_vector: Tensor, edge_set: Tensor) -> None:
        self._feature_size = shape_of("TreeConv", nodes_vector, 3, 3)[2]

    def _gpugraph_create(self) -> None:
        shape = [self._feature_size, 3, self._output_size, self._num_filters]
        self.bias = self.create_parameter(shape[3:], self._bias_attr or False, self._dtype, True)
        self.weight = self.create_parameter(shape, self._param_attr, self._dtype)

    def forward(self, nodes_vector: Tensor, edge_set: Tensor) -> Tensor:
        out = bilinear.tree_conv(nodes_vector, edge_set, self.weight, max_depth=self._max_depth)
        return finish(out, self.bias, -1, self._act)
