"""Finds which parameter each part of a saved optimizer state belongs to.

Paddle keys the state by generated variable names. In a rebuilt model those may be other names, or
the same names on other parameters, so a parameter's own name is the last evidence to be used.
"""

from __future__ import annotations

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import WeightsError
from gpugraph.formats.files import printable
from gpugraph.formats.weights.checkpoints import NAME_TABLE, StateDict
from gpugraph.formats.weights.provenance import VERSION

#: A variable name, and the number that ends its keys.
Owner = tuple[str, int]
Claims = dict[Parameter, Owner]
Slots = dict[str, NDArray[Any]]

_NOT_SLOTS = re.compile(rf"LR_Scheduler|global_step|{NAME_TABLE}|{VERSION}|learning_rate_\d+")
#: Paddle 2 keeps float32 copies of 16-bit weights under this key, and names their state after them.
_MASTERS, _OF_MASTER = "master_weights", re.compile(r"_fp32_master_\d+$")


class OwnState(StateDict):
    """A state that an optimizer of this process gave out. It knows its parameters by `id`."""

    owners: dict[int, Owner]


def state_dtype(parameter: Parameter) -> np.dtype[Any]:
    return np.promote_types(parameter._dtype, np.float32)


def numbered(parameters: Sequence[Parameter]) -> Iterator[tuple[Parameter, int]]:
    """Each parameter, with how many before it have its name."""
    seen: Counter[str] = Counter()
    for parameter in parameters:
        yield parameter, seen[parameter.name]
        seen[parameter.name] += 1


def note_step(parameters: Sequence[Parameter]) -> None:
    """Once trained, a parameter may be saved anew, so the name in its old file proves less."""
    for parameter in parameters:
        if parameter._stored_name is not None:
            vars(parameter).update(_former_name=parameter._stored_name, _stored_name=None)


def refuse(optimizer: str, problems: Sequence[str]) -> None:
    if problems:
        lines = "".join(f"\n  {printable(problem)}" for problem in problems)
        raise WeightsError(f"the saved state does not fit this {optimizer}:{lines}")


def unknown_release(change: str) -> str:
    """The problem with a state whose rule depends on which Paddle 2 wrote it."""
    return (
        f"Paddle 2 or 3 wrote it, but the file does not say which release, and {change}. "
        f"Name the release, as in state[{VERSION!r}] = '2.6'"
    )


def stored_array(value: object) -> NDArray[Any] | None:
    """A copy of a stored tensor. Paddle 2 nests one as the pair of its name and its values."""
    if isinstance(value, tuple) and len(value) == 2:
        value = value[1]
    if isinstance(value, Tensor):
        return value.numpy()
    return np.array(value) if isinstance(value, np.ndarray | np.generic) else None


