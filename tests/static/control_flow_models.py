"""Inference models with control flow, for either framework. Python 3.7 runs it as a script.

`save FOLDER` writes each model with what it gives, and `run FOLDER` adds what the loaded one does.
"""

import os
import sys

import numpy as np

from tests.paddle.scenarios import static_control_flow, static_recurrence
from tests.paddle.scenarios._static import Session

#: Scenarios, and which of their fetches the model gives. Arrays cannot be its outputs.
MODELS = {
    scenario.__name__: (scenario.__wrapped__, fetches)
    for scenario, fetches in [
        (static_control_flow.cond_trains_the_branch_taken, [1]),
        (static_control_flow.cases, [0, 1, 2, 3, 4]),
        (static_control_flow.gradients_through_arrays, [0, 1]),
        (static_control_flow.nested_loops, [0, 2, 3]),
        (static_control_flow.beam_search_in_a_loop, [0, 1]),
        (static_control_flow.beam_search_with_a_growing_cache, [0, 1]),
        (static_control_flow.if_else, [1]),
        (static_recurrence.static_rnn, [1, 2]),
        (static_recurrence.dynamic_rnn_with_attention, [1]),
        (static_recurrence.nested_dynamic_rnn, [0, 1]),
        (static_recurrence.cells_over_unknown_lengths, [0, 1, 2]),
        (static_recurrence.beam_search_decoder, [0, 1, 3]),
        (static_recurrence.greedy_decoder, [0, 1, 2]),
        (static_recurrence.training_decoder, [1, 2]),
    ]
}


class _Watched(Session):
    """Notes the feeds and fetches of a scenario's runs, and leaves the weights as they start."""

    def __init__(self, fluid, place):
        super().__init__(fluid, place)
        self.feeds, self.fetches = [], []

    def run(self, feed=None, fetch=(), **_):
        self.feeds.append(feed)
        self.fetches = list(fetch)
        return []


def _results(session, program, feeds, fetches):
    found = {}
    for run, feed in enumerate(feeds):
        values = session.executor.run(program, feed, fetches, return_numpy=False)
        for index, value in enumerate(values):
            found[f"{run} {index}"] = np.array(value)
            found[f"{run} {index} lod"] = np.array(sum(value.lod(), []), "int64")  # noqa: RUF017
    return found


def _in_scenario(fluid, place, name, act):
    scenario, chosen = MODELS[name]
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        session = _Watched(fluid, place)
        scenario(fluid, session)
        return act(session, [session.fetches[i] for i in chosen])


def save(fluid, place, name, folder):
    """Returns what the model gave before it was saved."""

    def act(session, fetches):
        test = fluid.default_main_program().clone(for_test=True)
        found = _results(session, test, session.feeds, fetches)
        fluid.io.save_inference_model(folder, list(session.feeds[0]), fetches, session.executor)
        return found

    return _in_scenario(fluid, place, name, act)


def run(fluid, place, name, folder):
    def act(session, _):
        with fluid.scope_guard(fluid.Scope()):
            program, _, fetches = fluid.io.load_inference_model(folder, session.executor)
            return _results(session, program, session.feeds, fetches)

    return _in_scenario(fluid, place, name, act)


if __name__ == "__main__":
    from paddle import fluid

    action, root, *names = sys.argv[1:]
    for name in names or MODELS:
        folder = os.path.join(root, name)
        np.savez(folder + ".npz", **globals()[action](fluid, fluid.CPUPlace(), name, folder))
