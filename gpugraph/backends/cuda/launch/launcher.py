"""The part of the CUDA backend that computes nothing: memory, launches and their replay."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import layout
from gpugraph.backends.base import Array, Backend, Call, FinalCall, NarrowedCall
from gpugraph.backends.cuda.launch.complaints import Complaints
from gpugraph.backends.cuda.launch.kernel import Launch
from gpugraph.backends.cuda.runtime import builds
from gpugraph.backends.cuda.runtime.device import (
    Command,
    Device,
    KernelCommand,
    LibraryCommand,
    Stream,
    kernels_can_read,
)
from gpugraph.backends.cuda.runtime.rehearsal import Rehearsal
from gpugraph.backends.formula import Scalar
from gpugraph.backends.layout import DType, Layout, Order, Shape
from gpugraph.errors import DeviceError, DTypeError, PerformanceWarning, PlaceError

T = TypeVar("T")

_COMPARED_BYTES = 4 << 20
_PER_THREAD_STREAM = 2  # cudaStreamPerThread: one handle for a stream in each thread


@lru_cache(4096)
def _dense(shape: Shape, dtype: DType, order: Order | None) -> tuple[Layout, int]:
    # By name, for the native byte order and for the one object that operators compare with `is`.
    dtype = np.dtype(np.dtype(dtype).name)
    return layout.dense(shape, dtype, order), layout.byte_size(shape, dtype)


class Recording(NamedTuple):
    commands: list[Command]
    #: All that the commands point to, or the pool would hand it out again.
    arrays: list[Sequence[object]]
    #: What `Launcher.scratch` has handed out, from the smallest.
    scratch: list[Array]
    #: Whether the launches are only noted, and not made.
    dry: bool = False


class Replay:
    """A recorded plan. It owns the temporaries of its launches."""

    def __init__(self, launcher: Launcher, recording: Recording, start: Callable[[], None]):
        self.recording = recording
        self._launcher, self._start = launcher, start
        mailbox = launcher.complaints.mailbox
        self._may_complain = any(x is mailbox for arrays in recording.arrays for x in arrays)

    def __call__(self) -> None:
        if self._may_complain:
            self._launcher.complaints.expect()
        self._launcher.launches += len(self.recording.commands)
        self._start()


class Launcher(Backend):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        #: How many kernels have been launched, alone or in a replay.
        self.launches = 0
        #: What selfcheck.py has found. A backend on trial uses only the variants listed here.
        self.verdicts: dict[Hashable, bool] = {}
        self.on_trial = False
        #: The vendors' libraries that have failed in use.
        self.dropped: set[str] = set()
        self._plans = lru_cache(4096)(lambda planner, *key: planner(*key))
        self._recordings: dict[int, Recording] = {}  # by thread
        self.complaints = Complaints(device)

    # Memory

    def empty(self, shape: Shape, dtype: DType, order: Order | None = None) -> Array:
        return self.device.allocate(*_dense(tuple(shape), dtype, order))

    def from_host(self, x: NDArray[Any]) -> Array:
        out = self.empty(x.shape, x.dtype)
        if x.size:
            self.device.upload(x, out)
        return out

    def upload(self, x: NDArray[Any], out: Array) -> None:
        self.device.upload(x, out)

    def from_pinned(self, x: NDArray[Any]) -> Array:
        if not (x.size and x.flags.c_contiguous and x.dtype.isnative):
            return self.from_host(x)
        self.device.upload(x, out := self.empty(x.shape, x.dtype), pinned=True)
        return out

    def from_peer(self, peer: Backend, x: Array) -> Array:
        if not (isinstance(peer, Launcher) and x.size):
            return super().from_peer(peer, x)
        x, out = x if layout.is_dense(x) else peer.copy(x), self.empty(x.shape, x.dtype)
        # No stream orders two devices: `x` must be ready before the copy, and last until its end.
        peer.synchronize()
        with self.device.active():
            self.device.copy_bytes(out.data.ptr, x.data.ptr, layout.byte_size(x.shape, x.dtype))
        self.synchronize()
        return out

    def to_host(self, x: Array) -> NDArray[Any]:
        out = np.empty(x.shape, x.dtype)
        self.address(x)
        self.device.download(x if layout.is_dense(x) else self.copy(x), out)
        self.complaints.check()
        return out

    def share(self, foreign: Any) -> Array | None:
        shared = self.device.share(foreign)
        return shared if shared is not None and kernels_can_read(shared) else None

    def view(self, base: Array, where: Layout) -> Array:
        return self.device.view(base, where)

    def reshape(self, x: Array, shape: Shape) -> Array:
        where = self.planned(_reshaped, x.shape, x.strides, x.dtype, tuple(shape))
        if where is None:
            return self.device.view(self.copy(x), layout.dense(shape, x.dtype))
        return self.device.view(x, where)

    def packed(self, x: Array, order: Order | None = None) -> Array:
        """`x`, dense in the given order and aligned. A copy of a frozen array is made only once."""
        if x.data.ptr & 15 == 0 and layout.is_dense(x, order):
            return x
        return self.derived(
            x, ("packed", order), lambda: self.copy(x, out=self.empty(x.shape, x.dtype, order))
        )

    def synchronize(self) -> None:
        self.device.synchronize()
        self.complaints.check()

    @contextmanager
    def exporting(self) -> Iterator[None]:
        if self.complaints.thread.since is not None:
            self.synchronize()
        with self.device.made_current():  # CuPy exports on the stream of the current device
            yield

    def take_turn(self, last: object) -> object:
        stream = self.device.current_stream()
        turn = stream, getattr(stream, "ptr", 0) == _PER_THREAD_STREAM and threading.get_ident()
        if last is not None and last != turn:
            self.device.synchronize()
        return turn

    # Launches

    def planned(self, planner: Callable[..., T], *key: Hashable) -> T:
        """`planner(*key)`, remembered: tiles, grids and fixed arguments depend only on shapes."""
        plan: T = self._plans(planner, *key)
        return plan

    def address(self, x: Array) -> int:
        device = self.device
        if not isinstance(x, device.array_type):
            raise PlaceError(f"expected an array on GPU {device.id}, got {type(x).__name__}")
        data = x.data
        address: int = data.ptr
        if data.device_id != device.id and address:
            raise PlaceError(f"expected an array on GPU {device.id}, not GPU {data.device_id}")
        return address

    def run(
        self, launch: Launch, arrays: Sequence[Array | None], scalars: Sequence[Scalar] = ()
    ) -> None:
        """Launch with one array, or None, for each pointer of the kernel."""
        addresses = []
        for x, field in zip(arrays, launch.pointers, strict=True):
            if x is None:
                addresses.append(0)
                continue
            addresses.append(self.address(x))
            if x.dtype is not field.dtype and field.dtype is not None and x.dtype != field.dtype:
                raise DTypeError(
                    f"{launch.kernel.family}: {field.name} must be {field.dtype}, got {x.dtype}"
                )
        self.submit(launch, launch.arguments(addresses, scalars), arrays)

    def submit(self, launch: Launch, arguments: bytes, arrays: Sequence[object]) -> None:
        """Launch with checked arguments, which point into `arrays`."""
        if not launch.blocks:
            return
        if self._recordings and (recording := self._recordings.get(threading.get_ident())):
            recording.commands.append(KernelCommand(launch.kernel, launch.blocks, arguments))
            recording.arrays.append(arrays)
            if recording.dry:
                return
        self.device.launch(launch.kernel, launch.blocks, arguments)
        self.launches += 1

    def call_library(
        self, name: str, work: Callable[[Stream], None], arrays: Sequence[object]
    ) -> None:
        """Queue work that points into `arrays`. A call that raises is no part of a replay."""
        command, recording = LibraryCommand(name, work), self._recordings.get(threading.get_ident())
        if recording is None or not recording.dry:
            command.enqueue(self.device)
            self.launches += 1
        if recording is not None:
            recording.commands.append(command)
            recording.arrays.append(arrays)

    def scratch(self, size: int) -> Array:
        """At least so many bytes, until the next call. The commands of a replay share them."""
        recording = self._recordings.get(threading.get_ident())
        held = [] if recording is None else recording.scratch
        if not held or held[-1].shape[0] < size:
            held.append(self.empty((size,), np.dtype(np.uint8)))
        return held[-1]

    def drop(self, name: str, error: Exception) -> None:
        """Use a library no more."""
        if name not in self.dropped:
            self.dropped.add(name)
            message = f"{name} failed on GPU {self.device.id} ({error}), so our kernels replace it."
            warnings.warn(message, PerformanceWarning, stacklevel=2)

    # Compiling ahead

    @property
    def rehearses(self) -> bool:
        return isinstance(self.device, Rehearsal)

    def expecting(self, work: Callable[[Launcher], object]) -> AbstractContextManager[None]:
        """If this block has to compile a kernel, all those of `work` are compiled beside it. To
        find them, `work` is given a backend that runs nothing."""

        def rehearse() -> None:
            stand_in = type(self)(cast(Device, Rehearsal(self.device)))
            stand_in.verdicts.update(self.verdicts)
            with self.device.uncounted():
                work(stand_in)

        return builds.expecting(rehearse)

    # Replay

    @contextmanager
    def _recording_to(self, recording: Recording | None) -> Iterator[None]:
        thread = threading.get_ident()
        outer = self._recordings.pop(thread, None)
        if recording is not None:
            self._recordings[thread] = recording
        try:
            yield
        finally:
            self._recordings.pop(thread, None)
            if outer is not None:
                self._recordings[thread] = outer

    def is_recording(self) -> bool:
        return threading.get_ident() in self._recordings

    def record(self, work: Callable[[], object]) -> Recording:
        """Run `work`, and note its launches."""
        with self._recording_to(recording := Recording([], [], [])):
            work()
        return recording

    def derived(self, x: Array, key: Hashable, build: Callable[[], T]) -> T:
        if not (self._recordings and self.is_frozen(x)):
            return super().derived(x, key, build)
        with self._recording_to(None):  # what is made once is no part of a replay
            return super().derived(x, key, build)

    def _make(self, calls: Sequence[Call]) -> None:
        for call in calls:
            narrowed = call.what if isinstance(call, NarrowedCall) else ""
            with self.complaints.of_overflow(narrowed) if narrowed else nullcontext():
                getattr(self, call.kernel)(*call.args, out=call.out)

    def _note(self, calls: Sequence[Call], recording: Recording) -> None:
        with self._recording_to(recording), self.expecting(lambda gpu: gpu._make(calls)):
            self._make(calls)

    def _graph(
        self, recording: Recording, repeatable: Sequence[Call] = (), end: int = 0
    ) -> Replay | None:
        """The commands before `end` are those of the `repeatable` calls, which have just run.

        None if a library may have spoilt the graph. That is then dropped, so plan again.
        """
        commands = recording.commands
        self.device.synchronize()  # a replay may come on another stream
        try:
            start = self.device.capture(commands)
            if end and self.device.identity is not None:
                trial = start if end == len(commands) else self.device.capture(commands[:end])
                self._compare_replay(trial, [x for call in repeatable for x in call.results])
        except DeviceError as error:
            if libraries := {x.family for x in commands if isinstance(x, LibraryCommand)}:
                for name in sorted(libraries):
                    self.drop(name, error)
                return None
            message = f"No CUDA Graph could be captured, so kernels launch one by one: {error}"
            warnings.warn(message, PerformanceWarning, stacklevel=3)
            start = self.device.one_by_one(commands)
        return Replay(self, recording, start)

    def plan(self, calls: Sequence[Call]) -> Replay:
        recording = Recording([], [], [])
        repeatable = [call for call in calls if not isinstance(call, FinalCall)]
        self._note(repeatable, recording)
        end = len(recording.commands)
        self._note(calls[len(repeatable) :], recording._replace(dry=True))
        return self._graph(recording, repeatable, end) or Launcher.plan(self, calls)

    def run_and_plan(self, calls: Sequence[Call]) -> Replay:
        """For a part of a plan, which may overwrite its own inputs. It makes each call once."""
        self._note(calls, recording := Recording([], [], []))
        while (replay := self._graph(recording)) is None:
            self._note(calls, recording := Recording([], [], [], dry=True))
        return replay

    def _compare_replay(self, start: Callable[[], None], outs: Sequence[Array]) -> None:
        """A new graph must restore, bit for bit, the last results of the direct launches."""
        device = self.device
        latest, room = [], _COMPARED_BYTES
        for out in reversed(outs):
            size = layout.byte_size(out.shape, out.dtype)
            if room > 0 and size and layout.is_dense(out, layout.order_of(out)):
                latest.append(device.view(out, layout.dense((size,), np.dtype(np.uint8))))
                room -= size

        def read() -> list[NDArray[np.uint8]]:
            copies = [np.empty(x.shape, np.uint8) for x in latest]
            for x, copy in zip(latest, copies, strict=True):
                device.download(x, copy)
            return copies

        with device.uncounted():
            direct = read()
            for x, values in zip(latest, direct, strict=True):
                device.upload(~values, x)
            start()
            if not all(map(np.array_equal, read(), direct)):
                raise DeviceError("its first replay differs from the same launches made directly")
            device.synchronize()


def _reshaped(old: Shape, strides: Shape, dtype: DType, new: Shape) -> Layout | None:
    return layout.reshaped(Layout(old, strides, dtype), new)
