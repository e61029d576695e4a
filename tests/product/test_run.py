"""`gpugraph run` and `install_as_paddle`, each in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
RUN = ("-m", "gpugraph", "run")


@pytest.fixture
def python(tmp_path):
    """Writes files into a project folder, and runs Python there."""

    def run(*arguments, env=None, **files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
        environment.pop("GPUGRAPH_CUDA", None)
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )

    return run


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.split("\n")[:-1]


SELF_REPORT = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sep="|")
    raise SystemExit(7)
"""


@pytest.mark.parametrize("program", [("sub/train.py",), ("-m", "sub.train")])
def test_the_program_sees_what_python_gives_it(python, program):
    arguments = (*program, "--place", "x", "-h", "--", "a b")
    plain, ours = python(*arguments, sub__train=SELF_REPORT), python(*RUN, *arguments)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


def test_tracebacks_and_signals_are_pythons(python):
    plain, ours = python("bad.py", bad="1 / 0"), python(*RUN, "bad.py")
    assert (ours.returncode, ours.stderr) == (1, plain.stderr)
    killed = python(*RUN, "die.py", die="import os; os.kill(os.getpid(), 15)")
    assert killed.returncode == -signal.SIGTERM


@pytest.mark.parametrize("options", [("-O", "-m"), ("-Om",), ("-O", "-Wi::::0", "-um")])
def test_pythons_own_options_carry_over(python, options):
    done = python(*options, "gpugraph", "run", "a.py", a="import paddle; print(__debug__)")
    assert output(done) == ["False"]


def test_bad_commands(python):
    missing = python(*RUN, "nothing.py")
    assert (missing.returncode, missing.stderr) == (
        1,
        "gpugraph: error: nothing.py does not exist\n",
    )
    assert python(*RUN).returncode == 2


def test_every_spelling_is_one_module(python):
    script = """
        import paddle.fluid.layers.rnn, paddle.batch, paddle.fluid.dygraph.nn as nn
        import paddle, paddle.fluid as fluid, gpugraph
        from paddle.fluid.layers.ops import floor
        from paddle.fluid.core import ops
        from paddle.io import Dataset
        from paddle.dataset import mnist
        import paddle.dataset.mnist as again
        assert fluid is gpugraph.fluid and nn.Linear is fluid.Linear and again is mnist
        assert callable(paddle.batch) and floor is fluid.layers.floor
        fluid.layers.relu = "patched"
        from paddle.fluid.layers import relu
        print(relu, paddle.__version__, paddle.version.major, hasattr(paddle, "to_tensor"))
        for statement in ("import paddle.nn", "import paddle.fluid.nothing", "fluid.nothing"):
            try:
                exec(statement)
            except (ImportError, AttributeError) as error:
                print("follows Paddle 1.8" in str(error))
    """
    assert output(python(*RUN, "a.py", a=script)) == ["patched 1.8.5 1 False", *["True"] * 3]


def test_what_is_left_out_imports_and_explains_itself(python):
    script = """
        import paddle.fluid as fluid
        import paddle.fluid.incubate.fleet.base.role_maker as role_maker
        from paddle.incubate.hapi.model import Model
        from paddle.complex import kron

        class Mine(Model):
            pass

        for use in (Mine, role_maker.MPIRoleMaker, kron, fluid.RoundRobin):
            try:
                use("x")
            except NotImplementedError as error:
                print(error)
    """
    lines = output(python(*RUN, "a.py", a=script))
    expected = ["experimental", "parameter servers", "complex", "parameter servers"]
    assert all(word in line for word, line in zip(expected, lines, strict=True))


def test_children_get_it_too_and_nobody_else(python):
    script = """
        import multiprocessing, subprocess, sys
        import numpy as np
        KIND = np.float

        def version():
            import paddle
            return paddle.__version__

        if __name__ == "__main__":
            assert "gpugraph" not in sys.modules
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(version), flush=True)
            subprocess.run([sys.executable, "-c", "import paddle; print(paddle.fluid.__name__)"])
    """
    done = python(*RUN, "a.py", a=script, paddle="print('the real one')")
    assert output(done) == ["1.8.5", "gpugraph.fluid"]
    assert output(python("-c", "import gpugraph, paddle")) == ["the real one"]


