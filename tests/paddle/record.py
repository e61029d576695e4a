"""Records what real Paddle 1.8.5 does, for the tests to compare with.

Run it from the repository's root, with a Python 3.7 that has paddlepaddle==1.8.5:

    python -m tests.paddle.record [--to FOLDER] [NAME ...]

A name is a module of `tests/operators/samples` or `tests/paddle/scenarios`. Without names it
records them all, and Paddle's declarations too.
"""

import argparse
import inspect
import json
import os
import re
import sys
from pathlib import Path

import numpy as np

from tests.operators import building
from tests.operators.samples import FAMILIES
from tests.paddle import networks
from tests.paddle.scenarios import TOPICS, run

RECORDED = Path(__file__).parent / "recorded"
#: The one recording that ships.
CORE_OPS = Path(__file__).parents[2] / "gpugraph" / "fluid" / "_core_ops.json"


def run_samples(fluid, samples):
    found = {}
    for sample in samples:
        with fluid.dygraph.guard(fluid.CPUPlace()):
            for name, array in sample.results(fluid).items():
                found[sample.name + "/" + name] = array
    return found


def run_training(fluid):
    found = {}
    for optimizer in networks.optimizers(fluid):
        with fluid.dygraph.guard(fluid.CPUPlace()):
            for name, array in networks.train(fluid, optimizer).items():
                found[optimizer + "/" + name] = array
    return found


def run_scenarios(paddle, scenarios):
    found = {}
    for scenario in scenarios:
        with paddle.fluid.dygraph.guard(paddle.fluid.CPUPlace()):
            for name, array in run(scenario, paddle).items():
                found[scenario.__name__ + "/" + name] = array
    return found


def operator_declarations(fluid):
    """Each forward operator's slots and attributes, with the defaults that are plain data."""
    holder = fluid.framework.OpProtoHolder.instance()
    framework_attributes = holder.generated_op_attr_names()
    declared = {}
    for name, proto in sorted(holder.op_proto_map.items()):
        defaults = fluid.core.get_op_attrs_default_value(name.encode())
        attributes = [a.name for a in proto.attrs if a.name not in framework_attributes]
        declared[name] = {
            "inputs": {slot.name: slot.duplicable for slot in proto.inputs},
            "outputs": {slot.name: slot.duplicable for slot in proto.outputs},
            "attributes": {attribute: defaults.get(attribute) for attribute in attributes},
        }
    return declared


def core_functions(fluid):
    """For each function of `core.ops`, the slots of its arguments and of its results."""
    protos = fluid.framework.OpProtoHolder.instance().op_proto_map
    # The functions take the slots that are not optional, and these.
    also = {
        "assign": "X",
        "gru_unit": "Bias",
        "label_smooth": "PriorDist",
        "layer_norm": "Scale Bias",
    }
    given = {
        "accuracy": "Correct Total",
        "adam": "ParamOut Moment1Out Moment2Out Beta1PowOut Beta2PowOut",
        "batch_norm": "MeanOut VarianceOut",
        "fill_constant": "Out",
        "matmul": "Out",
        "momentum": "ParamOut VelocityOut",
        "sgd": "ParamOut",
    }
    found = {}
    for name in sorted(set(dir(fluid.core.ops)) & set(protos)):
        outputs = [slot for slot in protos[name].outputs if not slot.dispensable]
        slots = [slot.name for slot in protos[name].inputs if not slot.dispensable]
        slots += also.get(name, "").split()
        slots += [">" + slot for slot in given.get(name, "").split()]
        slots += ["#" + slot.name for slot in outputs if slot.duplicable]
        assert len(slots) == len(re.findall(r"arg\d", getattr(fluid.core.ops, name).__doc__)), name
        found[name] = [" ".join(slots), " ".join(slot.name for slot in outputs)]
    return found


def signature(function):
    """The names of the parameters, with those defaults that are plain data."""
    plain = (bool, int, float, str, type(None))
    return [
        [p.name, p.default] if type(p.default) in plain else [p.name]
        for p in inspect.signature(function).parameters.values()
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]


def signatures(fluid):
    modules = ("layers", "dygraph", "optimizer", "initializer", "regularizer")
    return {
        module + "." + name: signature(getattr(getattr(fluid, module), name))
        for module in modules
        for name in sorted(set(getattr(fluid, module).__all__))
        if callable(getattr(getattr(fluid, module), name)) and name != "BackwardStrategy"
    }


def exported_names():
    """The `__all__` of each module that `import paddle` loads, outside the experimental ones."""
    skipped = ("complex", "contrib", "distributed", "dygraph_to_static", "incubate", "transpiler")
    return {
        name: sorted({word for entry in module.__all__ for word in entry.split(", ")})
        for name, module in sorted(sys.modules.items())
        if name.startswith("paddle.") and not set(name.split(".")) & set(skipped)
        if getattr(module, "__all__", None)
    }


def write_json(path, entries):
    lines = [json.dumps(key) + ": " + json.dumps(value) for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder, names):
    os.environ["OMP_NUM_THREADS"] = "1"  # the threads of Paddle's density_prior_box race
    import paddle
    from paddle import fluid

    for name in names or [*FAMILIES, *TOPICS]:
        if name in FAMILIES:
            found = run_samples(fluid, FAMILIES[name])
        else:
            found = run_scenarios(paddle, TOPICS[name])
        np.savez_compressed(str(folder / (name + ".npz")), **found)
    if not names or set(names) & set(FAMILIES):
        samples = [sample for family in FAMILIES.values() for sample in family]
        write_json(folder / "built.json", building.descriptions(fluid, samples))
    if names:
        return
    np.savez_compressed(str(folder / "training.npz"), **run_training(fluid))
    with fluid.dygraph.guard(fluid.CPUPlace()):
        write_json(folder / "layers.json", networks.describe(networks.zoo(fluid)))
    write_json(folder / "operators.json", operator_declarations(fluid))
    write_json(CORE_OPS if folder == RECORDED else folder / CORE_OPS.name, core_functions(fluid))
    write_json(folder / "names.json", exported_names())
    write_json(folder / "signatures.json", signatures(fluid))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--to", type=Path, default=RECORDED)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    main(arguments.to, arguments.names)
