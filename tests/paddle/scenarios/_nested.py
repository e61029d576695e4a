"""For scenarios whose results are nested lists and dicts."""

import functools


def _leaves(value, path):
    if not isinstance(value, (list, tuple, dict)):
        yield path, value
        return
    yield path + " length", len(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, path + "." + str(key))


def flat(scenario):
    """Names each array or number by where it lies."""

    @functools.wraps(scenario)
    def run(paddle):
        return dict(_leaves(scenario(paddle), "found"))

    return run
