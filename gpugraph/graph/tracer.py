"""Records the operators that a function runs, and turns them into a Program."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.lines import Line, user_line
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import state, switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, TraceWarning
from gpugraph.graph import conditions
from gpugraph.graph.generalise import free_batch, simplify
from gpugraph.graph.nesting import keyed_leaves, leaves, map_nested
from gpugraph.graph.program import Op, Program, Var
from gpugraph.graph.sizes import Apply, Assumption, Dim, Expression, Size, Use, plain, sizes_in
from gpugraph.ops.declare import Operator, members


def warn(line: Line, message: str) -> None:
    warnings.warn_explicit(f"{message} ({line})", TraceWarning, line.file, line.number)


def _typed(value: Any, annotation: str) -> Any:
    """An attribute as the plain Python type that its operator declares."""
    if type(value) is Size or annotation == "Program":
        return value
    if annotation.startswith("Sequence["):
        return [_typed(item, annotation[len("Sequence[") : -1]) for item in value]
    if annotation == "float" and type(value) is int:
        return value  # a float cannot hold every int64
    return {"int": int, "float": float, "bool": bool, "str": str}[annotation](value)


def returned_tensors(outputs: Any) -> list[Tensor]:
    results = [x for x in leaves(outputs) if x is not None]
    if not results or not all(isinstance(x, Tensor) for x in results):
        found = ", ".join(type(x).__name__ for x in results) or "nothing"
        raise ArgumentTypeError(f"trace: the layer must return Tensors, but returned {found}")
    return results


@dataclass
class Source:
    """A tensor that became a weight, and the value that was taken from it."""

    tensor: weakref.ref[Tensor]
    value: Tensor


class Tracer:
    """Listens to operators. Variables go by number until `finish` names them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._variables: dict[str, Var] = {}
        #: The variables that depend on the feeds or on random numbers.
        self._varying: set[str] = set()
        #: Those of them that need more of the feeds than their shapes.
        self._valued: set[str] = set()
        #: The others that depend on sizes, such as `zeros(x.shape)`, each with those sizes.
        self._sized: dict[str, set[tuple[Expression, int]]] = {}
        self._feeds: list[str] = []
        self._steps: list[tuple[Op, Line]] = []
        self._assumptions: dict[tuple[Expression, int], Assumption] = {}
        self._bindings: list[Assumption] = []
        self._weight_names: dict[str, str] = {}
        #: What must be true for Python to act as it did, and the lines that it acted at.
        self._conditions: dict[str, Line] = {}
        #: What a program cannot repeat, by line.
        self.hazards: dict[Line, str] = {}
        #: The first line at which Python looked at a value that shapes do not settle.
        self.value_read: Line | None = None
        self.sources: dict[str, Source] = {}
        #: False once Python may have used a value or size in a way that the program cannot check.
        self.saw_all_uses = True
        self.baked: list[Line] = []

    def _find(self, tensor: Tensor) -> str | None:
        reference, key = self._known.get(id(tensor), (None, None))
        return key if reference is not None and reference() is tensor else None

    def _bind(self, tensor: Tensor, key: str) -> str:
        self._known[id(tensor)] = weakref.ref(tensor), key
        return key

    def _new(self, tensor: Tensor, persistable: bool = False) -> str:
        key = str(len(self._variables))
        self._variables[key] = Var(key, tensor._shape, tensor.dtype, persistable)
        return self._bind(tensor, key)

    def _read(self, tensor: Tensor) -> str:
        """The variable of an operator's input. A tensor that is new here is a weight."""
        key = self._find(tensor)
        if key is None or (tensor._shared and self._was_overwritten(tensor, key)):
            key = self._new(tensor, persistable=True)
            value = wrap(tensor._value_on(tensor._place), tensor._place)
            self.sources[key] = Source(weakref.ref(tensor), value)
            self._weight_names[key] = tensor.name
            if lod := lod_of(tensor):  # which a weight cannot hold
                weight, key = key, self._new(tensor)
                reset = Op("lod_reset", {"X": [weight]}, {"Out": [key]}, {"target_lod": [*lod[-1]]})
                self._steps.append((reset, user_line()))
        return key

    def _was_overwritten(self, tensor: Tensor, key: str) -> bool:
        """Whether outside code has changed a weight's memory since it was last read."""
        source = self.sources.get(key)
        return source is not None and source.value._host().tobytes() != tensor._host().tobytes()

    def _note_hazard(self, message: str) -> None:
        self.hazards.setdefault(user_line(), message)

    def has_seen(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    # What sizes, tensors and operators call

    def assume(self, expression: Expression, value: int) -> None:
        if state.tracer is self and (expression, value) not in self._assumptions:
            self._assumptions[expression, value] = Assumption(expression, value, user_line())

    def note_text(self) -> None:
        self.saw_all_uses = False

    def sizes(self, tensor: Tensor) -> list[Any]:
        key = self._find(tensor)
        if key is None or not (key in self._varying or key in self._sized):
            return list(tensor._shape)
        return [Size(n, Dim(key, axis), self) for axis, n in enumerate(tensor._shape)]

    def _is_fixed(self, tensor: Tensor) -> bool:
        """Notes that Python looks at a tensor. False if its values may differ in another run."""
        key = self._find(tensor)
        if key in self._varying:
            self.saw_all_uses = False
            if key in self._valued:
                self.value_read = self.value_read or user_line()
            return False
        # Reading it makes a compiled layer notice when it changes.
        for size in self._sized.get(self._read(tensor), ()):
            self.assume(*size)
        return True

    def _require(self, condition: Callable[[], Tensor], place: Place) -> None:
        with switched(place=place, tracing=True, recording=False):
            self._conditions[self._read(condition())] = user_line()

    def truth(self, tensor: Tensor) -> bool:
        """The truth of a tensor of one element, which the program will check."""
        answer = bool(tensor._host().item() > 0)
        if not self._is_fixed(tensor):
            self._require(lambda: conditions.has_truth(tensor, answer), tensor._place)
            self._note_hazard("the program keeps this branch, and raises when the other is due")
        return answer

    def note_read(self, tensor: Tensor) -> None:
        if self._is_fixed(tensor):
            return
        if not state.tracing:
            self._note_hazard("this block reads a traced value, and its results become constants")
            return
        for size in self.sizes(tensor):
            self.assume(size.expression, size.value)
        if 0 not in tensor._shape:
            self._require(lambda: conditions.is_unchanged(tensor), tensor._place)
        self._note_hazard("Python reads a traced value here, so the program raises on any other")

    def note_write(self, tensor: Tensor, value: Any) -> None:
        before = self._find(tensor)
        after = self._read(value) if isinstance(value, Tensor) else None
        if before in self.sources or (before is None and tensor.persistable):
            self._note_hazard(
                "a weight is overwritten here, but a program starts every run from the weights "
                "that it was traced with"
            )
        if after is None:
            self._known.pop(id(tensor), None)
        else:
            self._bind(tensor, after)

    def run(
        self,
        declared: Operator,
        formula: Callable[..., Any],
        inputs: Sequence[Any],
        attrs: dict[str, Any],
    ) -> Any:
        slots = [(s, members(s, x)) for s, x in zip(declared.inputs, inputs, strict=False)]
        attrs = {name: _typed(value, declared.attributes[name]) for name, value in attrs.items()}
        sizes = [size for value in attrs.values() for size in sizes_in(value)]
        for size in sizes:
            if size.listener is not self:  # left over from another trace
                size.expression, size.listener = size.value, self
        numbers = {name: plain(value) for name, value in attrs.items()}
        if not state.tracing:
            for _, tensors in slots:
                for tensor in tensors:
                    self.note_read(tensor)
            for size in sizes:
                self.assume(size.expression, size.value)
            return formula(*inputs, **numbers)

        read = {slot.name: [self._read(x) for x in tensors] for slot, tensors in slots if tensors}
        returned = formula(*inputs, **numbers)
        written = {
            slot.name: read[declared.updates[slot.name]]
            if slot.name in declared.updates
            else [self._new(x) for x in members(slot, result)]
            for slot, result in declared.results(returned)
            if result is not None
        }
        op = Op(declared.type, read, written, numbers)
        if sizes:
            self._bind_sizes(op, attrs)
        if op.type == "squeeze2" and not attrs.get("axes"):
            # Shape inference takes no free length for 1, so it is told which axes go.
            numbers["axes"] = [axis for axis, n in enumerate(inputs[0]._shape) if n == 1]
            # What Python does next may depend on the rank, in gpugraph's own functions too.
            for size in self.sizes(inputs[0]):
                if type(size) is Size:
                    self.assume(Apply("eq", size.expression, 1), size.value == 1)
        made = [key for key in op.output_arg_names if key not in self.sources]
        random = "seed" in declared.attributes
        if random or self._varying.intersection(op.input_arg_names):
            self._varying.update(made)
            valued = self._valued.intersection(op.input_arg_names)
            if random or (valued and not declared.reads_only_shape):
                self._valued.update(made)
        elif behind := {(size.expression, size.value) for size in sizes}.union(
            *(self._sized.get(key, ()) for key in op.input_arg_names)
        ):
            self._sized.update(dict.fromkeys(made, behind))
        self._steps.append((op, user_line()))
        return returned

    def _bind_sizes(self, op: Op, attrs: dict[str, Any]) -> None:
        """Note the sizes that Python only passed on, which every run will compute afresh."""
        for name, attribute in attrs.items():
            for item, size in (
                enumerate(attribute) if isinstance(attribute, list) else [(None, attribute)]
            ):
                if type(size) is Size and not isinstance(size.expression, int):
                    use = Use(op.output_arg_names[0], name, item)
                    self._bindings.append(Assumption(size.expression, size.value, user_line(), use))

    # Start and end

    def call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Run `function(*inputs)`, with the tensors in `inputs` as the feeds."""
        fed = map_nested(inputs, self._feed)
        with switched(tracer=self, tracing=True, amp=None):
            return function(*fed)

    def _feed(self, item: Any) -> Any:
        """`item`, or a stand-in if it is a tensor given twice: later inputs may differ."""
        if isinstance(item, Tensor):
            item = item if self._find(item) is None else P.identity(item)
            self._feeds.append(self._new(item))
            self._varying.add(self._feeds[-1])
            self._valued.add(self._feeds[-1])
        elif isinstance(item, np.ndarray):
            self._note_hazard(
                "a NumPy input becomes a constant; pass it through to_variable to feed it"
            )
        return item

    def _fetch(self, tensor: Tensor, taken: Container[str]) -> str:
        """A variable for this output alone, since a variable has only one name."""
        key = self._read(tensor)
        if self._conditions or key in taken or key in self._feeds or key in self.sources:
            original, key = key, self._new(P.detach(tensor))
            self._steps.append((conditions.checked(original, key, self._conditions), user_line()))
        return key

    def _names(self, given: dict[str, str], suggested: dict[str, str]) -> dict[str, str]:
        names, taken = dict(given), set(given.values())
        for key in [*suggested, *self._variables]:
            if key not in names:
                name = stem = suggested.get(key, f"t_{key}")
                repeat = 0
                while name in taken:
                    repeat += 1
                    name = f"{stem}.{repeat}"
                names[key] = name
                taken.add(name)
        return names

    def finish(
        self,
        inputs: Sequence[Any],
        outputs: Any,
        feed_names: Sequence[str] | None = None,
        fetch_names: Sequence[str] | None = None,
        describe: bool = True,
    ) -> Program:
        """Without `describe`, the variables keep their traced shapes, and `baked` stays empty."""
        results = returned_tensors(outputs)
        taken: dict[str, None] = {}
        for tensor in results:
            taken[self._fetch(tensor, taken)] = None
        fetches = list(taken)
        given = _given("feed_names", feed_names, self._feeds, "inputs")
        given |= _given("fetch_names", fetch_names, fetches, "outputs")
        if len(set(given.values())) < len(given):
            raise ArgumentError(f"trace: feed and fetch names must differ: {list(given.values())}")
        fed = [(keys, x) for keys, x in keyed_leaves(inputs) if isinstance(x, Tensor)]
        ends = [x for _, x in fed] + results
        own = {key: x.name for key, x in zip(self._feeds + fetches, ends, strict=True)}
        names = self._names(given, own | self._weight_names)

        assumptions = [*self._assumptions.values(), *self._bindings]
        program = Program._assemble(
            [op._renamed(names) for op, _ in self._steps],
            [replace(var, name=names[key]) for key, var in self._variables.items()],
            {names[key]: source.value for key, source in self.sources.items()},
            {names[key]: keys for key, (keys, _) in zip(self._feeds, fed, strict=True)},
            [names[key] for key in fetches],
            [assumption.renamed(names) for assumption in assumptions if assumption.variables],
        )
        if describe:
            lines = {names[op.output_arg_names[0]]: line for op, line in self._steps}
            program, self.baked = free_batch(program, lines)
            program = simplify(program)
        return program


def _given(
    argument: str, names: Sequence[str] | None, keys: Sequence[str], what: str
) -> dict[str, str]:
    if not names:
        return {}
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) and name for name in listed):
        raise ArgumentTypeError(f"trace: {argument} must be a list of names, got {names!r}")
    if len(listed) != len(keys):
        raise ArgumentError(
            f"trace: {argument} has {len(listed)} names, expected {len(keys)}, one for each "
            f"tensor in the {what}"
        )
    return dict(zip(keys, listed, strict=True))