def test_the_installations_own_sitecustomize_still_runs(python, tmp_path):
    path = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'own'}"}
    done = python(
        *RUN, "a.py", env=path, a="print(mark)", own__sitecustomize="__builtins__['mark'] = 3"
    )
    assert output(done) == ["3"]


def test_names_of_2020(python):
    script = """
        import collections, math, pickle
        from collections import Iterable
        import distutils.util
        import numpy as np
        from PIL import Image
        import paddle.fluid as fluid

        print(np.zeros(1, np.float).dtype, np.int("3"), np.zeros(1, np.bool).dtype, np.Inf)
        print(isinstance([], collections.Sequence), int(distutils.util.strtobool("True")))
        print(np.fromstring(b"ab", dtype="uint8"), Image.ANTIALIAS == Image.LANCZOS)
        with fluid.dygraph.guard(fluid.CPUPlace()):
            x = fluid.dygraph.to_variable(np.array([[1.5], [2.5]], "float32"))
            loss, rows = fluid.layers.mean(x).numpy(), x.numpy()
        slots = np.zeros(2)
        slots[0] = loss
        print("%.1f %d" % (loss, loss), float(loss / 4 + 1), int(rows[1]), slots)
        print(math.exp(loss * 0))
        print(repr(loss), type(loss.mean()).__name__, b"gpugraph" in pickle.dumps(rows))
    """
    assert output(python(*RUN, "a.py", a=script)) == [
        "float64 3 bool inf",
        "True 1",
        "[97 98] True",
        "2.0 2 1.5 2 [2. 0.]",
        "1.0",
        "array([2.], dtype=float32) float32 False",
    ]


def test_place_cpu_shares_a_buffer_only_with_a_program_for_the_cpu(python):
    script = """
        import numpy as np
        import paddle.fluid as fluid

        for place in (fluid.CPUPlace, lambda: fluid.CUDAPlace(0)):
            with fluid.dygraph.guard(place()):
                buffer = np.zeros(1, "float32")
                x = fluid.dygraph.to_variable(buffer)
                buffer += 1
                print(int(x), bool(fluid.layers.zeros([2], "float32")))
    """
    assert output(python(*RUN, "--place", "cpu", "a.py", a=script)) == ["1 True", "0 True"]


def test_a_small_scalar_does_not_wrap(python):
    script = """
        import threading, warnings
        import numpy as np
        import paddle.fluid as fluid

        def add():
            try:
                print(np.uint8(200) + 100)
            except OverflowError as error:
                print("NumPy 1" in str(error) and 300)

        warnings.simplefilter("ignore")
        print(np.exp(np.float32([100])))
        add()
        with fluid.dygraph.guard(fluid.CPUPlace()):
            threading.Thread(target=add).start()
    """
    assert output(python(*RUN, "a.py", a=script)) == ["[inf]", "300", "300"]


def test_an_import_hook_of_2020(python):
    script = """
        import sys

        class Finder:
            def find_module(self, name, path=None):
                return None

        sys.meta_path.insert(1, Finder())
        import fractions
        print(fractions.gcd(4, 6))
    """
    assert output(python(*RUN, "a.py", a=script)) == ["2"]


def test_arrays_of_2020(python):
    script = """
        import json
        import numpy as np

        one = np.mean([[1.5], [2.5]], axis=0)
        print("%.1f %d" % (one, one), int(np.where(one)[0]), len(one.tostring()))
        print(np.array([[1], [2, 3]]).dtype, np.array([(np.zeros(3), 1), (np.ones(3), 0)]).shape)
        print(np.lib.pad(np.array([1], "int8", copy=False), 1), json.loads("2", encoding="utf8"))
        print([np.float32(1.5), np.int64(2)])
        for bad in ("float(np.ones(2))", "np.array([[1], [2, 3]], int)", "np.ndarray.x = 1"):
            try:
                exec(bad)
            except (TypeError, ValueError):
                print("refused")
    """
    assert output(python(*RUN, "a.py", a=script)) == [
        "2.0 2 0 8",
        "object (2, 2)",
        "[0 1 0] 2",
        "[1.5, 2]",
        *["refused"] * 3,
    ]