class SavedState:
    """A copy of a state dict's accumulators, by the variable that they belonged to."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        slots: Sequence[str],
        powers: Sequence[str],
        name: str | None,
        extended: bool,
    ) -> None:
        self._slots = slots
        self._table: Mapping[str, str] = getattr(saved, "names", None) or {}
        self._owners: Mapping[int, Owner] = getattr(saved, "owners", {})
        self._groups: dict[Owner, Slots] = {}
        self._infix = f"_{name}_" if name else "_"
        #: What is wrong whichever parameters the state is for.
        self.problems: list[str] = []
        #: The accumulators of other slots, which only an `extended` optimizer has.
        self.others: dict[str, Any] = {}
        #: By variable name, the master weights of a model that Paddle trained in 16 bits.
        self.masters: dict[str, NDArray[Any]] = {}
        every = [*slots, *powers]
        pattern = re.compile(rf"(.+){re.escape(self._infix)}({'|'.join(every)})_(\d{{1,9}})", re.S)
        for key, value in saved.items():
            if _NOT_SLOTS.fullmatch(str(key)) or (isinstance(value, Mapping) and not value):
                continue
            if key == _MASTERS and isinstance(value, Mapping):
                self._take_masters(value)
                continue
            parts, array = pattern.fullmatch(str(key)), stored_array(value)
            if (parts is None or not every) and extended and array is not None:
                self.others[key] = array
            elif parts is None or not every:
                self.problems.append(f"{key}: this optimizer has no such accumulator")
            elif array is None or array.dtype.kind != "f":
                found = type(value).__name__ if array is None else array.dtype
                self.problems.append(f"{key}: expected an array of floats, got {found}")
            else:
                owner = _OF_MASTER.sub("", parts[1]), int(parts[3])
                self._groups.setdefault(owner, {})[parts[2]] = array
                if parts[2] in powers and not (array.size == 1 and 0 <= array.item() < 1):
                    self.problems.append(f"{key}: expected one number in [0, 1)")
        for owner, group in self._groups.items():
            keys = [self._key(owner, slot) for slot in every if slot not in group]
            self.problems += [f"{key}: missing" for key in keys if key not in saved]

    def _take_masters(self, saved: Mapping[str, Any]) -> None:
        for name, value in saved.items():
            if (array := stored_array(value)) is None or array.dtype != FLOAT32:
                self.problems.append(f"{_MASTERS}[{name!r}]: expected an array of float32")
            else:
                self.masters[name] = array

    def give_masters(self, parameters: Sequence[Parameter]) -> None:
        """Restore the digits that the model's own file lacks, in weights that came from it."""
        for p in parameters if self.masters else ():
            names = p._stored_name, self._table.get(p._structured_name or ""), p.name
            for master in (self.masters[name] for name in names if name in self.masters):
                fits = (p._shape, p._dtype) == (master.shape, FLOAT32)
                if fits and np.allclose(p._host(), master, rtol=2**-7, atol=2**-24):
                    p._assign(p._place._upload(master))
                    break

    def __len__(self) -> int:
        return len(self._groups)

    def numbers(self, slot: str) -> list[float]:
        """What the parameters hold in a slot of one number."""
        return [group[slot].item() for group in self._groups.values()]

    def arrays(self) -> dict[str, Any]:
        own = {self._key(o, s): a.copy() for o, g in self._groups.items() for s, a in g.items()}
        return own | ({_MASTERS: copy.deepcopy(self.masters)} if self.masters else {})

    def _key(self, owner: Owner, slot: str) -> str:
        return f"{owner[0]}{self._infix}{slot}_{owner[1]}"

    def _claims(self, names: Mapping[Parameter, str | None]) -> Claims:
        """The state under each name. Copies of a layer share names, and are numbered in order."""
        saved: dict[str, list[int]] = defaultdict(list)
        bearers: dict[str, list[Parameter]] = defaultdict(list)
        for name, number in self._groups:
            saved[name].append(number)
        for parameter, known_as in names.items():
            if known_as is not None and known_as in saved:
                bearers[known_as].append(parameter)
        claims = {}
        for name, group in bearers.items():
            found = saved[name]
            if len(group) == len(found) == 1:
                claims[group[0]] = name, found[0]
            elif len({p.name for p in group}) == 1 and max(found) < len(group):
                claims.update({p: (name, n) for n, p in enumerate(group) if n in found})
            elif sorted(found) == list(range(len(group))):
                claims.update({p: (name, n) for n, p in enumerate(group)})
        return claims

    def _readings(self, parameters: Sequence[Parameter]) -> dict[str, Claims]:
        """What each kind of evidence says, the strongest first."""
        listed = {p: self._table.get(p._structured_name or "") for p in parameters}
        stored = {p: p._stored_name or vars(p).get("_former_name") for p in parameters}
        same = {p: self._owners[id(p)] for p in parameters if id(p) in self._owners}
        same = {p: o for p, o in same.items() if o[0] == p.name and o in self._groups}
        # The table describes the model that was saved, so it speaks for all parameters or none.
        stateful = {name for name, _ in self._groups}
        whole = all(listed[p] or stored[p] not in stateful for p in parameters)
        own = {p: p.name for p in parameters if (listed[p] or p._stored_name or p.name) == p.name}
        return {
            "identity": same if len(same) == len(self._groups) else {},
            "table": self._claims(listed) if whole else {},
            "file": self._claims(stored),
            "name": self._claims(own),
        }

    def _mismatches(self, claims: Claims) -> list[str]:
        problems = []
        for parameter, owner in claims.items():
            for slot, array in self._groups[owner].items():
                if slot in self._slots and (
                    array.shape != parameter._shape
                    or array.dtype not in (parameter._dtype, state_dtype(parameter))
                ):
                    problems.append(
                        f"{self._key(owner, slot)}: is {array.dtype} {list(array.shape)}, but "
                        f"{_label(parameter)} is {parameter._dtype} {list(parameter._shape)}"
                    )
        return problems

    def _choose(self, parameters: Sequence[Parameter]) -> tuple[Claims, list[str]]:
        """The best reading, and what is wrong with it."""
        readings = self._readings(parameters)
        sound = {kind: c for kind, c in readings.items() if not self._mismatches(c)}
        for kind, claims in sound.items():
            if len(claims) < len(self._groups):
                continue
            rival = sound.get("name", {})
            trained = any(p._stored_name is None for p in claims)
            if kind == "file" and trained and len(rival) == len(claims) and rival != claims:
                return claims, [f"the names in the state fit the parameters in two ways; {_CURE}"]
            return claims, []
        # Other state may be left over if fewer parameters are trained now, but only on evidence.
        for kind in ("table", "file"):
            if (claims := sound.get(kind, {})) and all(
                p in claims for p in parameters if p.trainable
            ):
                return claims, []
        claims = max(readings.values(), key=len)
        problems = self._mismatches(claims)
        if left := sorted(set(self._groups) - set(claims.values())):
            names = ", ".join(name for name, _ in left)
            problems.append(f"no parameter is known to be {names}; {_CURE}")
        return claims, problems

    def misfits(self, parameters: Sequence[Parameter], stepped: Collection[Parameter]) -> list[str]:
        """The mismatches that loading the model afterwards could not mend.

        A parameter may lack state because it never had a gradient, but not one of `stepped`.
        """
        kinds = [
            {
                (a.shape, np.promote_types(a.dtype, np.float32))
                for s, a in g.items()
                if s in self._slots
            }
            for g in self._groups.values()
        ]
        saved = Counter(kind for group in kinds for kind in group)
        held = Counter((p._shape, state_dtype(p)) for p in parameters)
        trained = Counter((p._shape, state_dtype(p)) for p in parameters if p.trainable)
        possible = all(len(group) == 1 for group in kinds) and (saved <= held or trained <= saved)
        if possible and Counter((p._shape, state_dtype(p)) for p in stepped) <= saved:
            return []
        return self.match(parameters, [p for p in parameters if p.trainable])[1]

    def match(
        self, parameters: Sequence[Parameter], stepping: Sequence[Parameter]
    ) -> tuple[dict[Parameter, Slots], list[str]]:
        """Each parameter's accumulators, and the mismatches. Those in `stepping` must have some."""
        claims, problems = self._choose(parameters)
        if self._groups:
            problems += [f"{_label(p)} has no saved state" for p in stepping if p not in claims]
        return {p: self._groups[owner] for p, owner in claims.items()}, problems


_CURE = "load the model from the same checkpoint, with the dict that load_dygraph returns"


def _label(parameter: Parameter) -> str:
    path = parameter._structured_name
    return f"{path} ({parameter.name})" if path else parameter.name
