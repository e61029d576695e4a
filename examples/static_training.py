"""What the static examples share: their flags, the training loop, checkpoints and exports."""

import argparse
import os

import numpy as np
import paddle.fluid as fluid


def argument_parser(description, steps, batch_size, learning_rate):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=steps)
    add("--batch-size", type=int, default=batch_size)
    add("--learning-rate", type=float, default=learning_rate)
    add("--checkpoint", help="a folder to resume from, if it exists, and to save to")
    add("--export", help="a folder for the inference model")
    return parser


def started_executor():
    """An executor that has run the startup program."""
    place = fluid.CUDAPlace(0) if fluid.is_compiled_with_cuda() else fluid.CPUPlace()
    executor = fluid.Executor(place)
    executor.run(fluid.default_startup_program())
    return executor


def train(executor, loss, feeds, args, program=None):
    """Take a step on each feed. Without feeds, the program's reader gives the batches."""
    if args.checkpoint and os.path.isdir(args.checkpoint):
        fluid.io.load_persistables(executor, args.checkpoint)
    losses = []
    try:
        for feed in feeds:
            (value,) = executor.run(program, feed=feed, fetch_list=[loss])
            losses.append(value.mean())
            if len(losses) % 50 == 0:
                print(f"step {len(losses)}: loss {np.mean(losses[-50:]):.4f}")
    except fluid.core.EOFException:
        pass
    if args.checkpoint:
        fluid.io.save_persistables(executor, args.checkpoint)


def predict(executor, program, feed, outputs, args):
    """The outputs as LoDTensors. With --export they come from the saved model.

    A model that is already in that folder is run as it is.
    """
    if args.export:
        if not os.path.isdir(args.export):
            fluid.io.save_inference_model(args.export, list(feed), outputs, executor, program)
        program, _, outputs = fluid.io.load_inference_model(args.export, executor)
    else:
        program = program._prune_with_input(list(feed), outputs)
    return executor.run(program, feed=feed, fetch_list=outputs, return_numpy=False)


def sequences(rows, dtype="int64"):
    """A LoDTensor with one sequence for each list of rows."""
    values = np.concatenate([np.reshape(each, (len(each), -1)) for each in rows]).astype(dtype)
    return fluid.create_lod_tensor(values, [[len(each) for each in rows]], fluid.CPUPlace())


def split(tensor):
    """The rows of each sequence of a LoDTensor's last level."""
    return np.split(np.array(tensor), tensor.lod()[-1][1:-1])
