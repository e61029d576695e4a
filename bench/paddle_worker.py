"""Runs Paddle Inference for engines.py, which sends pickled requests to its standard input."""

import os
import pickle
import sys
import traceback

import numpy as np

from bench.timing import seconds, wait_until_idle


def predictor(prefix, threads, onednn=True):
    """A function from a NumPy input to the first output."""
    from paddle import inference  # which Paddle 1.8 lacks, though its workers need `serve`

    config = inference.Config(f"{prefix}.pdmodel", f"{prefix}.pdiparams")
    config.disable_gpu()
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    (config.enable_onednn if onednn else config.disable_onednn)()
    engine = inference.create_predictor(config)
    feed = engine.get_input_handle(engine.get_input_names()[0])
    fetch = engine.get_output_names()[0]

    def run(x):
        feed.copy_from_cpu(x)
        engine.run()
        return engine.get_output_handle(fetch).copy_to_cpu()

    return run


class Worker:
    def __init__(self, threads):
        self.threads = threads

    def load(self, prefix, shape, data):
        run, x = predictor(prefix, self.threads), np.frombuffer(data, np.float32).reshape(shape)
        self.run = lambda: run(x)

    def output(self):
        # A list, since the two sides may have releases of NumPy whose pickles differ.
        return self.run().tolist()

    def times(self, calls):
        return [seconds(self.run) for _ in range(calls)]


class Repeater:
    """A worker for the function without arguments that `make(*settings)` gives."""

    def __init__(self, make):
        self.make = make

    def load(self, *settings):
        self.run = self.make(*settings)

    def output(self):
        return self.run()

    def times(self, calls):
        return [seconds(self.run) for _ in range(calls)]


def serve(worker):
    # Paddle's own messages must not get among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(worker, method)(*arguments)
        except Exception:
            answer = RuntimeError(traceback.format_exc())
        wait_until_idle()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(Worker(int(sys.argv[1])))
