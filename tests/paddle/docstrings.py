"""Runs the examples in Paddle 1.8.5's docstrings, on it or on gpugraph. Python 3.7 syntax.

    python docstrings.py MODE collect FILE           with real Paddle: the examples that it runs
    gpugraph run docstrings.py MODE repeat FILE OUT  what those give here

An example's results are the tensors and arrays that it prints or leaves in a variable. Its random
parameters are seeded.

In the mode `eager` it runs in a guard, with seeded tensors for its placeholders, and an Executor
hands back what it is asked to fetch. In the mode `static` it runs as it is, and what it fetches
counts too. If it only builds a program, that is run on seeded feeds, for all its variables.
"""

import inspect
import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import textwrap

import numpy as np
import paddle
from paddle import fluid

EAGER_MODULES = "layers dygraph optimizer io"
STATIC_MODULES = (
    "layers optimizer io backward clip compiler data_feeder executor framework initializer input "
    "lod_tensor metrics nets parallel_executor param_attr regularizer unique_name"
)
BATCH = 2
#: A placeholder with more elements gets a smaller batch.
LARGEST = 10**6
#: A directive, and the lines after it that are indented further.
BLOCK = re.compile(r"^( *)\.\. *code-block:: *python *\n((?:\1 +.*\n|[ \t]*\n)+)", re.MULTILINE)


def documented(modules):
    yield "Variable", fluid.Variable
    for module in modules:
        for name in sorted(set(getattr(fluid, module).__all__) & set(dir(getattr(fluid, module)))):
            yield module + "." + name, getattr(getattr(fluid, module), name)


def examples(modules):
    found = {}
    for path, owner in documented(modules):
        members = inspect.getmembers(owner) if inspect.isclass(owner) else []
        for name, member in [("", owner), *members]:
            text = "" if name.startswith("_") else getattr(member, "__doc__", None) or ""
            for i, (_, code) in enumerate(BLOCK.findall(text.expandtabs() + "\n")):
                # Inherited methods and aliases would repeat an example.
                found.setdefault(textwrap.dedent(code), f"{path}.{name}".rstrip(".") + f" {i}")
    return {name: code for code, name in found.items()}


def seeded(name, shape, dtype):
    shape = [BATCH if n is None or n < 0 else n for n in shape]
    if np.prod(shape) > LARGEST:
        shape[0] = min(shape[0], BATCH)
    random = np.random.RandomState(len(name) + sum(name.encode()))
    dtype = fluid.data_feeder.convert_dtype(dtype)
    is_float = dtype.startswith("float")
    values = random.uniform(0.1, 0.9, shape) if is_float else random.randint(0, 2, shape)
    return np.array(values, dtype)


def placeholder(name, shape, dtype="float32", lod_level=0):
    return fluid.dygraph.to_variable(seeded(name, shape, dtype))


def old_placeholder(name, shape, append_batch_size=True, dtype="float32", **unused):
    batched = append_batch_size and all(n is not None and n >= 0 for n in shape)
    return placeholder(name, [BATCH] * batched + list(shape), dtype)


class Executor:
    def __init__(self, place=None):
        pass

    def run(self, program=None, feed=None, fetch_list=(), **unused):
        return [x.numpy() if hasattr(x, "numpy") else None for x in fetch_list]


def weights(values):
    """Seeded ones in place of these, or None if they are not random."""
    if values.dtype.kind != "f" or (values.size > 1 and values.min() == values.max()):
        return None
    return np.random.RandomState(values.size).uniform(-0.3, 0.3, values.shape).astype(values.dtype)


def seeding(create):
    def created(*args, **kwargs):
        parameter = create(*args, **kwargs)
        drawn = None if parameter is None else weights(parameter.numpy())
        if drawn is not None:
            parameter.set_value(drawn)
        return parameter

    return created


def prepare_eager():
    fluid.data, fluid.layers.data, fluid.Executor = placeholder, old_placeholder, Executor
    if fluid.__name__.startswith("paddle"):
        owner, name = fluid.layer_helper_base.LayerHelperBase, "create_parameter"
    else:
        owner, name = fluid.param_attr, "new_parameter"
    setattr(owner, name, seeding(getattr(owner, name)))