def test_keywords_of_2020(python):
    script = """
        import numpy as np

        print(np.reshape(a=range(4), newshape=[2, 2], order="F").tolist(), np.reshape([[1]], -1))
        print(np.percentile([1, 2], 50, interpolation="higher"), np.percentile([1, 2], 50))
        print(np.histogram([0, 1], bins=1, normed=True)[0], np.AxisError.__name__)
    """
    assert output(python(*RUN, "a.py", a=script)) == [
        "[[0, 2], [1, 3]] [1]",
        "2 1.5",
        "[1.] AxisError",
    ]


def test_the_patches_of_numpy_take_hold(python):
    """They rest on CPython's layout of a type and on NumPy's errors, and fail without a word."""
    script = """
        import warnings
        import numpy as np

        warnings.simplefilter("error")
        print(type(np.ndarray.__float__).__name__, type(np.ndarray.__int__).__name__)
        print(float(np.ones((1, 1))), "%d" % np.ones(1))
        x = np.ones(2)
        print(np.array(x, copy=False) is x, np.array(x, "int8", copy=False).dtype)
        print(np.array([1, 2], copy=False).dtype.kind, np.array([[1], [2, 3]], copy=False).tolist())
        ragged = "np.array([[1], [2, 3]])"
        for code, file in (
            (ragged, "site-packages/library.py"),
            ("np.array(['x'], float, copy=False)", "a.py"),
            ("np.array([[1], [2, 3]], dtype=int, copy=False)", "a.py"),
            ("np.array([1], order='?')", "a.py"),
        ):
            try:
                print(eval(compile(code, file, "eval")))
            except ValueError:
                print("refused")
    """
    assert output(python(*RUN, "a.py", a=script)) == [
        "function function",
        "1.0 1",
        "True int8",
        "i [[1], [2, 3]]",
        *["refused"] * 4,
    ]


def test_a_float64_scalar_does_not_stop_a_float32_program(python):
    script = """
        import numpy as np
        import paddle.fluid as fluid

        fluid.dygraph.guard(fluid.CPUPlace()).__enter__()
        layer = fluid.Linear(2, 1)
        layer.weight.set_value(np.ones((2, 1), "float32") * np.sqrt(4))
        x = fluid.dygraph.to_variable(np.ones((1, 2), "float32") / np.sqrt(16))
        x.stop_gradient = False
        for _ in range(3):
            y = layer(x)
        y.backward()
        print(y.numpy(), y.dtype, x.gradient(), fluid.layers.concat([y, x], 1).dtype)
        print((fluid.dygraph.to_variable(np.ones(1)) * 2).dtype)
    """
    done = python(*RUN, "a.py", a=script)
    assert output(done) == ["[[1.]] VarType.FP32 [[2. 2.]] VarType.FP32", "VarType.FP64"]
    assert done.stderr.count("a.py:11: UserWarning") == int(np.__version__ >= "2")


def test_threads_start_inside_the_guard(python):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from threading import Thread, Timer
        import paddle.fluid as fluid

        def work(width=2):
            layer = fluid.Linear(width, 1)
            print(layer(fluid.layers.ones([1, 2], "float32")).shape, layer.full_name())

        with fluid.dygraph.guard(fluid.CPUPlace()):
            work()
            for thread in (Thread(target=work), Timer(0, work)):
                thread.start()
                thread.join()
            ThreadPoolExecutor().submit(work).result()
        print(ThreadPoolExecutor().submit(fluid.in_dygraph_mode).result())
    """
    expected = [f"[1, 1] linear_{i}" for i in range(4)]
    assert output(python(*RUN, "a.py", a=script)) == [*expected, "False"]


NEEDS_A_GPU = """
    import numpy as np
    import paddle.fluid as fluid
    assert fluid.is_compiled_with_cuda() and fluid.core.get_cuda_device_count() == 1
    with fluid.dygraph.guard(fluid.CUDAPlace(3)):
        print(fluid.dygraph.to_variable(np.ones(1)).place, fluid.cuda_places())
