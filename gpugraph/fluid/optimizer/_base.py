"""What every optimizer does: collect gradients, clip and decay them, and apply its rule."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, ClassVar, cast

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.core import tape
from gpugraph.core.modes import current_place, state
from gpugraph.core.row_gradient import has_rows
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.core.undo import Undo, gather
from gpugraph.debug import profiler
from gpugraph.distributed.tensors import take_used_elsewhere
from gpugraph.errors import ArgumentTypeError, PlaceError
from gpugraph.fluid.dygraph import _unbuilt
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay
from gpugraph.fluid.framework import default_main_program, program_guard
from gpugraph.fluid.optimizer import _building, _resuming, _rows
from gpugraph.fluid.optimizer._rate import Rate
from gpugraph.fluid.optimizer._skipping import unless_overflow
from gpugraph.fluid.optimizer._state import Stateful
from gpugraph.fluid.regularizer import (
    _RULES,
    WeightDecayRegularizer,
    append_regularization_ops,
)
from gpugraph.primitives import loss_scaling, multi_tensor
from gpugraph.primitives.multi_tensor import Rule, Term
from gpugraph.static.backward import append_backward, error_clip_callback
from gpugraph.static.variable import Variable

Pairs = list[tuple[Parameter, Tensor]]
Parameters = Iterable[Parameter] | None
Decay = WeightDecayRegularizer | None
Clip = Callable[[Pairs], Pairs] | None
#: A row for each parameter.
Numbers = list[list[Any]]
#: The host's half of a step: it finds the numbers for some parameters, and moves on to the next.
HostStep = Callable[[Sequence[Parameter]], Numbers]


@cache
def _whole(rule: Rule, decay: type | None, device_rate: bool) -> Rule:
    """`rule`, after weight decay and with a rate that may be on the device."""

    def step(value: Term, grad: Term, rate: Term, *rest: Term) -> Sequence[Term]:
        if decay is not None:
            (grad,), rest = _RULES[decay](value, grad, rest[-1]), rest[:-1]
        if device_rate:
            rate, rest = rest[-1] * rate, rest[:-1]
        return rule(value, grad, rate, *rest)

    return step


def _penalized(
    rule: Rule, pairs: Pairs, shared: Decay, jobs: list[list[Any]], device_rate: bool
) -> list[Sequence[Array]]:
    """The results of `rule` after weight decay, which joins its kernel if it is of a known kind."""
    kinds: list[type | None] = []
    for (p, g), job in zip(pairs, jobs, strict=True):
        penalty: Any = p.regularizer or shared
        kinds.append(type(penalty) if type(penalty) in _RULES else None)
        if kinds[-1] is not None:
            job.append(float(penalty._regularization_coeff))
        elif penalty is not None:
            job[1] = (g + penalty(p, g, None))._data
    place = pairs[0][0]._place
    results: dict[int, Sequence[Array]] = {}
    for kind, members in multi_tensor.group_positions(kinds).items():
        found = multi_tensor.apply_to_arrays(
            _whole(rule, kind, device_rate), place, [jobs[i] for i in members]
        )
        results.update(zip(members, found, strict=True))
    return [results[i] for i in range(len(jobs))]


class Optimizer(Stateful):
    """Base class of the optimizers.

    Without a `parameter_list`, as in Paddle 1.6, it trains the parameters that the loss reaches.
    """

    # Programs subclass optimizers and schedules, so private names here avoid the likes of `_step`.

    #: Whether weight decay can wait for the rule's kernel; not if the gradient's norm is needed.
    _decays_late: ClassVar[bool] = True
    #: During a step with a scaled loss, the verdict that primitives/loss_scaling.py describes.
    _verdict: Tensor | None = None
    #: During a step without hooks, what takes back the rows that it writes in place.
    _undo: Undo | None = None
    #: In a static graph: whether the powers advance, the loss's dtype, and what runs the updates.
    _steps_powers: ClassVar[bool] = True
    _dtype: Any = None
    _update: Any = None

    def __init__(
        self,
        learning_rate: Rate,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, None, name)
        if isinstance(parameter_list, WeightDecayRegularizer) and regularization is None:
            parameter_list, regularization = None, parameter_list  # its position in Paddle 1.6
        if not isinstance(regularization, WeightDecayRegularizer | None):
            raise ArgumentTypeError(
                f"{self._class_name}: regularization must be an L1Decay or L2Decay"
            )
        if parameter_list is not None:
            self._parameter_list = self._listed(parameter_list)
            _unbuilt.warn_if_incomplete(self._class_name, self._parameter_list)
        self.regularization = regularization
        self._grad_clip = self._clip_of(grad_clip)

    def _listed(self, given: Iterable[Parameter]) -> list[Parameter]:
        """A list is kept, not copied: as in Paddle, what the caller adds to it later is trained."""
        listed: Any = given
        if not isinstance(given, list):
            listed = list(given) if isinstance(given, Iterable) else [given]
        for parameter in listed:
            if not isinstance(parameter, Parameter) and state.place is not None:
                raise ArgumentTypeError(
                    f"{self._class_name}: parameter_list must hold parameters, "
                    f"got {type(parameter).__name__}; pass layer.parameters()"
                )
        return cast(list[Parameter], listed)

    def _clip_of(self, grad_clip: Clip) -> Clip:
        if grad_clip is not None and (isinstance(grad_clip, type) or not callable(grad_clip)):
            raise ArgumentTypeError(
                f"{self._class_name}: grad_clip must be a clip such as "
                f"fluid.clip.GradientClipByGlobalNorm(1.0), got {grad_clip!r}"
            )
        return grad_clip

    def _rate_dtype(self) -> np.dtype[Any]:
        return np.result_type(np.float32, *{p._dtype for p in self._parameter_keys})

    def clear_gradients(self) -> None:
        """Set the gradients of the trainable parameters to zeros."""
        for parameter in (
            self._parameter_keys if self._parameter_list is None else self._parameter_list
        ):
            if parameter.trainable:
                parameter.clear_gradient()

    def backward(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameter_list: Parameters = None,
        no_grad_set: Iterable[Parameter | str] | None = None,
        callbacks: object = None,
    ) -> Pairs:
        """Each trainable parameter that has a gradient, with it. `loss.backward()` comes first.

        `parameter_list` counts only if the optimizer has none. In a static graph, this appends the
        backward pass, and `parameter_list` comes first.
        """
        if isinstance(loss, Variable):
            self._dtype, chosen = loss.dtype, parameter_list or self._parameter_list
            pairs = append_backward(loss, cast(Any, chosen), no_grad_set, [error_clip_callback])
            return cast(Pairs, pairs)
        if not isinstance(loss, Tensor):
            raise ArgumentTypeError(f"minimize: loss must be a Tensor, got {type(loss).__name__}")
        if self._parameter_list is not None:
            parameters = _unbuilt.completed(self._parameter_list)
        elif parameter_list is not None:
            parameters = list({id(p): p for p in self._listed(parameter_list)}.values())
        else:
            parameters = _reached(loss)
        return [(p, g) for p in parameters if p.trainable and (g := p._grad_ivar()) is not None]

    def apply_gradients(self, params_grads: Pairs) -> list[Any]:
        """Take one step with these gradients, after `grad_clip` and weight decay."""
        if state.place is None:
            return _building.apply_gradients(self, params_grads)
        return unless_overflow(self, params_grads, self._clip_and_step)

    def apply_optimize(self, loss: Any, startup_program: Any, params_grads: Pairs) -> list[Any]:
        """As `apply_gradients`. This is the one that `minimize` calls."""
        if isinstance(loss, Variable):
            with program_guard(loss.block.program, startup_program):
                return self.apply_gradients(params_grads)
        return unless_overflow(self, params_grads, self._clip_and_step)

    def minimize(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameter_list: Parameters = None,
        no_grad_set: Iterable[Parameter | str] | None = None,
        grad_clip: Clip = None,
    ) -> tuple[list[Any], Pairs]:
        """Take one step with the gradients that `loss.backward()` left.

        In a static graph, append the backward pass and the updates, and return those operators.
        """
        if isinstance(loss, Variable):
            given = {"parameter_list": parameter_list, "no_grad_set": no_grad_set}
            pairs = self.backward(loss, startup_program=startup_program, **cast(Any, given))
            clipped = pairs if (clip := self._clip_of(grad_clip)) is None else clip(pairs)
            return self.apply_optimize(loss, startup_program, params_grads=clipped), pairs
        was_recording, undo = state.recording, None
        adds = type(self).apply_optimize is not Optimizer.apply_optimize

        def step(pairs: Pairs) -> tuple[list[Any], Pairs]:
            nonlocal undo
            if (clip := self._clip_of(grad_clip)) is not None:
                pairs = clip(pairs)
            if adds:
                undo = self._before_step(pairs, True)  # what the subclass adds is part of the step
            done = self.apply_optimize(loss, startup_program=startup_program, params_grads=pairs)
            return done, pairs

        try:
            state.recording = False
            pairs = self.backward(
                loss,
                startup_program=startup_program,
                parameter_list=parameter_list,
                no_grad_set=no_grad_set,
            )
            done, pairs = unless_overflow(self, pairs, step, adds)
            state.recording = was_recording
        except BaseException:
            state.recording = was_recording
            if undo is not None:
                undo()
            raise
        return done, pairs

    def _before_step(self, pairs: Pairs, extended: bool) -> Undo:
        """What takes back a step on `pairs`. An `extended` optimizer may keep state anywhere."""
        tensors: list[Tensor] = [p for p, _ in pairs]
        dicts: list[dict[Any, Any]] = [vars(p) for p, _ in pairs if extended or p._stored_name]
        if extended:
            gather(vars(self), tensors, dicts)
            return Undo(tensors, dicts)
        if isinstance(self._learning_rate, LearningRateDecay):
            gather(vars(self._learning_rate), tensors, dicts)
        dicts += vars(self), self._accumulators, self._parameter_keys, self._latest_rates
        for table in self._accumulators.values():
            dicts.append(table)
            tensors += table.values()
        return Undo(tensors, dicts, hears_writes=True)

    def _clip_and_step(self, params_grads: Pairs) -> list[Any]:
        """The whole step, or none of it if anything is raised on the way."""
        pairs, extended, was_recording = list(params_grads), self._is_extended(), state.recording
        undo = self._before_step(pairs, extended)
        if state.journal is not None:
            state.journal.undos.append(undo)
        try:
            state.recording = False
            with profiler.span(type(self).__name__, "optimizer"):
                done: list[Any] = []
                if self._grad_clip is not None:
                    pairs = self._grad_clip(pairs)
                if extended:
                    pairs = append_regularization_ops(pairs, self.regularization)
                    done = self._create_optimization_pass(pairs)
                else:
                    self._undo = undo
                    self._apply_in_rounds(self._pairs_to_step(pairs))
                    del self._undo
            state.recording = was_recording
        except BaseException:
            state.recording = was_recording
            undo()
            raise
        return done

    def _apply_in_rounds(self, pairs: Pairs) -> None:
        rounds = _rounds(pairs)
        late = self._decays_late and len(rounds) == 1
        if not late:
            rounds = [append_regularization_ops(each, self.regularization) for each in rounds]
        for each in rounds:
            self._apply_rule(each, late)

    def _pairs_to_step(self, params_grads: Pairs) -> Pairs:
        """The pairs to step. Whatever can refuse the step does so before anything changes."""
        place, pairs = current_place("minimize"), []
        for p, g in params_grads:
            if g is None or not p.trainable:
                continue
            if p._place is not place:
                raise PlaceError(f"minimize: {p.name} is on {p._place}, but the guard on {place}")
            fits = isinstance(g, Tensor) and g._place is place
            if fits and g._shape == p._data.shape and g._dtype == p._data.dtype:
                pairs.append((p, g))
            else:
                pairs.append((p, wrap(p._fitting(g, f"the gradient of {p.name}"), place)))
        self._settle([p for p, _ in pairs])
        if state.capture is not None and self._is_extended():
            state.capture.abandon(f"uses {self._class_name}, which has hooks of its own,")
        if state.capture is None:
            self._create_global_learning_rate()
        else:
            state.capture.host_numbers(self._next_rate)
        return pairs

    # Replays

    #: A compiled step need not guard these. Each is read anew, or is in `_replayed_state`.
    _unguarded = frozenset(
        {"_learning_rate", "_latest_rates", "_rate_source", "_numbers_read", "_parameter_keys"}
        | {"_accumulators", "_accumulators_holder", "_pending_state", "_spare_state"}
    )

    def _replayed_state(self) -> list[Any]:
        """The objects that a plan of this optimizer's step relies on."""
        found: list[Any] = [self._pending_state, self._spare_state, *self._parameter_keys]
        for name, table in self._accumulators.items():
            if self._has_device_powers or not name.endswith(self._power_slots):
                found += table.values()
        return found

    def _next_rate(self) -> None:
        dicts = [vars(self), self._latest_rates]
        if isinstance(self._learning_rate, LearningRateDecay):
            gather(vars(self._learning_rate), [], dicts)
        state.journal.undos.append(Undo([], dicts))
        self._create_global_learning_rate()

    # Update rules

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        """Apply this optimizer's rule, through `_descend`."""
        raise NotImplementedError(f"{self._class_name} must define _append_optimize_op")

    @staticmethod
    def _host_numbers(step: HostStep, parameters: Sequence[Parameter], width: int) -> Numbers:
        """What `step` gives. In a recording they are inputs, which it finds before each replay."""
        if state.capture is None:
            return step(parameters)
        dtypes = [np.promote_types(p._dtype, np.float32) for p in parameters]
        rows: Numbers = state.capture.host_numbers(partial(step, parameters), dtypes, width)
        return rows

    def _rates(self, own: HostStep | None, parameters: Sequence[Parameter]) -> Numbers:
        """The rows of `own`, with each parameter's rate in place of the factor on it."""
        rate = self._on_host("rate", self._latest_rates[default_main_program()])
        _resuming.note_step(parameters)
        rows = own(parameters) if own else [[1.0]] * len(parameters)
        return [
            [rate * factor * float(p.optimize_attr["learning_rate"]), *rest]
            for p, (factor, *rest) in zip(parameters, rows, strict=True)
        ]

    def _is_decayed(self, parameter: Parameter) -> bool:
        """Weight decay makes a gradient dense."""
        return bool(parameter.regularizer or self.regularization)

    def _descend_lazily(self, rule: Rule, pairs: Pairs, decay: bool, *settings: float) -> None:
        """`_descend`, for a rule that changes nothing where the gradient is zero."""
        if sparse := {p: g for p, g in pairs if has_rows(g) and not self._is_decayed(p)}:
            self._descend(rule, [*sparse.items()], False, *settings, lazy=True)
            pairs = [pair for pair in pairs if pair[0] not in sparse]
        self._descend(rule, pairs, decay, *settings)

    def _descend(
        self,
        rule: Rule,
        pairs: Pairs,
        decay: bool,
        *settings: float,
        tensors: Sequence[Sequence[Tensor]] = (),
        slots: Sequence[str] | None = None,
        own: HostStep | None = None,
        width: int = 1,
        lazy: bool = False,
    ) -> None:
        """Step by `rule(value, grad, rate, *accumulators, *tensors, *settings, *numbers)`.

        The accumulators are those of `slots`, by default `_slots`. The rule returns the new value,
        and the first so many of them. Each of `tensors` has an item for each parameter. What
        changes from step to step comes from `own`, in rows of `width`: a factor on the rate, and
        then the `numbers`. If `lazy`, all gradients have rows, and no other row is stepped.
        """
        if not pairs:
            return
        parameters = [p for p, _ in pairs]
        place, rate = parameters[0]._place, self._latest_rates.get(default_main_program())
        rates, recorded = None, state.capture is not None
        if recorded:
            rows = self._host_numbers(partial(self._rates, own), parameters, width)
        else:
            rows = own(parameters) if own else [[1.0]] * len(pairs)
            if isinstance(rate, Tensor):
                rates, rate = multi_tensor.each(wrap(rate._value_on(place), place), parameters), 1.0
        held = self._columns(self._slots if slots is None else slots, parameters)
        stepped: list[Sequence[Tensor]] = [parameters, *held]
        grads = [g for _, g in pairs]
        if lazy:
            stepped, grads = _rows.touched(stepped, grads, self._undo)
        values, *columns = *stepped, *tensors
        if (verdict := self._verdict) is not None:
            rule = loss_scaling.skipping(rule)
        jobs = []
        for i, p in enumerate(parameters):
            row = rows[i]
            scaled = row[0] if recorded else rate * row[0] * float(p.optimize_attr["learning_rate"])
            job = [values[i]._data, grads[i]._data, scaled]
            for column in columns:
                job.append(column[i]._data)
            job += settings
            if own:
                job += row[1:]
            if verdict is not None:
                job.append(verdict._data)
            if rates is not None:
                job.append(rates[i]._data)
            jobs.append(job)

        if decay and (self.regularization or [p for p in parameters if p.regularizer]):
            results = _penalized(rule, pairs, self.regularization, jobs, rates is not None)
        else:
            results = multi_tensor.apply_to_arrays(
                _whole(rule, None, rates is not None), place, jobs
            )
        for k, column in enumerate(stepped[: len(results[0])]):
            for i, tensor in enumerate(column):
                tensor._assign(results[i][k])
        _resuming.note_step(parameters)

    # Paddle's hooks for subclasses. One that overrides any is stepped a parameter at a time.

    def _is_extended(self) -> bool:
        kind = type(self)
        return not (
            kind._append_optimize_op is Optimizer._append_optimize_op
            and kind._create_accumulators is Optimizer._create_accumulators
            and kind._create_optimization_pass is Optimizer._create_optimization_pass
            and kind._create_param_lr is Optimizer._create_param_lr
            and kind._finish_update is Optimizer._finish_update
        )

    def _create_optimization_pass(self, parameters_and_grads: Pairs) -> list[Any]:
        if state.place is None:
            return _building.optimization_pass(self, parameters_and_grads)
        pairs, block = (
            self._pairs_to_step(parameters_and_grads),
            default_main_program().global_block(),
        )
        self._keys_of(parameters := [p for p, _ in pairs])
        self._create_accumulators(block, parameters)
        for pair in pairs:
            self._append_optimize_op(block, pair)
        self._finish_update(block, pairs)
        return []

    def _append_optimize_op(self, block: Any, param_and_grad: tuple[Parameter, Tensor]) -> Any:
        if state.place is None:
            own_rate = type(self)._create_param_lr is not Optimizer._create_param_lr
            return _building.append_update(self, block, param_and_grad, own_rate)
        parameter, program = param_and_grad[0], default_main_program()
        own = self._single("_create_param_lr's result", self._create_param_lr(param_and_grad))
        shared, attributes = self._latest_rates[program], parameter.optimize_attr
        self._latest_rates[program], parameter.optimize_attr = own, {"learning_rate": 1.0}
        try:
            self._apply_rule([param_and_grad], False)
        finally:
            self._latest_rates[program], parameter.optimize_attr = shared, attributes
        return None

    def _create_param_lr(self, param_and_grad: tuple[Parameter, Tensor]) -> Tensor:
        if state.place is None:
            return cast(Tensor, _building.parameter_rate(self, param_and_grad[0]))
        rate = cast(Tensor, self._global_learning_rate())
        share = float(param_and_grad[0].optimize_attr["learning_rate"])
        return rate if share == 1 else P.multiply(rate, share)

    def _finish_update(self, block: Any, parameters_and_grads: Pairs) -> None:
        """Called once every parameter has taken its step."""


def _rounds(pairs: Pairs) -> list[Pairs]:
    """Groups without repeats. As in Paddle, a parameter takes a step each time it is listed."""
    if len(dict(pairs)) == len(pairs):
        return [pairs]
    rounds: dict[int, Pairs] = defaultdict(list)
    seen: Counter[int] = Counter()
    for p, g in pairs:
        rounds[seen[id(p)]].append((p, g))
        seen[id(p)] += 1
    return list(rounds.values())


def _reached(loss: Tensor) -> list[Parameter]:
    """The parameters that `loss` was computed from, on any rank, oldest first."""
    root = loss._any_node()
    found = [p for p in tape.sources(root) if isinstance(p, Parameter)] if root else []
    found += take_used_elsewhere()
    if not found:
        warnings.warn(
            "minimize did nothing: the optimizer has no parameter_list, and the loss reaches "
            "no parameter",
            stacklevel=4,
        )
    return sorted(found, key=lambda p: cast(tape.Node, p._any_node()).time)
