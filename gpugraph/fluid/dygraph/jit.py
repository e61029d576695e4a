"""Tracing a Layer into a Program, saving it for inference, and loading it back as a Layer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from gpugraph.core.modes import current_place, state, switched
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Parameter, new_parameter, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.dygraph._tracing import Trace, for_inference, numbered, picked, record
from gpugraph.fluid.dygraph.dygraph_to_static._translation import Call
from gpugraph.fluid.dygraph.dygraph_to_static.program_translator import (
    ProgramTranslator,
    declarative,
    dygraph_to_static_func,
)
from gpugraph.fluid.dygraph.layers import Layer, _home
from gpugraph.fluid.executor import Executor
from gpugraph.formats.files import PathLike, as_path
from gpugraph.formats.paddle.programs import load_program
from gpugraph.graph.program import Program, arrays_on_place, on_place, one_or_list
from gpugraph.static.freezing import freeze

__all__ = [
    "ProgramTranslator",
    "TracedLayer",
    "TranslatedLayer",
    "declarative",
    "dygraph_to_static_func",
    "load",
    "save",
    "trace",
]


def trace(
    layer: Layer,
    inputs: Any,
    feed_names: Sequence[str] | None = None,
    fetch_names: Sequence[str] | None = None,
) -> tuple[Any, Program]:
    """Run `layer(*inputs)`, and return its outputs with a Program that repeats its operators.

    The tensors in `inputs` and in the outputs, at any depth of lists, tuples and dicts, become the
    feeds and fetches. The program keeps the weights as they are now. Python's own control flow is
    not recorded: a TraceWarning names each line that may not hold for other inputs.
    """
    outputs, program, _ = record(layer, inputs, lambda *_: (feed_names, fetch_names))
    return outputs, program


class TracedLayer:
    """A trace that follows its layer's parameters as they change. Make one with `trace`."""

    def __init__(self, traced: Trace) -> None:
        self._program, self._parameters = traced.program, traced.parameters
        self._executor = Executor(current_place("TracedLayer"))

    @staticmethod
    def trace(layer: Layer, inputs: Any) -> tuple[Any, TracedLayer]:
        """Run `layer(*inputs)`, and return its outputs with a TracedLayer."""
        traced = record(layer, inputs, numbered)
        return traced.outputs, TracedLayer(traced)

    @property
    def program(self) -> Program:
        """The program, with the parameters as they are now."""
        old = self._program
        changed = {
            name: wrap(parameter._value_on(parameter._place), parameter._place)
            for name, parameter in self._parameters.items()
            if parameter._data is not old._weights[name]._data
        }
        if changed:
            self._program = old._with_weights(changed)
        return self._program

    def set_strategy(self, build_strategy: Any = None, exec_strategy: Any = None) -> None:
        """Does nothing; `gpugraph.compile(traced.program)` is the way to run faster."""

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Run on a list of tensors or arrays, and return a list of NumPy arrays."""
        if not isinstance(inputs, list | tuple):
            raise ArgumentTypeError(f"inputs must be a list, got {type(inputs).__name__}")
        program = self.program
        feed = dict(zip(program.feed_names, program._in_feed_order(inputs), strict=True))
        return self._executor.run(program, feed, program.fetch_names)

    def save_inference_model(
        self,
        dirname: PathLike,
        feed: Sequence[int] | None = None,
        fetch: Sequence[int] | None = None,
    ) -> None:
        """Write `__model__` and a file per weight, with batch norm and dropout in test mode.

        `feed` and `fetch` pick inputs and outputs by position.
        """
        whole = self.program
        feeds = picked("feed", whole.feed_names, feed)
        program = for_inference(whole, feeds, picked("fetch", whole.fetch_names, fetch))
        needed = program.global_block().vars
        if missing := [n for n in whole.feed_names if n in needed and n not in feeds]:
            raise ArgumentError(f"feed leaves out {missing}, which the fetches need")
        from gpugraph.formats.paddle import exporters, layouts

        layouts.save_separately(exporters.export(program), as_path(dirname))


def _place_of(layer: Layer) -> Place:
    return state.place or _home(layer) or CPUPlace()


def _is_declarative(layer: Layer) -> bool:
    """Whether a method of it or of a sublayer is, and conversion is enabled."""
    kinds = {kind for x in (layer, *layer.sublayers()) for kind in type(x).__mro__}
    methods = (method for kind in kinds for method in vars(kind).values())
    is_decorated = any(hasattr(method, "_is_declarative") for method in methods)
    return is_decorated and ProgramTranslator().enable_declarative


def _converted(layer: Layer, inputs: Any) -> Trace:
    arguments = inputs if isinstance(inputs, list | tuple) else [inputs]
    built = Call(layer, arguments, {}).for_inference()
    block, fetches = built.main.global_block(), [f"fetch_{i}" for i in range(len(built.fetches))]
    with block.building():
        for name, x in zip(fetches, built.fetches, strict=True):
            block.write(block.create_var(name=name), x)
    feeds = [x.name for x in built.feeds]
    program = freeze(built.main._set_for_test(), feeds, fetches, built.scope())
    return Trace(
        None, program, {n: p for n, p in built.captured.items() if isinstance(p, Parameter)}
    )


def save(layer: Layer, folder: PathLike, input_spec: Any) -> None:
    """Trace `layer` in eval mode on the example tensors or arrays of `input_spec`, and save it.

    The folder gets `__model__`, `__variables__` and `__variables.info__`. `load` runs it, and
    `load_dygraph` reads the layer's whole state from it. A layer with a `declarative` method is
    converted instead of traced.
    """
    if not isinstance(layer, Layer):
        raise ArgumentTypeError(f"jit.save: layer must be a Layer, got {type(layer).__name__}")
    if input_spec is None:
        raise ArgumentError("jit.save: input_spec must hold an example of each input")
    target, place = as_path(folder), _place_of(layer)

    with switched(place=place, inference=True, recording=False):
        inputs = arrays_on_place(input_spec, place)
        traced = (
            _converted(layer, inputs) if _is_declarative(layer) else record(layer, inputs, numbered)
        )
    from gpugraph.formats.paddle import exporters, layouts

    exported = exporters.export(traced.program)
    variables = {id(p): name for name, p in traced.parameters.items() if name in exported.arrays}
    info: dict[str, dict[str, Any]] = {name: {"stop_gradient": True} for name in exported.arrays}
    extra = {}
    for key, parameter in layer.state_dict().items():
        # A parameter that the trace did not use, or that has a second key, is stored all the same.
        name = variables.pop(id(parameter), None)
        if name is None:
            name = parameter.name
            while name in info or name in exported.description.vars:
                name += "_"
            extra[name] = parameter._host()
        info[name] = {
            "structured_name": key,
            "stop_gradient": parameter.stop_gradient,
            "trainable": parameter.trainable,
        }
    layouts.save_for_jit(exported.with_stored(extra), target, info)


#: The slots of what a model measures and does not learn.
_STATISTICS = re.compile("Mean|Variance|Batch(Size|Sum|SquareSum)|InScale")


class TranslatedLayer(Layer):
    """A loaded program as a Layer, which can be trained. Its parameters go by variable name.

    Batch norms and dropout stay as they were saved, in inference mode.
    """

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        place = state.place or CPUPlace()
        slots = [slot for op in program.ops for slot in op.inputs.items()]
        fixed = {name for slot, names in slots if _STATISTICS.fullmatch(slot) for name in names}
        for name, weight in program._weights.items():
            trainable = weight._dtype.kind == "f" and name not in fixed
            parameter = new_parameter(
                on_place(weight, place),
                name,
                trainable=trainable,
                optimize_attr={"learning_rate": 1.0},
                regularizer=None,
                do_model_average=False,
            )
            parameter.stop_gradient = not trainable
            self.add_parameter(name, parameter)
        vars(self)["_gpugraph_training"] = False

    def forward(self, *inputs: Any) -> Any:
        program, place = self._program, _place_of(self)
        feeds = [on_place(value, place) for value in program._in_feed_order(inputs)]
        program._check_feeds([(x._shape, x._dtype) for x in feeds])
        weights = {}
        for name, parameter in self._parameters.items():
            assert isinstance(parameter, Parameter)
            parameter._note_read()  # so that a compiled form notices a change
            weights[name] = parameter if parameter._place is place else parameter._value_on(place)
        return one_or_list(program._run(place, feeds, weights))


def load(folder: PathLike) -> TranslatedLayer:
    """Load what `save` wrote, or any other inference model, as a Layer."""
    return TranslatedLayer(load_program(folder))
