"""The emulated device must punish the host's mistakes as a GPU would; and the host makes none."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends.base import Call
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.emulator.streams import Stream
from gpugraph.backends.cuda.runtime import uploads
from gpugraph.errors import DeviceError, PerformanceWarning

FLOAT = np.dtype(np.float32)
VALUES = np.arange(1000, dtype=FLOAT)


@pytest.fixture
def strict():
    return CudaBackend(EmulatedDevice(0))


def outcomes(attempt):
    """Whether `attempt` gave VALUES, over both ways in which the other streams may run."""
    return {np.array_equal(attempt(), VALUES) for _ in range(12)}


def test_work_runs_only_when_the_host_waits(strict):
    strict.full((4,), 1, FLOAT)
    event = strict.device.record()
    assert not event.done
    event.synchronize()
    assert event.done


@pytest.mark.parametrize("joined", [True, False])
def test_streams_are_ordered_only_by_events(strict, joined):
    device, other = strict.device, strict.device.new_stream()
    source = strict.from_host(VALUES)
    strict.synchronize()

    def attempt():
        with other:
            x, made = strict.copy(source), device.record()
        if joined:
            device.current_stream().wait_event(made)
        return strict.to_host(x)

    assert outcomes(attempt) == ({True} if joined else {True, False})


def test_turns_on_two_streams_do_not_overlap(strict):
    other, source, x = (
        strict.device.new_stream(),
        strict.from_host(VALUES),
        strict.from_host(VALUES),
    )

    def attempt():
        strict.fill(0, out=x)
        turn = strict.take_turn(None)
        with strict.device.counting() as counts:
            assert (strict.take_turn(turn), counts.synchronizations) == (turn, 0)
        with other:
            strict.take_turn(turn)
            result = strict.to_host(strict.copy(source, out=x))
        return np.minimum(result, strict.to_host(x))

    assert outcomes(attempt) == {True}


def test_memory_freed_under_another_stream_is_poisoned(strict):
    device, other = strict.device, strict.device.new_stream()

    def attempt():
        with other:
            x, made = strict.from_host(VALUES), device.record()
        device.current_stream().wait_event(made)
        copy = strict.copy(x)
        del x
        return strict.to_host(copy)

    assert False in outcomes(attempt)


def test_pinned_memory_freed_before_its_copy_is_poisoned(strict):
    pinned, x = strict.device.pinned(VALUES.shape, FLOAT), strict.empty(VALUES.shape, FLOAT)
    pinned[...] = VALUES
    strict.device.copy_bytes(x.data.ptr, pinned.ctypes.data, pinned.nbytes)
    del pinned
    assert np.isnan(strict.to_host(x)).all()


def test_exported_memory_outlives_its_array(strict):
    exported = np.from_dlpack(strict.from_host(VALUES))
    strict.synchronize()
    np.testing.assert_array_equal(exported, VALUES)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(uploads, "SMALL", 100)
    monkeypatch.setattr(uploads, "PIECE", 1024)


def feed(gpu):
    """Batches from one host buffer, each dropped while work on it is still queued."""
    batch, total = np.empty_like(VALUES), gpu.full(VALUES.shape, 0, FLOAT)
    for sign in (1, -1, 1):
        batch[...] = sign * VALUES
        total = gpu.elementwise("add", 2)(total, gpu.from_host(batch))
    return gpu.to_host(total)


def test_uploads_on_the_copy_stream_are_ordered(strict, small_pieces):
    assert outcomes(lambda: feed(strict)) == {True}


@pytest.mark.parametrize("omitted", [(Stream, "wait_event"), (uploads.Uploads, "_hold")])
def test_uploads_need_their_event_and_their_buffers(strict, small_pieces, monkeypatch, omitted):
    monkeypatch.setattr(*omitted, lambda *_: None)
    assert False in outcomes(lambda: feed(strict))


def test_a_large_upload_overtakes_queued_kernels_and_never_waits(strict, small_pieces):
    device = strict.device
    strict.full((4,), 1, FLOAT)
    earlier = device.record()
    with device.counting() as counts:
        x = strict.from_host(VALUES)
    assert counts.synchronizations == 0
    with device._uploads._stream:
        landed = device.record()
    while landed.stream.can_step():
        landed.stream.step()
    assert (landed.done, earlier.done) == (True, False)
    np.testing.assert_array_equal(strict.to_host(x), VALUES)


def test_uploads_wait_rather_than_lock_memory_without_limit(strict, small_pieces, monkeypatch):
    monkeypatch.setattr(uploads, "MOST_HELD", 2048)
    with strict.device.counting() as counts:
        x = strict.from_host(VALUES)
    assert counts.synchronizations == 1
    np.testing.assert_array_equal(strict.to_host(x), VALUES)


@pytest.mark.parametrize("rows", [1, 300])
def test_a_loader_sends_its_pinned_batches_without_a_copy_or_a_wait(
    emulated_device, monkeypatch, rows
):
    def batches():
        for i in range(5):
            yield [np.tile(VALUES + i, (rows, 1))]

    loader = gg.fluid.io.DataLoader.from_generator(capacity=2, return_list=True)
    loader.set_batch_generator(batches, gg.CUDAPlace(0))
    monkeypatch.setattr(emulated_device, "pinned", None)
    with emulated_device.counting() as counts:
        tensors = [x for (x,) in loader]
    assert (counts.uploads, counts.synchronizations) == (5, 0)
    for x, (expected,) in zip(tensors, batches(), strict=True):
        np.testing.assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize("rows", [3, 600, 5000])
def test_uploads_of_any_size_and_layout_arrive(gpu, rng, rows):
    x = rng.standard_normal((rows, 1001), FLOAT)
    for source in (x, x.T[::-1], x.astype(">f4")):
        np.testing.assert_array_equal(gpu.to_host(gpu.from_host(source)), source)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda gpu, x: gpu.empty((4,), FLOAT),
        lambda gpu, x: gpu.to_host(x),
        lambda gpu, x: gpu.device.upload(VALUES, x),
        lambda gpu, x: gpu.synchronize(),
        lambda gpu, x: gpu.device.current_stream().synchronize(),
    ],
    ids=["allocate", "download", "upload", "wait for the device", "wait for the stream"],
)
def test_a_capture_holds_only_launches(strict, misuse):
    x = strict.from_host(VALUES)
    with pytest.raises(DeviceError, match="while a CUDA Graph"), strict.device.capturing():
        misuse(strict, x)
    with strict.device.capturing() as steps:
        strict.fill(0, out=x)
    assert len(steps) == 1
    np.testing.assert_array_equal(strict.to_host(x), VALUES)


def test_a_graph_freezes_its_arguments_and_keeps_no_array_alive(strict):
    x, out = strict.from_host(VALUES), strict.empty(VALUES.shape, FLOAT)
    commands = strict.plan([Call("copy", (x,), out)]).recording.commands
    graph = strict.device.capture(commands)
    commands.clear()
    strict.fill(0, out=out)
    graph()
    np.testing.assert_array_equal(strict.to_host(out), VALUES)
    del x
    with pytest.raises(DeviceError, match="after memory that it uses was freed"):
        graph()


@pytest.mark.parametrize("spoil", [lambda c: c[::-1], lambda c: c[:1], lambda c: c[1:]])
def test_a_graph_that_differs_from_its_launches_is_dropped(gpu, monkeypatch, spoil):
    capture = gpu.device.capture
    monkeypatch.setattr(gpu.device, "capture", lambda commands: capture(spoil(commands)))
    x, middle, out = (gpu.from_host(VALUES + i) for i in range(3))
    with pytest.warns(PerformanceWarning, match="first replay differs"):
        replay = gpu.plan([Call("copy", (x,), middle), Call("copy", (middle,), out)])
    replay()
    np.testing.assert_array_equal(gpu.to_host(out), VALUES)
