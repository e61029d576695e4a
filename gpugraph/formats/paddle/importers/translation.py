"""Walks a file's operators through their adapters, and names the variables of the result."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from gpugraph.core.dtypes import VAR_TYPES, VarType
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import wrap
from gpugraph.errors import Error, FormatError, UnsupportedOperatorError, WeightsError
from gpugraph.formats.paddle.description import ArrayVar, Description, bodies, nested
from gpugraph.formats.paddle.importers import arrays, blocks, pir_operators, quantisation, stepping
from gpugraph.formats.paddle.importers.builder import Builder, ImportedVar, Step, Unsupported
from gpugraph.formats.paddle.importers.complex_numbers import COMPLEX_ADAPTERS
from gpugraph.formats.paddle.importers.explanations import unknown
from gpugraph.formats.paddle.importers.node import ADAPTERS, Node, Result, computed
from gpugraph.graph.control import CONTROL_OPERATORS
from gpugraph.graph.program import Op, Program, Var
from gpugraph.ops.declare import OPERATORS

#: The first release with tensors that have no axes.
_SCALARS_SINCE = (2, 5)
_MAIN_OUTPUTS = ("Out", "Y", "Output")
#: Operators whose inputs have names in lower case, as otherwise only attributes do.
_LOWER_CASE = {"beam_search", "data_norm", "index_put", "cummax", "cummin", "graph_send_uv"}
_UNCOMPUTED = "the program uses its output {}, which gpugraph does not compute"


@dataclass(frozen=True)
class _Absent:
    """An output, such as `XShape`, that we do not compute. It matters only if it is read."""

    type: str
    slot: str


Arrays = Mapping[str, NDArray[Any]]


class _Translation:
    def __init__(self, description: Description) -> None:
        self.description = description = stepping.with_plain_blocks(description)
        self.g = Builder()
        #: What each of the file's names stands for at this point: a file may reuse them.
        self.current: dict[str, ImportedVar | _Absent] = {}
        #: The file's variables, those of the innermost block first.
        self.variables = ChainMap(description.vars)
        self.wanted = blocks.read_by(description.ops).union(description.fetches)
        self.feeds: dict[str, ImportedVar] = {}
        self.stored: dict[str, ImportedVar] = {}
        self.unsupported: set[str] = set()
        #: The operators of the file that could not be translated, with any reason.
        self.refused: dict[Op, str] = {}
        #: By type, an output that is read and that we do not compute.
        self.absent: dict[str, str] = {}
        self.unwritten: dict[str, None] = {}
        #: Counts of regions. Paddle 2 may state no shape for them, as if they had no axes.
        self.counts: set[str] = set()

        # Development builds state no version, nor do files too old to use what has changed since.
        version = 3_000_000 if description.format == "PIR" else description.version or 2_006_000
        self.release = divmod(version // 1000, 1000)
        written = {name for op in description.ops for name in op.output_arg_names}
        # In a ProgramDesc that states no shapes at all, an empty one does not mean a scalar.
        stated = any(var.shape and not var.persistable for var in map(self._declared, written))
        self.has_scalars = self.release >= _SCALARS_SINCE and (
            stated or description.format == "PIR"
        )
        for name in description.feeds:
            if name not in description.vars:
                self.unwritten[name] = None
            self._start(name, self.feeds)
        for op in description.ops:
            self._translate(op)
        self.fetches = [self._fetched(name) for name in description.fetches]

    def _declared(self, name: str) -> Var:
        return self.variables.get(name) or Var(name, (), VarType.FP32)

    def _start(self, name: str, group: dict[str, ImportedVar]) -> None:
        var = self._declared(name)
        self.current[name] = group[name] = ImportedVar(var.shape, var.dtype, name)
        if self.has_scalars and not var.shape:
            self.current[name] = vector = self.g.op("reshape2", group[name], shape=[1])
            vector.scalar = True

    def _read(self, name: str) -> ImportedVar:
        var = self._declared(name)
        if name not in self.current and var.persistable:
            self._start(name, self.stored)
        elif name not in self.current and isinstance(var, ArrayVar):
            self.current[name] = arrays.created(self.g, var.dtype)
        value = self.current.get(name)
        if isinstance(value, ImportedVar):
            return value
        if value is None:
            self.unwritten[name] = None
        else:
            self.unsupported.add(f"{value.type} ({_UNCOMPUTED.format(value.slot)})")
            self.absent.setdefault(value.type, value.slot)
        return ImportedVar(var.shape, var.dtype)

    def _has_only_scalars(self) -> bool:
        """Whether the file seems to state no shapes only because no result has any axis."""
        if self.has_scalars or self.release < _SCALARS_SINCE:
            return False
        made = map(self.current.__getitem__, self.current.keys() - {*self.feeds, *self.stored})
        return all(isinstance(x, _Absent) or x.shape == (1,) for x in made)

    def _fetched(self, name: str) -> ImportedVar:
        value = self._read(name)
        if value.array:
            self.unsupported.add("fetch (of a tensor array)")
        elif value.imaginary:
            self.unsupported.add("fetch (of complex numbers; return paddle.as_real of them)")
        elif value.scalar or self._has_only_scalars():
            value = self.g.op("reshape2", value, shape=[])
        return value

    def _node(self, op: Op) -> Node:
        attrs, inputs = dict(op.attrs), {}
        for slot, names in op.inputs.items():
            if (op.type, slot) == ("cudnn_lstm", "Cache"):  # cuDNN's workspace, and no tensor
                continue
            values = [self._read(name) for name in names]
            # An attribute that variables supply comes as an input under its own name.
            real = slot.endswith("_tensor") or op.type in _LOWER_CASE
            if values and slot.islower() and not real:
                attrs[slot] = computed(values)
            else:
                inputs[slot] = values
        return Node(
            op.type,
            inputs,
            attrs,
            {slot: [self._declared(n).shape for n in names] for slot, names in op.outputs.items()},
            self.release,
        )

    def _translate(self, written: Op) -> None:
        try:
            if bodies(written):
                read = map(self.current.get, blocks.read_by([written]))
                if any(isinstance(x, ImportedVar) and x.imaginary for x in read):
                    raise Unsupported("it uses complex numbers in a branch or loop")
                return blocks.translate(self, written)
            op = pir_operators.named(written) if self.description.format == "PIR" else written
            if op.type not in ADAPTERS and (
                op.type not in OPERATORS or op.type in CONTROL_OPERATORS
            ):
                raise unknown(op.type)
            if op.type == "write_to_array":
                op = replace(op, inputs={"Array": op.output("Out"), **op.inputs})
            op = quantisation.stateless(op, self.variables)
            node = self._node(op)
            operands = [x for values in node.inputs.values() for x in values]
            first = len(self.g.steps)
            quantisation.widen_weights(self.g, node)
            adapt = ADAPTERS.get(op.type)
            if any(x.array for x in operands):
                if op.type not in arrays.ARRAY_ADAPTERS:
                    raise Unsupported("it is supported, but not for a list of tensors")
                adapt, operands = arrays.ARRAY_ADAPTERS[op.type], []
            elif any(x.imaginary for x in operands):
                if op.type not in COMPLEX_ADAPTERS:
                    raise Unsupported("it is supported, but not for complex numbers")
                adapt = COMPLEX_ADAPTERS[op.type]
            result = adapt(self.g, node) if adapt else node.direct(self.g, op.type)
            node.finish()
            self._bind(op, result, first, operands)
        except (Unsupported, Error) as reason:
            self.unsupported.add(f"{written.type} ({reason})" if reason.args else written.type)
            self.refused[written] = str(reason)
            for name in written.output_arg_names:
                var = self._declared(name)
                is_array = isinstance(var, ArrayVar)
                self.current[name] = ImportedVar(var.shape or (1,), var.dtype, array=is_array)

    def _bind(self, op: Op, result: Result, first_step: int, operands: list[ImportedVar]) -> None:
        if not isinstance(result, Mapping):
            result = {next((s for s in _MAIN_OUTPUTS if op.output(s)), "Out"): result}
        new = {x for step in self.g.steps[first_step:] for xs in step.outputs.values() for x in xs}
        updates = OPERATORS[op.type].updates if op.type in OPERATORS else {}
        for slot, names in op.outputs.items():
            if (
                slot in updates
                and names == op.input(updates[slot])
                and self.stored.keys() >= {*names}
            ):
                # A Program leaves statistics as they are. A static one lists them again.
                for step in self.g.steps[first_step:]:
                    step.outputs.pop(slot, None)
                continue
            if slot not in result:
                # Batch norm names its statistics as outputs even where it leaves them alone.
                kept = op.input(slot.removesuffix("Out"))
                self.current.update((n, _Absent(op.type, slot)) for n in names if n not in kept)
                continue
            values = [given] if isinstance(given := result[slot], ImportedVar) else given
            if names and len(names) != len(values):
                raise Unsupported(
                    f"the file expects {len(names)} tensors as {slot}, and it gives {len(values)}"
                )
            for name, value in zip(names, values, strict=False):
                if name in self.stored:
                    raise Unsupported("it changes a stored variable from run to run")
                if value.array:
                    self.current[name] = value
                    continue
                own = value if value in new else self.g.op("assign", value)
                var = self._declared(name)
                copied = op.type in ("scale", "assign", "cast") and self.counts & {*op.input("X")}
                if copied or slot.lower().endswith("roisnum") or slot == "OutIndex":
                    self.counts.add(name)
                    var = replace(var, shape=(-1,))
                self.current[name] = own = self._described(own, var, operands)
                if value.imaginary:
                    if len(self.variables.maps) > 1:
                        raise Unsupported("it makes complex numbers in a branch or loop")
                    twin = self.g.op("assign", value.imaginary)
                    own.imaginary = self._described(twin, var, operands)

    def _described(self, value: ImportedVar, var: Var, operands: list[ImportedVar]) -> ImportedVar:
        """`value`, with what the file says about it."""
        doubted = any(x.misstated for x in (value, *operands))
        rank = len(value.shape)
        value.misstated = doubted and len(var.shape) != rank and value.shape != (1,)
        if value.misstated:
            return value
        scalar = self.has_scalars and not var.shape and rank <= 1
        if rank == 0 and (scalar or var.shape == (1,)):
            value, rank = self.g.op("reshape2", value, shape=[1]), 1
        if any(x.scalar for x in operands) and len(var.shape) == rank - 1 and not scalar:
            raise Unsupported("it is supported, but not for an input without axes")
        value.shape, value.scalar = (1,) if scalar else var.shape or value.shape, scalar
        return value

    def _name_variables(self) -> None:
        """The last value that a file gives a name keeps it, unless a feed or weight has it."""
        taken = {*self.feeds, *self.stored}
        reserved = taken | self.current.keys()

        def unused(stem: str) -> str:
            name, number = stem, 0
            while name in reserved:
                name, number = f"{stem}.{number}", number + 1
            reserved.add(name)
            return name

        for i, name in enumerate(self.description.fetches):
            value = self.fetches[i]
            if value.name == name:
                continue
            if value.name is not None:
                self.fetches[i] = value = self.g.op("assign", value)
            value.name = unused(name) if name in taken else name
            taken.add(name)
        for name, latest in self.current.items():
            if isinstance(latest, ImportedVar) and latest.name is None and name not in taken:
                latest.name = name
        pending = list(self.g.steps)
        for i, step in enumerate(pending):
            inners = [x for x in step.attrs.values() if isinstance(x, blocks.Inner)]
            pending += [each for inner in inners for each in inner.steps]
            for value in blocks.made_by([step]) + [x for inner in inners for x in inner.feeds]:
                value.name = value.name or unused(f"{step.type}_{i}.imported")

    def named_steps(self) -> list[Op]:
        self._name_variables()
        return list(map(_named, self.g.steps))

    def program(self) -> Program:
        ops = self.named_steps()
        variables = [Var(name, x.shape, x.dtype, True) for name, x in self.stored.items()]
        for name, x in self.feeds.items():
            declared = self.description.vars.get(name)
            variables.append(
                Var(name, x.shape, x.dtype, False, declared.lod_level if declared else 0)
            )
        variables += _variables(blocks.made_by(self.g.steps))
        feeds = dict.fromkeys(self.feeds, ())
        return Program._assemble(ops, variables, {}, feeds, [str(x.name) for x in self.fetches], [])


def _variables(values: Sequence[ImportedVar]) -> list[Var]:
    return [Var(str(x.name), x.shape, x.dtype) for x in values]


def _inner_program(inner: blocks.Inner) -> Program:
    variables = _variables(inner.feeds + blocks.made_by(inner.steps))
    feeds = dict.fromkeys((str(x.name) for x in inner.feeds), ())
    fetches = [str(x.name) for x in inner.fetches]
    return Program._assemble(list(map(_named, inner.steps)), variables, {}, feeds, fetches, [])


def _named(step: Step) -> Op:
    if step.lenient:
        step = Step("assign", {"X": [step.lenient]}, step.outputs, {})
    inputs, outputs = (
        {slot: [str(x.name) for x in values] for slot, values in slots.items()}
        for slots in (step.inputs, step.outputs)
    )
    attrs = {
        name: _inner_program(value) if isinstance(value, blocks.Inner) else value
        for name, value in step.attrs.items()
    }
    return Op(step.type, inputs, outputs, attrs)


def unsupported(description: Description) -> list[str]:
    """The operators that we cannot run; where only some use of one is beyond us, which."""
    return sorted(_Translation(description).unsupported)


def refused(description: Description) -> dict[Op, str]:
    """Each use of an operator that we cannot run, with the reason if other uses of it do run."""
    translation = _Translation(description)
    found = translation.refused
    # An output that we do not compute is noticed only where it is read.
    for kind, slot in translation.absent.items():
        if not any(op.type == kind for op in found):
            found |= {
                op: _UNCOMPUTED.format(slot) for op in nested(description.ops) if op.type == kind
            }
    return found


def steps(description: Description) -> list[Op]:
    """Our operators for all of a description's, whether or not a fetch needs them."""
    translation = _Translation(description)
    if translation.unsupported:
        raise UnsupportedOperatorError(f"unsupported: {'; '.join(sorted(translation.unsupported))}")
    return translation.named_steps()


