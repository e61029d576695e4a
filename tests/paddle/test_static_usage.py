"""What public static-graph programs use is there, but for the parts that are left out."""

import csv
from pathlib import Path

from gpugraph import fluid
from gpugraph.cli._check import _findings
from gpugraph.fluid import _namespace
from gpugraph.porting.modules import lookup
from gpugraph.porting.uses import Use

with Path(__file__).with_name("static_usage.tsv").open() as file:
    USAGE = list(csv.DictReader((line for line in file if line[0] != "#"), delimiter="\t"))

LEFT_OUT = {
    "fluid.contrib.slim.quantization.PostTrainingQuantization",
    "fluid.incubate.fleet.parameter_server.distribute_transpiler.fleet",
    "fluid.load_op_library",
}


def owners(folder):
    """For each kind in the table, the objects that it stands for."""
    x, core, optimizers = fluid.data("x", [None, 1]), fluid.core, fluid.optimizer
    y, program = fluid.layers.fc(x, 1), fluid.default_main_program()
    executor, block = fluid.Executor(fluid.CPUPlace()), program.global_block()
    executor.run(fluid.default_startup_program())
    fluid.io.save_inference_model(folder, ["x"], [y], executor)
    config = core.AnalysisConfig(folder)
    predictor, sgd = core.create_paddle_predictor(config), optimizers.SGD(0.1)
    return {
        "AnalysisConfig": [config],
        "Block": [block],
        "BuildStrategy": [fluid.BuildStrategy()],
        "CompiledProgram": [fluid.CompiledProgram(program)],
        "DataFeeder": [fluid.DataFeeder([x], fluid.CPUPlace())],
        "Dataset": [fluid.DatasetFactory().create_dataset()],
        "EMA/ModelAverage": [optimizers.ExponentialMovingAverage()],
        "ExecutionStrategy": [fluid.ExecutionStrategy()],
        "Executor": [executor],
        "LoDTensor": [fluid.LoDTensor()],
        "Operator": [block.ops[0]],
        "Optimizer": [sgd, optimizers.RecomputeOptimizer(sgd), fluid.contrib.decorate(sgd)],
        "PaddleTensor": [core.PaddleTensor(), core.PaddleTensor().data],
        "Predictor": [predictor, predictor.get_input_tensor("x")],
        "Program": [program],
        "ProgramDesc": [program.desc],
        "Reader": [
            fluid.io.DataLoader.from_generator([x], 1, iterable=False),
            fluid.io.PyReader([x], 1),
            fluid.layers.py_reader(1, [[-1, 1]], ["float32"]),
        ],
        "Scope": [fluid.global_scope()],
        "ScopeVariable": [fluid.global_scope().var("any")],
        "StaticRNN/DynamicRNN": [fluid.layers.StaticRNN(), fluid.layers.DynamicRNN()],
        "VarDesc": [x.desc],
        "Variable": program.all_parameters(),
    }


def problems(row, objects):
    name, keywords = row["name"], tuple(row["keywords"].strip("-").split())
    kind, _, member = name.partition("::")
    if not member:
        path = name if name.startswith("paddle.") else f"paddle.{name}"
        use = Use(1, name[3:], operator=True) if name[:3] == "op:" else Use(1, path, keywords)
        return list(_findings(use))
    found = [getattr(x, member) for x in objects[kind] if hasattr(x, member)]
    if not found:
        return ["it is missing"]
    return [word for word in keywords if not any(_namespace.takes(f, word) for f in found)]


def test_what_three_programs_use_is_there(tmp_path):
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        objects = owners(str(tmp_path))
        lacking = {row["name"]: found for row in USAGE if (found := problems(row, objects))}
    assert lacking.keys() == LEFT_OUT, lacking
    assert all(_namespace.reason_for(lookup(f"paddle.{name}")) for name in LEFT_OUT)
