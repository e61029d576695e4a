"""Joins the projections of one input that attention reads, so that they take one launch.

Each becomes a slice of the joined result. Attention reads a slice in place, where many another
kernel would copy it and lose the gain.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from gpugraph.backends.base import NO_EPILOGUE, Array, Backend, Epilogue
from gpugraph.graph.passes.fusion import find_readers, live
from gpugraph.graph.recorder import CONSTANT, Value, constant

#: Larger products fill a device on their own, and joining them would only hold memory longer.
_MOST_BYTES = 32 << 20
#: Columns in multiples of this leave every slice aligned.
_COLUMNS = 8


def _epilogue(product: Value) -> Epilogue:
    epilogue: Epilogue = product.args[2] if len(product.args) > 2 else NO_EPILOGUE
    return epilogue


def _family(value: Value) -> Hashable | None:
    """What its siblings have in common, if it is a product with constant weights."""
    if value.kernel != "matmul" or len(value.shape) != 2 or value.shape[1] % _COLUMNS:
        return None
    (x, weight, *_), (bias, residual, *activation) = value.args, _epilogue(value)
    if residual is not None or any(c.kernel != CONSTANT for c in (weight, bias) if c is not None):
        return None
    while x.kernel == "reshape":  # each layer flattens its input anew
        x = x.args[0]
    types = weight.dtype, value.dtype, value.narrowed
    return x, value.shape[0], bias and bias.dtype, *types, *activation, *value.args[3:]


def _side_by_side(parts: Sequence[Value], backend: Backend) -> Value:
    """One new constant for all the shapes that a model is compiled for."""
    arrays = [x.array for x in parts]
    # Unlike an id, such a token cannot pass to the array that replaces a weight.
    tokens = tuple(backend.derived(x, "token", object) for x in arrays)
    latest: dict[Hashable, Array] = backend.derived(arrays[0], "side by side", dict)
    if (joined := latest.get(tokens)) is None:
        latest.clear()
        joined = latest[tokens] = backend.freeze(backend.concat(arrays, len(arrays[0].shape) - 1))
    return constant(joined)


def _join(siblings: Sequence[Value], backend: Backend) -> Value:
    """Their one product, of which they become slices."""
    first, epilogue = siblings[0], _epilogue(siblings[0])
    if epilogue.bias is not None:
        biases = [x.args[2].bias for x in siblings]
        epilogue = epilogue._replace(bias=_side_by_side(biases, backend))
    weight = _side_by_side([x.args[1] for x in siblings], backend)
    args = first.args[0], weight, epilogue, *first.args[3:]
    shape = first.shape[0], weight.shape[1]
    joined, start = Value(shape, first.dtype, "matmul", args, first.operator, first.narrowed), 0
    for x in siblings:
        index = range(shape[0]), range(start, start := start + x.shape[1])
        x.kernel, x.args, x.narrowed = "slice", (joined, index), ""
    return joined


def join_siblings(
    values: Sequence[Value], outputs: Sequence[Value], backend: Backend
) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order."""
    if backend.has_cheap_calls or all(x.kernel != "attention" for x in values):
        return list(values)
    readers, kept = find_readers(values), set(outputs)

    def only_attended(x: Value) -> bool:
        return x not in kept and all(
            only_attended(r) if r.kernel in ("reshape", "transpose") else r.kernel == "attention"
            for r in readers[x]
        )

    families = defaultdict(list)
    for value in values:
        if (family := _family(value)) is not None and only_attended(value):
            families[family].append(value)
    ahead = {
        siblings[0]: [_join(siblings, backend)]
        for siblings in families.values()
        if len(siblings) > 1 and sum(x.nbytes for x in siblings) <= _MOST_BYTES
    }
    return live([x for value in values for x in (*ahead.get(value, ()), value)], outputs)
