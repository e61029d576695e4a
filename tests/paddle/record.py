"""Records what real Paddle 1.8.5 does, for the tests to compare with.

Run it from the repository's root, with a Python 3.7 that has paddlepaddle==1.8.5:

    python -m tests.paddle.record [FOLDER]
"""

import inspect
import json
import sys
from pathlib import Path

import numpy as np

from tests.operators.samples import FAMILIES
from tests.paddle import scenarios

RECORDED = Path(__file__).parent / "recorded"


def run_samples(fluid, samples):
    found = {}
    for sample in samples:
        with fluid.dygraph.guard(fluid.CPUPlace()):
            for name, array in sample.results(fluid).items():
                found[sample.name + "/" + name] = array
    return found


def run_training(fluid):
    found = {}
    for optimizer in scenarios.optimizers(fluid):
        with fluid.dygraph.guard(fluid.CPUPlace()):
            for name, array in scenarios.train(fluid, optimizer).items():
                found[optimizer + "/" + name] = array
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


def write_json(path, entries):
    lines = [json.dumps(key) + ": " + json.dumps(value) for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    from paddle import fluid

    for family, samples in FAMILIES.items():
        np.savez_compressed(str(folder / (family + ".npz")), **run_samples(fluid, samples))
    np.savez_compressed(str(folder / "training.npz"), **run_training(fluid))
    with fluid.dygraph.guard(fluid.CPUPlace()):
        write_json(folder / "layers.json", scenarios.describe(scenarios.zoo(fluid)))
    write_json(folder / "operators.json", operator_declarations(fluid))
    write_json(folder / "signatures.json", signatures(fluid))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else RECORDED)
