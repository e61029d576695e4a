"""Collects ONNX nodes, and knows the type and shape of each value."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from gpugraph.backends.base import zero_dimensional
from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import INT64
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.shapes import FEW
from gpugraph.graph.symbolic import (
    Atom,
    Claim,
    Extent,
    Length,
    Lengths,
    Terms,
    is_fixed,
    same,
)

OPSET = 17


@dataclass(eq=False)
class OnnxValue:
    """A tensor of the graph. It stands in for an array while formulas run."""

    name: str
    shape: tuple[Extent, ...]
    dtype: DType
    #: The data of a constant.
    array: NDArray[Any] | None = None
    #: The elements of a few integers that follow from shapes.
    items: list[Extent] | None = None
    #: A LoD that follows the inputs: where each image's rows start, and the last one's end.
    starts: OnnxValue | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def described(name: str, x: OnnxValue, labels: Mapping[Terms, str]) -> onnx.ValueInfoProto:
    shape = [int(n) if is_fixed(n) else labels.get(n.terms) for n in x.shape]
    return helper.make_tensor_value_info(name, element_type(x.dtype), shape)


def pruned(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs need, and the names of all that they need."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            for inner in (attribute.g for attribute in node.attribute):
                needed |= pruned(inner.node, [out.name for out in inner.output])[1]
            kept.append(node)
    return kept[::-1], needed


class Graph:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.lengths = Lengths()
        #: What new names start with.
        self.stem = "size"
        #: Whether a logarithm or the like follows the operator that is being written.
        self.magnified = False
        self._taken = set(reserved)
        self._small: dict[tuple[Any, ...], OnnxValue] = {}
        self._computed: dict[Terms, OnnxValue] = {}
        self._sources: dict[str, OnnxValue] = {}

    def _name(self) -> str:
        name = f"{self.stem}.{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def value(self, shape: Sequence[Extent | None], dtype: DType, name: str = "") -> OnnxValue:
        """A value whose lengths are read from it where `shape` has None."""
        x = OnnxValue(name or self._name(), (), dtype)
        self._sources[x.name] = x
        x.shape = tuple(
            self.lengths.atom(Atom("axis", x.name, axis)) if n is None else n
            for axis, n in enumerate(shape)
        )
        return x

    def constant(self, array: NDArray[Any], name: str = "") -> OnnxValue:
        if array.dtype.kind not in "biuf":
            raise TypeError("an array holds free lengths")
        key = (array.dtype, array.shape, array.tobytes(), name) if array.size <= FEW else ()
        if key in self._small:
            return self._small[key]
        x = OnnxValue(name or self._name(), array.shape, array.dtype, array)
        self.constants[x.name] = array
        if key:
            self._small[key] = x
            x.items = array.ravel().tolist() if array.dtype.kind == "i" else None
        return x

    def nodes_of(
        self,
        type: str,
        inputs: Sequence[OnnxValue | None],
        shapes: Sequence[Sequence[Extent | None] | None],
        **attrs: Any,
    ) -> list[OnnxValue]:
        """Add a node with one result for each of `shapes`. ONNX infers those that are None."""
        names = [self._name() for _ in shapes]
        node = helper.make_node(type, [x.name if x else "" for x in inputs], names, **attrs)
        given = [x for x in inputs if x]
        free = {str(n.terms): n for x in given for n in x.shape if isinstance(n, Length)}
        types = {
            x.name: helper.make_tensor_type_proto(
                element_type(x.dtype), [int(n) if is_fixed(n) else str(n.terms) for n in x.shape]
            )
            for x in given
        }
        data = {
            x.name: numpy_helper.from_array(x.array)
            for x in given
            if x.array is not None and x.array.size <= FEW
        }
        try:
            schema = onnx.defs.get_schema(type, OPSET)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise Inexpressible(f"ONNX's {type} does not take these inputs: {error}") from None
        self.nodes.append(node)
        results = []
        for name, shape in zip(names, shapes, strict=True):
            tensor = found[name].tensor_type
            if shape is None:
                assert tensor.HasField("shape"), type
                shape = [
                    d.dim_value if d.HasField("dim_value") else free.get(d.dim_param)
                    for d in tensor.shape.dim
                ]
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            results.append(self.value(shape, dtype, name))
        return results

    def __call__(
        self, type: str, *inputs: Any, shape: Sequence[Extent | None] | None = None, **attrs: Any
    ) -> OnnxValue:
        """A node with one result. Numbers take the last tensor's dtype; lists become int64."""
        dtype = next(x.dtype for x in reversed(inputs) if isinstance(x, OnnxValue))
        values = [
            None if x is None else self.ints(x) if isinstance(x, list) else self.operand(x, dtype)
            for x in inputs
        ]
        return self.nodes_of(type, values, [shape], **attrs)[0]

    def operand(self, x: Any, dtype: DType) -> OnnxValue:
        """A tensor as it is, or a number as a tensor without axes."""
        if isinstance(x, Length):
            return self.cast(self.reshape(self.ints([x]), ()), dtype)
        return x if isinstance(x, OnnxValue) else self.constant(zero_dimensional(x, dtype))

    @contextmanager
    def nested(self) -> Iterator[set[Claim]]:
        """Collect the nodes of a subgraph. It yields what is assumed outside."""
        outer = self.nodes, self._computed, self.lengths.assumed
        self.nodes, self._computed, self.lengths.assumed = [], dict(outer[1]), dict(outer[2])
        try:
            yield set(outer[2])
        finally:
            self.nodes, self._computed, self.lengths.assumed = outer

    def require(self, spare: Extent, cause: str) -> None:
        """Make the model fail unless `spare >= 0`."""
        if not self.lengths.holds(spare, False, wanted=True):
            raise Inexpressible(cause)

    def tensor(self, x: OnnxValue) -> Tensor:
        """`x`, for a formula."""
        return wrap(x, current_place("export_onnx"))

    # Between lengths and tensors

    def items(self, x: OnnxValue) -> list[Extent]:
        """The elements of a few integers."""
        if x.items is not None:
            return x.items
        if x.array is not None:
            return list(x.array.ravel().tolist())
        count = math.prod(x.shape)
        if not is_fixed(count) or count > FEW or x.dtype.kind not in "iu":
            raise Inexpressible("it takes sizes from a tensor that is not a few integers")
        x.items = [self.lengths.atom(Atom("item", x.name, i, True)) for i in range(count)]
        return x.items

    def ints(self, numbers: Sequence[Extent]) -> OnnxValue:
        """An int64 vector."""
        if is_fixed(*numbers):
            return self.constant(np.array(numbers, INT64))
        parts = [self.ints([n]) if is_fixed(n) else self._polynomial(n.terms) for n in numbers]
        out = parts[0] if len(parts) == 1 else self("Concat", *parts, axis=0)
        out.items = list(numbers)
        return out

    def _polynomial(self, terms: Terms) -> OnnxValue:
        if terms not in self._computed:
            (atoms, coefficient), *others = terms
            if others:
                out = self("Add", self._polynomial(terms[:1]), self._polynomial(terms[1:]))
            elif len(atoms) == coefficient == 1:
                out = self._atom(self.lengths.atoms[atoms[0]])
            else:
                factors = [self._polynomial((((a,), 1),)) for a in atoms]
                factors += [self.ints([coefficient])] * (coefficient != 1 or not atoms)
                out = functools.reduce(functools.partial(self, "Mul"), factors)
            self._computed[terms] = out
        return self._computed[terms]

    def _atom(self, atom: Atom) -> OnnxValue:
        if atom.kind == "axis":
            return self("Shape", self._sources[atom.source], start=atom.part, end=atom.part + 1)
        if atom.kind == "item":
            x = self._sources[atom.source]
            return self(
                "Gather", self.cast(self.reshape(x, [math.prod(x.shape)]), INT64), [atom.part]
            )
        top, bottom = (self.ints([self.lengths.total(terms)]) for terms in (atom.source, atom.part))
        if atom.kind != "quotient":
            least = self("Min", top, bottom)
            return least if atom.kind == "least" else self("Neg", least)
        if atom.signed:  # Div rounds toward zero
            top = self("Sub", top, self("Mod", top, bottom))
        return self("Div", top, bottom)

    # Nodes that are left out where they would change nothing

    def cast(self, x: OnnxValue, dtype: DType) -> OnnxValue:
        if x.dtype == dtype:
            return x
        if x.array is not None:
            return self.constant(x.array.astype(dtype))
        out = self("Cast", x, to=element_type(dtype))
        out.items = x.items if dtype.kind == "i" and dtype.itemsize >= 4 else None
        return out

    def reshape(self, x: OnnxValue, shape: Sequence[Extent]) -> OnnxValue:
        if same(x.shape, shape):
            return x
        if x.array is not None and is_fixed(*shape):
            return self.constant(x.array.reshape(shape))
        # A constant target is easier on other runtimes than a computed one.
        free = [axis for axis, n in enumerate(shape) if not is_fixed(n)]
        copied = all(same(x.shape[axis : axis + 1], [shape[axis]]) for axis in free)
        if all(n > 0 for n in shape if is_fixed(n)) and (copied or len(free) == 1):
            target = [n if is_fixed(n) else 0 if copied else -1 for n in shape]
            out = self("Reshape", x, target, shape=shape)
        else:
            out = self("Reshape", x, list(shape), shape=shape, allowzero=1)
        out.items = x.items
        return out

    def transpose(self, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
        return x if list(axes) == sorted(axes) else self("Transpose", x, perm=list(axes))

    def expand(self, x: OnnxValue, shape: Sequence[Extent]) -> OnnxValue:
        return x if same(x.shape, shape) else self("Expand", x, list(shape), shape=shape)

    def positions(self, count: Extent) -> OnnxValue:
        """0, 1, ... up to, but without, `count`."""
        return self("Range", 0, self.operand(count, INT64), 1, shape=[count])
