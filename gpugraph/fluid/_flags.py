"""Paddle's global flags. Two have an effect; the rest tune what gpugraph does not have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpugraph.backends import precision
from gpugraph.debug import nan_check
from gpugraph.errors import ArgumentError, ArgumentTypeError

#: How to read and to set each flag that has an effect.
_SWITCHES: dict[str, tuple[Callable[[], bool], Callable[[bool], object]]] = {
    "FLAGS_check_nan_inf": (nan_check.watching, nan_check.watch),
    "FLAGS_cudnn_deterministic": (
        lambda: precision.switches.deterministic,
        precision.set_deterministic,
    ),
}
#: None of these can change a result.
_values: dict[str, Any] = {
    "FLAGS_allocator_strategy": "auto_growth",
    "FLAGS_benchmark": False,
    "FLAGS_conv_workspace_size_limit": 512,
    "FLAGS_cpu_deterministic": False,
    "FLAGS_cudnn_batchnorm_spatial_persistent": False,
    "FLAGS_cudnn_exhaustive_search": False,
    "FLAGS_eager_delete_tensor_gb": 0.0,
    "FLAGS_fraction_of_cpu_memory_to_use": 1.0,
    "FLAGS_fraction_of_gpu_memory_to_use": 0.92,
    "FLAGS_fuse_parameter_groups_size": 1,
    "FLAGS_fuse_parameter_memory_size": -1.0,
    "FLAGS_initial_cpu_memory_in_mb": 500,
    "FLAGS_inner_op_parallelism": 0,
    "FLAGS_max_inplace_grad_add": 0,
    "FLAGS_memory_fraction_of_eager_deletion": 1.0,
    "FLAGS_paddle_num_threads": 1,
    "FLAGS_sync_nccl_allreduce": True,
    "FLAGS_use_pinned_memory": True,
    "FLAGS_use_system_allocator": False,
}


def _known(names: Any) -> None:
    if unknown := [name for name in names if name not in _SWITCHES and name not in _values]:
        raise ArgumentError(f"gpugraph has no flag {', '.join(map(repr, unknown))}")


def set_flags(flags: Mapping[str, Any]) -> None:
    """`FLAGS_check_nan_inf` stops at the first NaN, and `FLAGS_cudnn_deterministic` makes runs on
    a GPU repeat. Flags that tune Paddle are only remembered.
    """
    if not isinstance(flags, Mapping):
        raise ArgumentTypeError(f"set_flags takes a dict, got {flags!r}")
    _known(flags)
    for name, value in flags.items():
        if name in _SWITCHES:
            _, switch = _SWITCHES[name]
            switch(bool(value))
        else:
            _values[name] = value


def get_flags(flags: str | Sequence[str]) -> dict[str, Any]:
    """The values of one flag or several, by name."""
    if not isinstance(flags, str | list | tuple):
        raise ArgumentTypeError(f"get_flags takes a name or a list of names, got {flags!r}")
    names = [flags] if isinstance(flags, str) else flags
    _known(names)
    return {name: _SWITCHES[name][0]() if name in _SWITCHES else _values[name] for name in names}