"""


def test_place_cpu_stands_in_for_a_gpu(python):
    assert output(python(*RUN, "--place", "cpu", "a.py", a=NEEDS_A_GPU)) == ["CPUPlace [CPUPlace]"]


def test_the_call_for_notebooks(python):
    first = "import gpugraph; gpugraph.install_as_paddle('cpu'); gpugraph.install_as_paddle()\n"
    script = first + textwrap.dedent(NEEDS_A_GPU) + "print(np.int)"
    assert output(python("a.py", a=script)) == ["CPUPlace [CPUPlace]", "<class 'int'>"]
    late = python("-c", f"import paddle; {first}", paddle="")
    assert "another `paddle` is imported already" in late.stderr


def test_check_nan_names_the_line(python):
    script = """
        import paddle.fluid as fluid
        with fluid.dygraph.guard(fluid.CPUPlace()):
            y = fluid.layers.sqrt(fluid.layers.zeros([2], "float32") - 1)
            print("went on")
    """
    done = python(*RUN, "--check-nan", "a.py", a=script)
    assert (done.returncode, done.stdout) == (1, "")
    assert "NaN came out of sqrt at" in done.stderr
    assert "a.py:4" in done.stderr


def test_merging_a_v2_model(python):
    network = """
        import paddle.v2 as paddle
        from paddle.trainer_config_helpers import *
        from paddle.trainer_config_helpers.layers import LayerOutput

        def net_conf(is_predict):
            x = paddle.layer.data(name="x", type=paddle.data_type.dense_vector(4))
            return fc_layer(input=x, size=2, act=SoftmaxActivation())
    """
    script = """
        import paddle.v2 as paddle
        from paddle.utils.merge_model import merge_v2_model
        from paddle.v2.parameters import Parameters
        from example_net import net_conf

        paddle.init(use_gpu=False, trainer_count=1)
        net = net_conf(is_predict=True)
        paddle.parameters.create(net).to_tar("params.tar.gz")
        merge_v2_model(net, "params.tar.gz", "out.paddle")
        print(paddle.load_merged_model("out.paddle").feed_names)
    """
    assert output(python(*RUN, "a.py", a=script, example_net=network))[-1] == "['x']"


OLD_MESSAGES = """
    import sys
    _b = sys.version_info[0] < 3 and (lambda x: x) or (lambda x: x.encode("latin1"))
    from google.protobuf import descriptor as _descriptor
    DESCRIPTOR = _descriptor.FileDescriptor(name="job.proto", serialized_pb={schema})
    _JOB = _descriptor.Descriptor(name="Job", full_name="Job", fields=[])
    # @@protoc_insertion_point(module_scope)
    ADDED = Job(steps=3)
"""


@pytest.mark.parametrize("form", ["{!r}", "_b({!a})"])
def test_messages_from_an_old_protoc_import(python, form):
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    file = FileDescriptorProto(name="job.proto")
    file.message_type.add(name="Job").field.add(name="steps", number=200, type=5, label=1)
    file.enum_type.add(name="Mode").value.add(name="TRAIN", number=4)
    data = file.SerializeToString()
    schema = form.format(data if form == "{!r}" else data.decode("latin1"))
    main = """
        import pickle
        from protos.job_pb2 import ADDED, TRAIN, Mode
        print(pickle.loads(pickle.dumps(ADDED)).steps, Mode.Name(TRAIN))
    """
    files = {"main": main, "protos__job_pb2": OLD_MESSAGES.format(schema=schema)}
    assert output(python(*RUN, "main.py", **files)) == ["3 TRAIN"]


def test_a_gpu_that_is_not_there_points_to_the_cpu(python):
    main = "import paddle.fluid as fluid; fluid.CUDAPlace(0)"
    done = python(*RUN, "main.py", main=main, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "gpugraph run --place cpu" in done.stderr.splitlines()[-1]
