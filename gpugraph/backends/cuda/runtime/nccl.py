"""Exchanges between GPUs through NCCL. They are queued on streams, so the host never waits."""

from __future__ import annotations

import math
import socket
from functools import cached_property
from typing import Any

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.runtime.device import Stream
from gpugraph.backends.peers import Combination, Peers
from gpugraph.errors import DeviceError, DTypeError

#: NCCL's numbers for its element types and reductions.
TYPES = {"int8": 0, "uint8": 1, "int32": 2, "int64": 4, "float16": 6, "float32": 7, "float64": 8}
REDUCTIONS = {"sum": 0, "prod": 1, "max": 2, "min": 3}


class NcclExchange:
    def __init__(self, gpu: Launcher, peers: Peers) -> None:
        self._gpu, self._size = gpu, peers.size
        #: What the side stream is summing. The pool must not hand it out again before `join`.
        self._in_flight: list[Array] = []
        library = gpu.device.nccl(peers)
        with gpu.device.active():
            # Making an id starts a listener, which lives until all ranks have called on it.
            name = library.get_unique_id() if peers.rank == 0 else None
            offers = peers.gather_objects((socket.gethostname(), gpu.device.bus_id(), name))
            if len({(host, bus) for host, bus, _ in offers}) < peers.size:
                raise DeviceError(
                    "Two ranks use one GPU, which NCCL refuses. Give each its own, with "
                    "CUDAPlace(ParallelEnv().dev_id) or `gpugraph launch --place cuda`."
                )
            self._communicator = library.NcclCommunicator(peers.size, offers[0][2], peers.rank)

    def _call(self, name: str, x: Array, out: Array, *settings: Any) -> Array:
        device, source = self._gpu.device, self._gpu.packed(x)
        if math.prod(x.shape):
            with device.active():
                stream = getattr(device.current_stream(), "ptr", 0)
                getattr(self._communicator, name)(source.data.ptr, out.data.ptr, *settings, stream)
                self._communicator.check_async_error()
        return out

    def all_reduce(self, x: Array, how: Combination) -> Array:
        return self._call("allReduce", x, self._gpu.empty(x.shape, x.dtype), *_reducing(x, how))

    @cached_property
    def _side(self) -> Stream:
        return self._gpu.device.new_stream()

    def start_sum(self, flat: Array) -> Array:
        device = self._gpu.device
        self._in_flight.append(flat)
        with device.active():
            self._side.wait_event(device.record())
            with self._side:
                return self._call("allReduce", flat, flat, *_reducing(flat, "sum"))

    def join(self) -> None:
        device = self._gpu.device
        with device.active():
            with self._side:
                summed = device.record()
            device.current_stream().wait_event(summed)
        self._in_flight.clear()

    def broadcast(self, x: Array, root: int) -> Array:
        out = self._gpu.empty(x.shape, x.dtype)
        return self._call("broadcast", x, out, *_as_bytes(x), root)

    def all_gather(self, x: Array) -> Array:
        out = self._gpu.empty((self._size, *x.shape), x.dtype)
        return self._call("allGather", x, out, *_as_bytes(x))


def _reducing(x: Array, how: Combination) -> tuple[int, int, int]:
    if x.dtype.name not in TYPES:
        raise DTypeError(f"NCCL cannot reduce {x.dtype}; convert it with .astype('int32')")
    return math.prod(x.shape), TYPES[x.dtype.name], REDUCTIONS[how]


def _as_bytes(x: Array) -> tuple[int, int]:
    return math.prod(x.shape) * x.dtype.itemsize, TYPES["uint8"]
