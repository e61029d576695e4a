"""One operator of a file, as its adapter sees it. What the adapter leaves unread is reported."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpugraph.backends.layout import Shape
from gpugraph.formats.paddle.importers.builder import (
    Builder,
    Computed,
    ImportedVar,
    Unsupported,
    lacking,
    miscounted,
    typed,
)
from gpugraph.ops.declare import OPERATORS

#: A bare variable or list is the operator's main output.
Result = ImportedVar | list[ImportedVar] | Mapping[str, ImportedVar | list[ImportedVar]]
Adapter = Callable[[Builder, "Node"], Result]

#: By the type of a ProgramDesc operator. One of ours that is not here is taken as it is.
ADAPTERS: dict[str, Adapter] = {}

#: Attributes that choose a kernel, serve training or record how the program was made.
_IMMATERIAL = re.compile(
    r"""op_\w+ | use_(mkldnn|onednn|cudnn|gpudnn|quantizer|addto) | (mkldnn|onednn)_data_type
    | is_test | force_cpu | place | place_type | force_fp32_output | workspace_size_MB
    | exhaustive_search | name | struct_name | inplace | stop_gradient | persistable | infer_flags
    | [Ss]cale_(in|in_eltwise|weights|x|y|out) | with_quant_attr | skip_quant | quantization_type
    | (out|\w+\d)_threshold | (activation_|weight_)bits | bit_length | fuse_brelu_threshold
    | .+\.(min|max) | out_(min|max) | .+_quant_scale | quantize_weight_bits
    | (enable|support)_int8
    | [xy]_data_format | is_sparse | is_distributed | remote_prefetch | trainer_id | overwrite
    | @\w+@ | entry | table_class | grad_inplace | numeric_stable_mode""",
    re.VERBOSE,
)
#: Other attributes do nothing while they have these values or, if not listed, are zero or empty.
_NEUTRAL = {"in_dtype": -1, "out_dtype": -1, "dtype": -1, "head_number": 1, "diag_val": 1.0}
_NEUTRAL |= {"use_softmax": True}


def material(attrs: Mapping[str, Any]) -> list[str]:
    """Of some attributes that nothing has read, those that would change the result."""
    return [
        f"{name}={'a variable' if isinstance(value, Computed) else reprlib.repr(value)}"
        for name, value in attrs.items()
        if (value != _NEUTRAL[name] if name in _NEUTRAL else value)
        and not _IMMATERIAL.fullmatch(name)
    ]


def adapter(*types: str) -> Callable[[Adapter], Adapter]:
    def register(function: Adapter) -> Adapter:
        ADAPTERS.update(dict.fromkeys(types, function))
        return function

    return register


def computed(values: list[ImportedVar]) -> Any:
    """An attribute that is given as variables: plain numbers if they are all constants."""
    known = [value.numbers for value in values if value.numbers is not None]
    return [n for part in known for n in part] if len(known) == len(values) else Computed(values)


@dataclass
class Node:
    type: str
    inputs: dict[str, list[ImportedVar]]
    attrs: dict[str, Any]
    #: The shapes that the file states for the variables in each output slot.
    outputs: Mapping[str, Sequence[Shape]]
    #: The major and minor version of the Paddle that wrote it.
    release: tuple[int, int]

    def many(self, slot: str) -> list[ImportedVar]:
        return self.inputs.pop(slot, [])

    def input(self, slot: str = "X") -> ImportedVar:
        values = self.many(slot)
        if len(values) != 1:
            raise miscounted(slot, len(values))
        return values[0]

    def peek(self, slot: str = "X") -> ImportedVar:
        """An input that stays for `direct`."""
        value = self.input(slot)
        self.inputs[slot] = [value]
        return value

    def override(self, name: str, *slots: str) -> None:
        """Let the last of `slots` that is filled replace an attribute."""
        for slot in slots:
            if values := self.many(slot):
                self.attrs[name] = computed(values)

    def get(self, name: str, annotation: str, default: Any = None) -> Any:
        if name not in self.attrs and default is None:
            raise lacking(name)
        return typed(name, self.attrs.pop(name, default), annotation)

    def sizes(self, name: str, *slots: str) -> Any:
        """A list of integers, or a `Computed` one."""
        self.override(name, *slots)
        if isinstance(self.attrs.get(name), Computed):
            return self.attrs.pop(name)
        return self.get(name, "Sequence[int]", [])

    def axis(self, name: str, rank: int, default: int | None = None) -> int:
        return front_axis(self.get(name, "int", default), rank)

    def tolerance(self, name: str) -> float:
        """`rtol` or `atol`, which Paddle 2 states as text."""
        self.override(name, name.title())
        if isinstance(text := self.attrs.get(name), str):
            try:
                self.attrs[name] = float(text)
            except ValueError:
                raise Unsupported(f"{name} is {text[:40]!r}, expected a number") from None
        return float(self.get(name, "float", 1e-5 if name == "rtol" else 1e-8))

    def ignore(self, *names: str) -> None:
        for name in names:
            self.attrs.pop(name, None)
            self.inputs.pop(name, None)

    def direct(self, g: Builder, type: str, **attrs: Any) -> dict[str, list[ImportedVar]]:
        """Our operator `type`, with the slots and attributes that it shares with this one."""
        declared = OPERATORS[type]
        for slot, name in declared.overrides.items():
            self.override(name, slot)
        shared = {name: self.attrs.pop(name) for name in declared.attributes if name in self.attrs}
        inputs = {slot.name: self.many(slot.name) for slot in declared.inputs}
        count = len(self.outputs.get(declared.outputs[0].name, ()))
        return g.emit(type, inputs, shared | attrs, count)

    def finish(self) -> None:
        refuse_unread([slot for slot, values in self.inputs.items() if values], self.attrs)


def refuse_unread(slots: Sequence[str], attrs: Mapping[str, Any]) -> None:
    """Raise if some inputs or attributes that nothing has read would change the result."""
    if left := [f"a tensor as {slot}" for slot in slots] + material(attrs):
        raise Unsupported(f"it is supported, but not with {' or '.join(left)}")


def front_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"axis {axis} of a tensor with {rank} axes")
    return axis % rank


def renamed(theirs: str, ours: str, *ignored: str) -> None:
    """Register an operator that is one of ours, but for its name or some idle attributes."""

    @adapter(theirs)
    def adapt(g: Builder, n: Node) -> Result:
        n.ignore(*ignored)
        return n.direct(g, ours)
