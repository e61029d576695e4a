"""Loads pretrained weights over a program's own in the current scope, all or nothing."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.dtypes import numpy_dtype
from gpugraph.errors import MissingFileError, WeightsError
from gpugraph.fluid import _checkpoints
from gpugraph.fluid._checkpoints import AnyVar
from gpugraph.fluid.executor import Executor
from gpugraph.fluid.framework import Program
from gpugraph.formats.files import PathLike, listed, printable, reading
from gpugraph.formats.weights import streams
from gpugraph.pretrained import _affine
from gpugraph.pretrained._affine import Arrays, Norm
from gpugraph.pretrained._sources import PDPARAMS, opened, optimizer_state
from gpugraph.static.operator import TRAINING
from gpugraph.weights import LoadReport

_log = logging.getLogger("gpugraph.pretrained")
_ABSENT = "it is not among the pretrained weights"


@dataclass(frozen=True, repr=False)
class PretrainedReport(LoadReport):
    """Also says what became of each `affine_channel`, which is named by its scale."""

    fused: list[str] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [super().__str__()]
        if self.fused or self.unfused:
            lines.append(f"fused {len(self.fused)} of {len(self.fused) + len(self.unfused)}")
        lines += [printable(f"not fused {name}: {why}") for name, why in self.unfused.items()]
        return "\n  ".join(lines)

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = [(name, "not fused", why) for name, why in self.unfused.items()]
        return rows + super()._rows() + [(name, "fused", "") for name in self.fused]


def parse_param_file(
    param_file: PathLike, return_shape: bool = True
) -> tuple[int, ...] | NDArray[Any]:
    """The shape of the tensor in a file of one variable, which reads no data, or else its array."""
    if not return_shape:
        return streams.read_file(param_file)
    with reading(param_file) as reader:
        shape = streams.skip_tensor(reader).shape
        reader.finish()
    return tuple(shape)


def _misfit(var: AnyVar, array: NDArray[Any]) -> str | None:
    if array.shape != tuple(var.shape):
        return f"its shape is {list(var.shape)}, but the pretrained shape is {list(array.shape)}"
    dtype = numpy_dtype(var.dtype)
    if array.dtype == dtype:
        return None
    if array.dtype.kind == dtype.kind == "f":
        largest = np.abs(array).max(initial=0, where=np.isfinite(array))
        if largest <= np.finfo(dtype).max:
            return None
    return f"it is {dtype}, which cannot hold the pretrained {array.dtype} values"


class _Load:
    """Gathers the new values, so that nothing changes until every file has been read."""

    def __init__(self, exe: Executor, program: Program) -> None:
        self.place, self.program = _checkpoints.place_of(exe), _checkpoints.checked_program(program)
        self.parameters = {var.name: var for var in self.program.all_parameters()}
        #: The optimizer's variables, if training is to resume.
        self.resumed: dict[str, NDArray[Any]] = {}
        self.values: dict[str, NDArray[Any]] = {}
        self.used: set[str] = set()
        self.report = PretrainedReport([], {}, [])

    def require_all(self, arrays: Arrays, path: PathLike) -> None:
        if missing := [printable(name) for name in self.parameters if name not in arrays]:
            raise WeightsError(
                f"nothing was loaded, because the saved model in {path} lacks {', '.join(missing)}"
            )

    def take(self, arrays: Arrays, path: PathLike) -> None:
        for name, var in self.parameters.items():
            if name not in arrays:
                self.report.skipped[name] = _ABSENT
                continue
            self.used.add(name)
            if reason := _misfit(var, arrays[name]):
                self.report.skipped[name] = reason
                _log.warning("%s is skipped, because %s", printable(name), reason)
            else:
                self.values[name] = arrays[name]
        if self.parameters and not self.values:
            lines = listed(f"{name} ({why})" for name, why in self.report.skipped.items())
            raise WeightsError(f"no weights were loaded, as none in {path} fit this model: {lines}")

    def _norm(self, scale: str, offset: str, arrays: Arrays, shared: bool) -> Norm | str:
        """The batch norm that belongs in this scale and offset, or why there is none."""
        for name in (scale, offset):
            if name not in self.parameters:
                return f"{name} is not a parameter"
            if name not in arrays:
                return f"{name} is not among the pretrained weights"
        if shared:
            return "another operator reads its scale or offset"
        norm = _affine.norm_of(scale, offset, arrays)
        if norm is None:
            return "its mean and variance are not among the pretrained weights"
        return _affine.misfit(norm, arrays, self.parameters[scale].shape) or norm

    def fuse(self, arrays: Arrays, epsilon: float) -> None:
        # How each variable is read: as part of a scale and offset pair, or otherwise (None).
        roles: dict[str, set[tuple[str, str] | None]] = defaultdict(set)
        pairs = []
        for op in (op for block in self.program.blocks for op in block.ops):
            if getattr(op, "role", 0) & TRAINING:
                continue
            pair = None
            if op.type == "affine_channel":
                pairs.append(pair := (op.input("Scale")[0], op.input("Bias")[0]))
            for name in op.input_arg_names:
                roles[name].add(pair)
        norms = []
        for scale, offset in dict.fromkeys(pairs):
            norm = self._norm(scale, offset, arrays, len(roles[scale] | roles[offset]) > 1)
            if isinstance(norm, str):
                self.report.unfused[scale] = norm
            else:
                norms.append(norm)
        values = _affine.affine_form(norms, arrays, epsilon, self.place)
        for norm in norms:
            new = {name: values[name] for name in norm[:2]}
            reasons = (_misfit(self.parameters[name], array) for name, array in new.items())
            if not all(np.isfinite(array).all() for array in new.values()):
                self.report.unfused[norm.scale] = "its statistics give values that are not finite"
            elif reason := next(filter(None, reasons), None):
                self.report.unfused[norm.scale] = reason
            else:
                self.values.update(new)
                self.used.update(norm)
                self.report.fused.append(norm.scale)
        # Without its statistics, a batch norm's own scale would give wrong numbers.
        if wrong := [
            printable(f"{scale}: {self.report.unfused[scale]}")
            for scale, offset in dict.fromkeys(pairs)
            if scale in self.report.unfused
            and scale in self.parameters
            and scale in arrays
            and arrays[scale].shape == tuple(self.parameters[scale].shape)
            and _affine.has_statistics(scale, offset, arrays)
        ]:
            raise WeightsError(
                "nothing was loaded, because these batch norms cannot be fused:\n  "
                + "\n  ".join(wrong)
            )
        for name, reason in self.report.unfused.items():
            _log.warning("%s", printable(f"{name} is not fused, because {reason}"))

    def resume(self, arrays: Arrays, path: PathLike) -> None:
        names = [v.name for v in self.program.list_vars() if _checkpoints.is_belong_to_optimizer(v)]
        if not names:
            raise WeightsError("training cannot resume, because the program has no optimizer")
        if missing := [name for name in names if name not in arrays]:
            raise WeightsError(
                f"nothing was loaded, because {path} lacks the optimizer's {listed(missing)}; "
                "use the same optimizer, or leave out resume"
            )
        self.resumed = {name: arrays[name] for name in names}
        self.used.update(names)

    def commit(self, arrays: Arrays, path: PathLike) -> PretrainedReport:
        self.report.loaded.extend(self.values)
        self.report.unused.extend(name for name in arrays if name not in self.used)
        state = {
            name: array.astype(numpy_dtype(self.parameters[name].dtype), copy=False)
            for name, array in self.values.items()
        }
        _checkpoints.set_program_state(self.program, state | self.resumed)
        _log.info("%s: %s", path, self.report)
        return self.report


def fuse_bn_weights(
    exe: Executor, main_prog: Program, weights_dir: PathLike, *, epsilon: float = 1e-5
) -> PretrainedReport:
    """Set each `affine_channel` to what the stored batch norm of its name does at inference.

    The arithmetic runs on the executor's place. It starts from the files, so it can be repeated.
    """
    _affine.check_epsilon(epsilon)
    load = _Load(exe, main_prog)
    with opened(weights_dir, load.parameters) as (arrays, _):
        load.fuse(arrays, epsilon)
        return load.commit(arrays, weights_dir)


def load_pdparams(exe: Executor, main_prog: Program, model_dir: PathLike) -> PretrainedReport:
    """Load `model.pdparams`, which must have every parameter. Other shapes are skipped."""
    load = _Load(exe, main_prog)
    with opened(model_dir, load.parameters) as (arrays, _):
        if not isinstance(arrays, dict):
            raise MissingFileError(f"there is no {PDPARAMS} in {model_dir}")
        load.require_all(arrays, model_dir)
        load.take(arrays, model_dir)
        return load.commit(arrays, model_dir)


def load_pretrain_weights(
    exe: Executor,
    main_prog: Program,
    weights_dir: PathLike,
    fuse_bn: bool = False,
    resume: bool = False,
) -> PretrainedReport:
    """Load the parameters that `weights_dir` has in their shape, and skip the others.

    A folder with `model.pdparams` is read as by `load_pdparams`. `fuse_bn` then does what
    `fuse_bn_weights` does. `resume` also loads the optimizer's state.
    """
    load = _Load(exe, main_prog)
    with opened(weights_dir, load.parameters) as (arrays, saved_model):
        if saved_model:
            load.require_all(arrays, weights_dir)
        load.take(arrays, weights_dir)
        if fuse_bn:
            load.fuse(arrays, _affine.EPSILON)
        if resume:
            load.resume(optimizer_state(weights_dir) if saved_model else arrays, weights_dir)
        return load.commit(arrays, weights_dir)
