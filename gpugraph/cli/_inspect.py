"""Show the format, tensors and operators of a checkpoint, weight folder or inference model."""

from __future__ import annotations

import json
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpugraph.cli._paths import Source, merged_file
from gpugraph.cli._terminal import counted, progress, say, table
from gpugraph.core.dtypes import VAR_TYPES
from gpugraph.errors import MissingFileError, UnsupportedOperatorError
from gpugraph.formats import importers
from gpugraph.formats.archives import located
from gpugraph.formats.description import Description, Implied, nested
from gpugraph.formats.streams import TensorInfo
from gpugraph.formats.v2 import merged
from gpugraph.formats.v2.translation import translate
from gpugraph.formats.weights import completed, describe
from gpugraph.graph.program import Var

EXAMPLES = """\
gpugraph inspect epoch_9.pdparams
gpugraph inspect det_infer.tar
gpugraph inspect exported/ --json
"""

Facts = dict[str, Any]

_NO_PROGRAM = Description("", 0, [], {}, [], [])
_DTYPE_NAMES = {number: dtype.name for dtype, number in VAR_TYPES.items()}


def _variable(name: str, variables: Mapping[str, Var]) -> Facts:
    var = variables.get(name)
    if var is None:
        return {"name": name, "dtype": None, "shape": None}
    return {"name": name, "dtype": _DTYPE_NAMES.get(var.dtype), "shape": list(var.shape)}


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


def _merged_facts(file: Path) -> Facts:
    """Paddle v2 has layers where later files have operators."""
    model, arrays = merged.read(file)
    try:
        facts = _program_facts(translate(model, arrays, file)[0], [])
    except UnsupportedOperatorError as error:
        facts = _program_facts(_NO_PROGRAM, str(error).partition("cannot run: ")[2].split(", "))
    return facts | {"operators": dict(Counter(layer.type for layer in model.layers).most_common())}


def _facts(source: Source) -> Facts:
    with located(completed(source.path)) as found:
        if files := source.model_files(found):
            description = files.description
            program = _program_facts(description, importers.unsupported(files.runnable))
            try:
                tensors = files.tensors()
            except MissingFileError:
                if found != files.model or source.params_filename:
                    raise
                warnings.warn(f"the parameters of {found} are missing", stacklevel=1)
                tensors = {}
            return {"format": description.format, **program, **_tensor_facts(tensors)}
        file = merged_file(found)
        name, tensors = describe(file or found)
        program = _merged_facts(file) if file else _program_facts(_NO_PROGRAM, [])
        return {"format": name, **program, **_tensor_facts(tensors)}


def _show(facts: Facts) -> None:
    operators, tensors = facts["operators"], facts["tensors"]
    version = f", written by Paddle {facts['paddle_version']}" if facts["paddle_version"] else ""
    say(f"{facts['path']}: {facts['format']}{version}")
    for title, key in (("Input", "inputs"), ("Output", "outputs")):
        table((title, "Type", "Shape"), ((v["name"], v["dtype"], v["shape"]) for v in facts[key]))
    table(
        ("Tensor", "Type", "Shape", "Values"),
        ((t["name"], t["dtype"], t["shape"], math.prod(t["shape"])) for t in tensors),
    )
    table(("Operator", "Uses"), operators.items())
    table(("Unsupported operator",), ((name,) for name in facts["unsupported_operators"]))
    totals = f"{counted(len(tensors), 'tensor')} with {counted(facts['values'], 'value')}"
    if operators:
        lacking = len(facts["unsupported_operators"])
        verdict = f"{lacking} unsupported" if lacking else "all supported"
        totals += f"; {counted(len(operators), 'kind')} of operator, {verdict}"
    say()
    say(totals)


def run(source: Source, as_json: bool) -> int:
    with progress(1) as step:
        step("Reading")
        facts = {"path": source.path, **_facts(source)}
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        _show(facts)
    return 0
