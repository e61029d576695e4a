"""Show the format, tensors and operators of a checkpoint, weight folder or inference model."""

from __future__ import annotations

import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gpugraph.cli._drawing import RED, Mark, dot_source
from gpugraph.cli._paths import Source, merged_file
from gpugraph.cli._pictures import Picture
from gpugraph.cli._terminal import progress, say, table
from gpugraph.core.display import counted
from gpugraph.core.dtypes import VAR_TYPES
from gpugraph.errors import ArgumentError, MissingFileError, UnsupportedOperatorError
from gpugraph.formats.archives import located
from gpugraph.formats.files import listed, printable
from gpugraph.formats.paddle import importers
from gpugraph.formats.paddle.description import Description, Implied, nested
from gpugraph.formats.v2 import merged
from gpugraph.formats.v2.translation import translate
from gpugraph.formats.v2.translation import unsupported as unsupported_in
from gpugraph.formats.weights.loading import completed, describe
from gpugraph.formats.weights.streams import TensorInfo
from gpugraph.graph.program import Op, Var

EXAMPLES = """\
gpugraph inspect epoch_9.pdparams
gpugraph inspect det_infer.tar --all
gpugraph inspect exported/ --json
gpugraph inspect exported/ --graph model.svg
"""

Facts = dict[str, Any]
#: Gives a program to draw, and those of its operators that cannot run, with any reason.
Graph = Callable[[], tuple[Description, dict[Op, str]]]

_FEW = 10
_NO_PROGRAM = Description("", 0, [], {}, [], [])
_DTYPE_NAMES = {number: dtype.name for dtype, number in VAR_TYPES.items()}


def _variable(name: str, variables: Mapping[str, Var]) -> Facts:
    var = variables.get(name)
    if var is None:
        return {"name": name, "dtype": None, "shape": None}
    facts = {"name": name, "dtype": _DTYPE_NAMES.get(var.dtype), "shape": list(var.shape)}
    return facts | ({"lod_level": var.lod_level} if var.lod_level else {})


def _tensor_facts(tensors: Mapping[str, TensorInfo]) -> Facts:
    return {
        "values": sum(math.prod(info.shape) for info in tensors.values()),
        "tensors": [
            {"name": name, "dtype": info.type_name, "shape": list(info.shape)}
            | ({"lod": [list(map(int, level)) for level in info.lod]} if info.lod else {})
            for name, info in tensors.items()
        ],
    }


def _program_facts(description: Description, unsupported: list[str]) -> Facts:
    version = description.version
    types = [op.type for op in nested(description.ops) if not isinstance(op, Implied)]
    return {
        "paddle_version": f"{version // 10**6}.{version // 1000 % 1000}.{version % 1000}"
        if version >= 10**6
        else None,
        "inputs": [_variable(name, description.vars) for name in description.feeds],
        "outputs": [_variable(name, description.vars) for name in description.fetches],
        "operators": dict(Counter(types).most_common()),
        "unsupported_operators": unsupported,
    }


def _layer_graph(model: Any) -> tuple[Description, dict[Op, str]]:
    """A v2 model that cannot be translated, with an operator for each layer."""
    lacking = {}
    for layer in model.layers:
        if layer.type != "data":
            inputs = {"X": [given.input_layer_name for given in layer.inputs]}
            lacking[Op(layer.type, inputs, {"Out": [layer.name]})] = unsupported_in([layer])
    feeds = [layer.name for layer in model.layers if layer.type == "data"]
    graph = Description("", 0, list(lacking), {}, feeds, list(model.output_layer_names))
    return graph, {op: ", ".join(parts) for op, parts in lacking.items() if parts}


def _merged_facts(file: Path) -> tuple[Facts, Graph]:
    """Paddle v2 has layers where later files have operators."""
    model, arrays = merged.read(file)
    layers = {"operators": dict(Counter(layer.type for layer in model.layers).most_common())}
    try:
        description = translate(model, arrays, file)[0]
    except UnsupportedOperatorError as error:
        lacking = [printable(part) for part in error.missing]
        return _program_facts(_NO_PROGRAM, lacking) | layers, lambda: _layer_graph(model)
    return _program_facts(description, []) | layers, lambda: (description, {})


def _facts(source: Source) -> tuple[Facts, Graph | None]:
    with located(completed(source.path)) as found:
        if files := source.model_files(found):
            description, runnable = files.description, files.runnable
            program = _program_facts(description, importers.unsupported(runnable))
            try:
                tensors = files.tensors()
            except MissingFileError:
                if found != files.model or source.params_filename:
                    raise
                warnings.warn(f"the parameters of {found} are missing", stacklevel=1)
                tensors = {}
            facts = {"format": description.format, **program, **_tensor_facts(tensors)}
            return facts, lambda: (runnable, importers.refused(runnable))
        file = merged_file(found)
        name, tensors = describe(file or found)
        program, graph = _merged_facts(file) if file else (_program_facts(_NO_PROGRAM, []), None)
        return {"format": name, **program, **_tensor_facts(tensors)}, graph


def _draw(path: str, graph: Graph | None, picture: Picture) -> None:
    if graph is None:
        raise ArgumentError(f"{path} holds only weights, so --graph has no program to draw")
    description, refused = graph()
    marks = {op: Mark(RED, f"unsupported: {why}".removesuffix(": ")) for op, why in refused.items()}
    with picture.saving(dot_source(description, path, marks)):
        pass


def _show_variables(title: str, variables: list[Facts]) -> None:
    columns = 4 if any("lod_level" in v for v in variables) else 3
    rows = ((v["name"], v["dtype"], v["shape"], v.get("lod_level", 0)) for v in variables)
    table((title, "Type", "Shape", "LoD levels")[:columns], (row[:columns] for row in rows))


def _show(facts: Facts, everything: bool) -> None:
    operators, tensors = facts["operators"], facts["tensors"]
    version = f", written by Paddle {facts['paddle_version']}" if facts["paddle_version"] else ""
    say(f"{facts['path']}: {facts['format']}{version}")
    _show_variables("Input", facts["inputs"])
    _show_variables("Output", facts["outputs"])
    # Of a model, people want the inputs and outputs; of weights, how they are named.
    shown = tensors if everything else [] if operators else tensors[:_FEW]
    table(
        ("Tensor", "Type", "Shape", "Values"),
        ((t["name"], t["dtype"], t["shape"], math.prod(t["shape"])) for t in shown),
    )
    if shown and (more := len(tensors) - len(shown)):
        say(f"and {more} more; --all lists them")
    if everything:
        table(("Operator", "Uses"), operators.items())
    elif operators:
        say()
        say(f"Operators: {listed((f'{n} {name}' for name, n in operators.items()), 5)}")
        say("--all lists every operator and tensor")
    table(("Unsupported operator",), ((name,) for name in facts["unsupported_operators"]))
    totals = f"{counted(len(tensors), 'tensor')} with {counted(facts['values'], 'value')}"
    if operators:
        lacking = len(facts["unsupported_operators"])
        verdict = f"{lacking} unsupported" if lacking else "all supported"
        totals += f"; {counted(len(operators), 'kind')} of operator, {verdict}"
    say()
    say(totals)


def run(source: Source, as_json: bool, graph_path: str | None, everything: bool) -> int:
    picture = None if graph_path is None else Picture(graph_path, source.path)
    with progress(2 if picture else 1) as step:
        step("Reading")
        found, graph = _facts(source)
        if picture:
            step("Drawing")
            _draw(source.path, graph, picture)
    facts = {"path": source.path, **found}
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        _show(facts, everything)
        if picture:
            say(f"Wrote {picture.path}")
    return 0