def summary(array):
    """The dtype, the shape and up to a few thousand values, in terms that every NumPy reads."""
    return array.dtype.str, array.shape, array.ravel()[:: array.size // 2000 | 1].tobytes()


def arrays_in(name, value):
    if isinstance(value, (list, tuple)):
        for i, item in enumerate(value[:8]):
            yield from arrays_in(f"{name}[{i}]", item)
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        yield name, summary(value)
    elif isinstance(value, fluid.core.LoDTensor):
        if value._is_initialized():
            yield name, summary(np.array(value))
            yield (
                name + " lod",
                summary(np.array([n for level in value.lod() for n in level], "int64")),
            )
    elif isinstance(value, fluid.core.VarBase):
        try:
            yield name, summary(value.numpy())
        except Exception:  # a tensor that has no value yet
            return


def execute(code):
    """The example's variables."""
    np.random.seed(0)
    printed = []
    names = {"fluid": fluid, "paddle": paddle, "np": np, "numpy": np, "layers": fluid.layers}
    names.update(__name__="example", print=lambda *values, **_: printed.extend(values))
    exec(code, names)
    return dict(names, printed=printed)


def results(names):
    return dict(pair for item in names.items() for pair in arrays_in(*item))


def run_eager(code):
    with fluid.dygraph.guard(fluid.CPUPlace()):
        return results(execute(code))


class Runs:
    """Watches every Executor: it seeds what a startup program makes, and keeps what is fetched."""

    def __init__(self):
        self.fetched, self.ran_main = [], False
        run = fluid.Executor.run

        def watched(executor, program=None, *args, **kwargs):
            found = run(executor, program, *args, **kwargs)
            if isinstance(program, fluid.Program):
                self.seed(program, kwargs.get("scope") or fluid.global_scope())
            self.ran_main |= program is not fluid.default_startup_program()
            self.fetched.append(found)
            return found

        fluid.Executor.run = watched

    def seed(self, program, scope):
        block = program.global_block()
        random = [op for op in block.ops if op.type.endswith("_random")]
        for name in (name for op in random for name in op.output_arg_names):
            if block.var(name).persistable:
                tensor = scope.find_var(name).get_tensor()
                tensor.set(weights(np.array(tensor)), fluid.CPUPlace())


def feed_for(var):
    """With a LoD, the two sequences of the last level have two rows and three."""
    if not var.lod_level:
        return seeded(var.name, var.shape, var.dtype)
    rows = 5 if var.shape[0] < 0 else var.shape[0]
    lengths = [rows // 2, rows - rows // 2] if rows > 1 else [1]
    levels = [[1] * len(lengths)] * (var.lod_level - 1) + [lengths]
    values = seeded(var.name, (rows, *var.shape[1:]), var.dtype)
    return fluid.create_lod_tensor(values, levels, fluid.CPUPlace())


def variables_in(name, value, block):
    if isinstance(value, (list, tuple)):
        for i, item in enumerate(value[:8]):
            yield from variables_in(f"{name}[{i}]", item, block)
    elif isinstance(value, fluid.Variable) and value.block is block:
        is_tensor = value.type == fluid.core.VarDesc.VarType.LOD_TENSOR
        if is_tensor and any(value.name in op.output_arg_names for op in block.ops):
            yield name, value


def run_static(code):
    if "dygraph" in code or "imperative" in code:
        return {}
    runs = Runs()
    names = execute(code)
    found = results(dict(names, fetched=runs.fetched))
    if runs.ran_main:
        return found
    block = fluid.default_main_program().global_block()
    wanted = dict(pair for item in names.items() for pair in variables_in(*item, block))
    if wanted:
        executor = fluid.Executor(fluid.CPUPlace())
        executor.run(fluid.default_startup_program())
        feed = {var.name: feed_for(var) for var in block.vars.values() if var.is_data}
        values = executor.run(feed=feed, fetch_list=list(wanted.values()), return_numpy=False)
        found.update(results({name: values[i] for i, name in enumerate(wanted)}))
    return found


def attempt(run, code):
    """The example's results by name, or what went wrong."""
    try:
        return run(code)
    except BaseException as error:
        return repr(error)[-400:]


def work(run, codes, folder, pipe):
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for code in codes:
        pipe.send(attempt(run, code))


def outcomes(run, codes):
    """Runs the examples in a child, and in a new one after each that crashes or hangs.

    A static one changes the default programs, so it has a child to itself.
    """
    found = {}
    while len(found) < len(codes):
        left = [name for name in codes if name not in found][: 1 if run is run_static else None]
        ours, theirs = multiprocessing.Pipe()
        with tempfile.TemporaryDirectory() as folder:
            arguments = run, [codes[name] for name in left], folder, theirs
            child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
            child.start()
            theirs.close()
            for name in left:
                found[name] = "it crashed or hung"
                try:
                    if not ours.poll(20):
                        break
                    found[name] = ours.recv()
                except EOFError:
                    break
            child.kill()
            child.join()
    return found


def main(mode, action, path, out=None):
    paddle.dataset.common.download = None  # an example that needs a dataset fails
    run, modules = run_static, STATIC_MODULES
    if mode == "eager":
        run, modules = run_eager, EAGER_MODULES
        prepare_eager()
    if action == "collect":
        codes = examples(modules.split())
        first = {name: x for name, x in outcomes(run, codes).items() if x and isinstance(x, dict)}
        # What differs between two runs is random, and has only a shape and dtype to compare.
        second = outcomes(run, {name: codes[name] for name in first})
        found = {name: (codes[name], first[name], second[name]) for name in first}
    else:
        with open(path, "rb") as file:
            found = outcomes(run, {name: code for name, (code, *_) in pickle.load(file).items()})
    with open(out or path, "wb") as file:
        pickle.dump(found, file, 4)


if __name__ == "__main__":
    main(*sys.argv[1:])
