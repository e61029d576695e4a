"""Runs the examples in Paddle 1.8.5's docstrings, on it or on gpugraph. Python 3.7 syntax.

    python docstrings.py collect FILE           with real Paddle: the examples that it runs eagerly
    gpugraph run docstrings.py repeat FILE OUT  what those give here

An example runs in a guard, with seeded tensors for its placeholders and its random parameters. An
Executor hands back what it is asked to fetch. Its results are the tensors and arrays that it prints
or leaves in a variable.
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

BATCH = 2
#: A placeholder with more elements gets a smaller batch.
LARGEST = 10**6
#: A directive, and the lines after it that are indented further.
BLOCK = re.compile(r"^( *)\.\. *code-block:: *python *\n((?:\1 +.*\n|[ \t]*\n)+)", re.MULTILINE)


def documented():
    yield "Variable", fluid.Variable
    for module in ("layers", "dygraph", "optimizer", "io"):
        for name in sorted(set(getattr(fluid, module).__all__)):
            yield module + "." + name, getattr(getattr(fluid, module), name)


def examples():
    found = {}
    for path, owner in documented():
        members = inspect.getmembers(owner) if inspect.isclass(owner) else []
        for name, member in [("", owner), *members]:
            text = "" if name.startswith("_") else getattr(member, "__doc__", None) or ""
            for i, (_, code) in enumerate(BLOCK.findall(text.expandtabs() + "\n")):
                # Inherited methods and aliases would repeat an example.
                found.setdefault(textwrap.dedent(code), f"{path}.{name}".rstrip(".") + f" {i}")
    return {name: code for code, name in found.items()}


def placeholder(name, shape, dtype="float32", lod_level=0):
    shape = [BATCH if n is None or n < 0 else n for n in shape]
    if np.prod(shape) > LARGEST:
        shape[0] = min(shape[0], BATCH)
    random = np.random.RandomState(len(name) + sum(name.encode()))
    dtype = fluid.data_feeder.convert_dtype(dtype)
    is_float = dtype.startswith("float")
    values = random.uniform(0.1, 0.9, shape) if is_float else random.randint(0, 2, shape)
    return fluid.dygraph.to_variable(np.array(values, dtype))


def old_placeholder(name, shape, append_batch_size=True, dtype="float32", **unused):
    batched = append_batch_size and all(n is not None and n >= 0 for n in shape)
    return placeholder(name, [BATCH] * batched + list(shape), dtype)


class Executor:
    def __init__(self, place=None):
        pass

    def run(self, program=None, feed=None, fetch_list=(), **unused):
        return [x.numpy() if hasattr(x, "numpy") else None for x in fetch_list]


def seeding(create):
    def seeded(*args, **kwargs):
        parameter = create(*args, **kwargs)
        values = np.zeros(2) if parameter is None else parameter.numpy()
        if values.dtype.kind == "f" and (values.size == 1 or values.min() != values.max()):
            drawn = np.random.RandomState(values.size).uniform(-0.3, 0.3, values.shape)
            parameter.set_value(drawn.astype(values.dtype))
        return parameter

    return seeded


def prepare():
    fluid.data, fluid.layers.data, fluid.Executor = placeholder, old_placeholder, Executor
    if fluid.__name__.startswith("paddle"):
        owner, name = fluid.layer_helper_base.LayerHelperBase, "create_parameter"
        # The datasets would be downloaded.
        paddle.dataset.common.download = None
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
    elif isinstance(value, fluid.core.VarBase):
        try:
            yield name, summary(value.numpy())
        except Exception:  # a tensor that has no value yet
            return


def run(code):
    """The example's results by name, or what went wrong."""
    np.random.seed(0)
    printed = []
    names = {"fluid": fluid, "paddle": paddle, "np": np, "numpy": np, "layers": fluid.layers}
    names.update(__name__="example", print=lambda *values, **_: printed.extend(values))
    try:
        with fluid.dygraph.guard(fluid.CPUPlace()):
            exec(code, names)
            names["printed"] = printed
            return dict(pair for item in names.items() for pair in arrays_in(*item))
    except BaseException as error:
        return repr(error)[-400:]


def work(codes, folder, pipe):
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for code in codes:
        pipe.send(run(code))


def outcomes(codes):
    """Runs the examples in a child, and in a new one after each that crashes or hangs."""
    found = {}
    while len(found) < len(codes):
        left = [name for name in codes if name not in found]
        ours, theirs = multiprocessing.Pipe()
        with tempfile.TemporaryDirectory() as folder:
            arguments = [codes[name] for name in left], folder, theirs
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


def main(mode, path, out=None):
    prepare()
    if mode == "collect":
        codes = examples()
        first = {name: x for name, x in outcomes(codes).items() if x and isinstance(x, dict)}
        # What differs between two runs is random, and has only a shape and dtype to compare.
        second = outcomes({name: codes[name] for name in first})
        found = {name: (codes[name], first[name], second[name]) for name in first}
    else:
        with open(path, "rb") as file:
            found = outcomes({name: code for name, (code, *_) in pickle.load(file).items()})
    with open(out or path, "wb") as file:
        pickle.dump(found, file, 4)


if __name__ == "__main__":
    main(*sys.argv[1:])
