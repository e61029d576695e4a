"""A report of the tensors that are alive, for finding leaks."""

from __future__ import annotations

import gc
import logging
import os
from collections import Counter
from collections.abc import Sized

from gpugraph.backends.precision import name_of
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor

_log = logging.getLogger("gpugraph")
_last_census: Counter[str] = Counter()


def _print_debug_msg(
    parameter_list: Sized, limit: int = 5, is_test: bool = False
) -> tuple[int, int, int] | None:
    """Log the numbers of name keys, parameters and live tensors; return them if `is_test`.

    The log also lists the `limit` kinds of tensor that grew most since the last report.
    """
    if os.environ.get("FLAGS_dygraph_debug", "0").lower() in ("", "0", "false"):  # noqa: SIM112
        _log.warning("Debug mode is not enabled. Set FLAGS_dygraph_debug=1 to enable it")
        return None
    # Asking the collector keeps the cost of counting off every operator.
    gc.collect()
    census = Counter(
        f"{name_of(tensor._dtype)}{list(tensor._shape)} on {tensor._place}"
        for tensor in gc.get_objects()
        if issubclass(type(tensor), Tensor) and hasattr(tensor, "_data")
    )
    counts = len(state.names.ids), len(parameter_list), census.total()
    if is_test:
        return counts
    _log.warning("unique_name num: %d, tracer vars num: %d, alive vars num: %d", *counts)
    for kind, growth in (census - _last_census).most_common(limit):
        _log.warning("%s: %d (+%d)", kind, census[kind], growth)
    _last_census.clear()
    _last_census.update(census)
    return None