def with_weights(program: Program, arrays: Arrays, copy: bool = True) -> Program:
    place, weights, problems = CPUPlace(), {}, []
    for var in program.all_parameters():
        array = arrays.get(var.name)
        if array is None:
            problems.append(f"{var.name!r} is missing")
        elif array.dtype not in VAR_TYPES:
            problems.append(f"{var.name!r} is {array.dtype}, which no operator takes")
        elif var.shape and not (
            len(var.shape) == array.ndim
            and all(n in (-1, m) for n, m in zip(var.shape, array.shape, strict=True))
        ):
            problems.append(f"{var.name!r} has shape {list(array.shape)}, not {list(var.shape)}")
        else:
            kept = not copy and array.flags.owndata and array.flags.c_contiguous
            weights[var.name] = wrap(array if kept else place._backend.from_host(array), place)
    if problems:
        raise WeightsError(f"the weights do not fit the program: {'; '.join(problems)}")
    return program._with_weights(weights)


def build(description: Description, arrays: Arrays | None) -> Program:
    """The program in our operators. Without `arrays`, its weights are to be bound later."""
    translation = _Translation(description)
    if found := sorted(translation.unsupported):
        # The types come from the file, and may hold anything.
        listed = "; ".join(text if text.isprintable() else repr(text) for text in found)
        raise UnsupportedOperatorError(f"the program uses unsupported operators: {listed}")
    if translation.unwritten:
        listed = ", ".join(map(repr, translation.unwritten))
        raise FormatError(f"the program reads variables that nothing gives a value: {listed}")
    if len(translation.feeds) < len(description.feeds):
        raise FormatError(f"the program names an input twice: {description.feeds}")
    program = translation.program()
    return program if arrays is None else with_weights(program, arrays)
