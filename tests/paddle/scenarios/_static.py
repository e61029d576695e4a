"""For scenarios of static graphs."""

import functools
import zlib

import numpy as np


class Session:
    """An executor on the guard's place, for fresh default programs, names and scope."""

    def __init__(self, fluid, place):
        self.fluid, self.place, self.executor = fluid, place, fluid.Executor(place)
        self.random = np.random.RandomState(0)

    def floats(self, *shape):
        return self.random.uniform(-1, 1, shape).astype("float32")

    def tensor(self, name):
        return self.fluid.global_scope().find_var(name).get_tensor()

    def value(self, name):
        return np.array(self.tensor(name))

    def start(self, program=None):
        """Run the startup program, then give each trained parameter values that follow its name."""
        self.executor.run(self.fluid.default_startup_program())
        for p in (program or self.fluid.default_main_program()).all_parameters():
            if p.trainable:
                stream = np.random.RandomState(zlib.crc32(p.name.encode()))
                values = stream.uniform(-0.5, 0.5, p.shape).astype(self.value(p.name).dtype)
                self.tensor(p.name).set(values, self.place)

    def run(self, feed=None, fetch=(), program=None, **options):
        return self.executor.run(program, feed=feed, fetch_list=list(fetch), **options)


def static(scenario):
    """The scenario gets `fluid` and a `Session`, and runs outside the guard."""

    @functools.wraps(scenario)
    def run(paddle):
        fluid = paddle.fluid
        place = fluid.framework._current_expected_place()

        @fluid.dygraph.base.switch_to_static_graph
        def outside():
            programs = fluid.program_guard(fluid.Program(), fluid.Program())
            with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
                return scenario(fluid, Session(fluid, place))

        return outside()

    return run
