"""Frames in GPU memory, between real processes: on a GPU, and with the host stand-in."""

import gc
import os
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice

import cbor2
import numpy as np
import pytest
import zmq

from malus.errors import DeviceError, StreamError, StreamTimeoutError
from malus.stream import device_buffers, session
from malus.stream.device_buffers import CudaDevice
from malus.stream.publisher import Publisher
from malus.stream.subscriber import Subscriber
from tests.stream.support import (
    ANY_PORT,
    PLANES,
    expected,
    intact,
    publish,
    python,
    wait_until,
    write_array,
)
from tests.support import host_cuda
from tests.support.backends import activate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA IPC is used on Linux only")

INSTALL_STAND_IN = """
import sys
from tests.support import host_cuda
sys.modules.update(host_cuda.modules())
"""
PUBLISHER_SCRIPT = """
import sys
from malus.stream import device_buffers
from malus.stream.publisher import Publisher
from tests.stream.support import PLANES, publish
downloads, download_planes = [], device_buffers.DeviceBuffer.download_planes
device_buffers.DeviceBuffer.download_planes = lambda *a: downloads.append(1) or download_planes(*a)
with Publisher(sys.argv[1], PLANES, device=device_buffers.CudaDevice()) as publisher:
    print(repr(publisher.endpoint))
    for line in sys.stdin:
        print(repr(eval(line)))
"""
SUBSCRIBER_SCRIPT = """
import sys, malus
from tests.stream.support import intact
with malus.Subscriber(sys.argv[1], every_frame=sys.argv[2] == "True", device="cuda") as frames:
    held = next(frames)
    print(frames.transport)
    for frame in frames:
        assert intact(frame)
    print(frame.sequence, intact(held))
"""


class RemotePublisher:
    """A publisher in a child process, which evaluates the expressions that it is sent."""

    def __init__(self, process):
        self.process, self.endpoint = process, process.stdout.readline().strip().strip("'")

    def evaluate(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    @property
    def subscribers(self):
        return int(self.evaluate("publisher.subscribers"))


class GpuEnvironment:
    """CuPy or its stand-in, with counts of this process's allocations and open handles."""

    def __init__(self, name, monkeypatch):
        activate(name, monkeypatch)
        self.is_real, self.cupy = name == "gpu", sys.modules["cupy"]
        self.calls, runtime = Counter(), self.cupy.cuda.runtime
        for function in ("malloc", "free", "ipcOpenMemHandle", "ipcCloseMemHandle"):
            monkeypatch.setattr(
                runtime, function, self._count(function, getattr(runtime, function))
            )

    @property
    def allocation_count(self):
        return self.calls["malloc"] - self.calls["free"]

    @property
    def open_handle_count(self):
        return self.calls["ipcOpenMemHandle"] - self.calls["ipcCloseMemHandle"]

    def start_process(self, script, *arguments):
        return python(INSTALL_STAND_IN * (not self.is_real) + script, *arguments)

    @contextmanager
    def start_publisher(self, endpoint=ANY_PORT):
        with self.start_process(PUBLISHER_SCRIPT, endpoint) as process:
            yield RemotePublisher(process)

    def _count(self, name, function):
        def call(*arguments):
            result = function(*arguments)
            self.calls[name] += 1
            return result

        return call


@pytest.fixture(params=["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    environment = GpuEnvironment(request.param, monkeypatch)
    yield environment
    gc.collect()
    assert (environment.allocation_count, environment.open_handle_count) == (0, 0)


@pytest.fixture
def stack(gpu, stack):
    """Closes before `gpu` looks for leaks."""
    return stack


@pytest.fixture
def remote(gpu, stack):
    return stack.enter_context(gpu.start_publisher())


@pytest.fixture
def device_publisher(gpu, stack):
    publisher = stack.enter_context(Publisher(ANY_PORT, PLANES, device=CudaDevice()))
    yield publisher
    publisher.check()


@pytest.fixture
def downloads(monkeypatch):
    """The names of the planes that this process's publisher has downloaded."""
    names_seen, download_planes = Counter(), device_buffers.DeviceBuffer.download_planes

    def download_and_count(buffer, names, host):
        names_seen.update(set(names) - buffer.downloaded_names)
        download_planes(buffer, names, host)

    monkeypatch.setattr(device_buffers.DeviceBuffer, "download_planes", download_and_count)
    return names_seen


@pytest.mark.parametrize("every_frame", [False, True])
def test_frames_reach_another_process_without_a_download(gpu, remote, subscribe, every_frame):
    options = {"device": "cuda", "every_frame": every_frame}
    whole, picked = (
        subscribe(remote, **options),
        subscribe(remote, region=(1, 0, 4, 3), step=2, **options),
    )
    held = []
    for _ in range(40):
        remote.evaluate("publish(publisher)")
        held.append((next(whole), next(picked)))
    assert (whole.transport, picked.transport) == ("cuda", "cuda")
    assert remote.evaluate("len(downloads)") == "0"
    assert [frame.sequence for frame, _ in held] == list(range(40))
    for frame, picked_frame in held:
        assert intact(frame) and intact(picked_frame, np.s_[..., 0:3:2, 1:5:2])
        for array in (*frame.values(), *picked_frame.values()):
            assert isinstance(array, gpu.cupy.ndarray) and array.flags.c_contiguous
    assert gpu.calls["ipcOpenMemHandle"] < 40  # A buffer is opened once, not for each frame.


def test_writes_to_a_frame_reach_no_other_subscriber(remote, subscribe):
    writer, reader = subscribe(remote, device="cuda"), subscribe(remote, device="cuda")
    host_reader = subscribe(remote)
    remote.evaluate("publish(publisher)")
    earlier = next(reader)
    for array in next(writer).values():
        write_array(array, np.zeros(array.shape, array.dtype))
    assert intact(earlier) and intact(next(host_reader))
    assert intact(next(subscribe(remote, device="cuda")))


@pytest.mark.parametrize("unread_count", [0, 3])
def test_frames_survive_a_killed_publisher_and_a_restart(
    gpu, remote, subscribe, monkeypatch, unread_count
):
    monkeypatch.setattr(session, "_UNMAP_AFTER_SILENCE_S", 0.7)
    frames, held = subscribe(remote, device="cuda", every_frame=True), []
    for _ in range(12):
        remote.evaluate("publish(publisher)")
        held.append(next(frames))
    remote.evaluate(f"publish(publisher, {unread_count})")
    remote.process.kill()
    remote.process.wait()
    frames.timeout = 1.5
    with pytest.raises(StreamTimeoutError):
        next(frames)  # The memory of a dead process is not read.
    assert gpu.open_handle_count == 0
    frames.timeout = 0.1
    with gpu.start_publisher(remote.endpoint) as restarted:
        while not restarted.subscribers:
            with pytest.raises(StreamTimeoutError):
                next(frames)
        restarted.evaluate("publish(publisher)")
        frames.timeout = 20
        held.append(next(frames))
        assert frames.transport == "cuda"
    assert held[-1].run != held[0].run
    assert all(map(intact, held))


@pytest.mark.parametrize("every_frame", [False, True])
def test_last_frames_arrive_after_their_buffers_were_freed(remote, subscribe, every_frame):
    frames = subscribe(remote, device="cuda", every_frame=every_frame)
    for _ in range(10):  # Opens the buffers that the last frames will be in.
        remote.evaluate("publish(publisher)")
        assert intact(next(frames))
    remote.evaluate("publish(publisher, 10), publisher.close(finished=True)")
    received = list(frames)
    assert [f.sequence for f in received] == (list(range(10, 20)) if every_frame else [19])
    assert all(map(intact, received))


def test_handles_of_retired_buffers_are_closed(gpu, remote, subscribe):
    frames = subscribe(remote, device="cuda", every_frame=True)
    for names in ["s0", "mueller", "saturated"] * 4:
        remote.evaluate(f"publisher.set_planes({{{names!r}: PLANES[{names!r}]}})")
        remote.evaluate("publish(publisher, 8)")
        assert all(list(frame) == [names] and intact(frame) for frame in islice(frames, 8))
    assert frames.transport == "cuda"
    assert gpu.calls["ipcOpenMemHandle"] > 90 and gpu.open_handle_count < 30


@pytest.mark.parametrize("every_frame", [False, True])
def test_frozen_gpu_subscriber_stalls_nobody(gpu, device_publisher, subscribe, every_frame):
    publisher = device_publisher
    with gpu.start_process(SUBSCRIBER_SCRIPT, publisher.endpoint, str(every_frame)) as process:
        wait_until(lambda: publisher.subscribers == 1, 60)
        publish(publisher)
        assert process.stdout.readline() == "cuda\n"
        os.kill(process.pid, signal.SIGSTOP)
        healthy = subscribe(publisher)
        for number in range(1, 151):
            publish(publisher)
            while (frame := next(healthy)).sequence < number:
                pass
        assert intact(frame)
        assert gpu.allocation_count < (publisher.capacity if every_frame else 0) + 18
        os.kill(process.pid, signal.SIGCONT)
        wait_until(lambda: publisher.backlog == 0, 60)
        publisher.close(finished=True)
        assert process.stdout.readline() == "150 True\n"


def test_killed_gpu_subscriber_leaves_no_buffers_behind(gpu, device_publisher):
    publisher, idle_count = device_publisher, gpu.allocation_count
    with gpu.start_process(SUBSCRIBER_SCRIPT, publisher.endpoint, "True") as process:
        wait_until(lambda: publisher.subscribers == 1, 60)
        publish(publisher, 5)
        assert process.stdout.readline() == "cuda\n"
    publish(publisher, 30)
    wait_until(lambda: publisher.subscribers == 0 and gpu.allocation_count <= idle_count + 1)


def test_only_planes_that_are_sent_to_the_host_are_downloaded(
    device_publisher, subscribe, downloads, shared
):
    publish(device_publisher, 20)
    first, second = (subscribe(device_publisher, outputs="s0", shared_memory=shared) for _ in "ab")
    publish(device_publisher, 20)
    assert not downloads
    frames = [next(first), next(second)]
    assert [(frame.sequence, intact(frame)) for frame in frames] == [(39, True)] * 2
    assert downloads == {"s0": 1}
    assert intact(
        next(subscribe(device_publisher, outputs=["mueller", "s0"], shared_memory=shared))
    )
    assert downloads == {"s0": 1, "mueller": 1}


def test_host_subscribers_never_get_pixels_of_an_earlier_frame(device_publisher, stack, shared):
    generator = np.random.default_rng(0)
    for _ in range(40):
        publish(device_publisher, generator.integers(1, 4))
        outputs = generator.permutation(list(PLANES))[: generator.integers(1, 4)].tolist()
        with Subscriber(device_publisher.endpoint, outputs, 5, shared_memory=shared) as frames:
            assert intact(next(frames))


def test_every_frame_host_subscriber_gets_all_in_order(device_publisher, subscribe, shared):
    frames = subscribe(device_publisher, every_frame=True, shared_memory=shared)
    publish(device_publisher, 40)
    received = [(frame.sequence, intact(frame)) for frame in islice(frames, 25)]
    device_publisher.close(finished=True)
    received += [(frame.sequence, intact(frame)) for frame in frames]
    assert received == [(number, True) for number in range(40)]


def test_plain_reader_gets_downloads_only_while_subscribed(device_publisher, downloads):
    with zmq.Context.instance().socket(zmq.SUB) as reader:
        reader.subscribe(b"frame")
        reader.connect(device_publisher.pub_endpoint)
        sequences = []
        while len(sequences) < 10:
            publish(device_publisher)
            if reader.poll(50):
                _, encoded, *buffers = reader.recv_multipart()
                sequences.append(cbor2.loads(encoded)["sequence"])
                assert buffers == [expected(name, sequences[-1]).tobytes() for name in PLANES]
    assert sequences == sorted(set(sequences))

    def publishes_without_download():
        total = downloads.total()
        publish(device_publisher, 3)
        time.sleep(0.1)
        return downloads.total() == total

    wait_until(publishes_without_download)


@pytest.mark.parametrize("has_device", [False, True], ids=["cpu publisher", "same process"])
def test_frames_are_uploaded_where_ipc_cannot_serve(gpu, stack, subscribe, shared, has_device):
    device = CudaDevice() if has_device else None
    publisher = stack.enter_context(Publisher(ANY_PORT, PLANES, device=device))
    frames, held = subscribe(publisher, device="cuda", step=2, shared_memory=shared), []
    for _ in range(10):
        publish(publisher)
        held.append(next(frames))
    assert frames.transport == ("shared" if shared else "tcp")
    assert all(intact(frame, np.s_[..., ::2, ::2]) for frame in held)
    assert all(isinstance(array, gpu.cupy.ndarray) for array in held[0].values())


@pytest.mark.parametrize("accepted_count", [0, 1], ids=["probe", "buffer"])
def test_frames_are_uploaded_if_cuda_refuses_a_handle(
    gpu, remote, subscribe, monkeypatch, accepted_count
):
    open_handle = gpu.cupy.cuda.runtime.ipcOpenMemHandle

    def open_or_refuse(handle):
        is_accepted = gpu.calls["ipcOpenMemHandle"] < accepted_count
        return open_handle(handle if is_accepted else b"0 0 invalid".ljust(64))

    monkeypatch.setattr(gpu.cupy.cuda.runtime, "ipcOpenMemHandle", open_or_refuse)
    frames = subscribe(remote, device="cuda")
    remote.evaluate("publish(publisher)")
    frame = next(frames)
    assert (frames.transport, frame.sequence, intact(frame)) == ("shared", 0, True)
    assert isinstance(frame["s0"], gpu.cupy.ndarray)


@pytest.mark.parametrize("gpu", ["cuda-on-host"], indirect=True)
def test_subscriber_on_another_card_gets_uploads_to_that_card(gpu, remote, subscribe):
    frames = subscribe(remote, device="cuda:1")
    remote.evaluate("publish(publisher)")
    frame = next(frames)
    assert (frames.transport, frame["s0"].device.id, intact(frame)) == ("shared", 1, True)
    with pytest.raises(DeviceError, match="'cuda:2' does not exist"):
        Subscriber(remote.endpoint, device="cuda:2")


@pytest.mark.parametrize("gpu", ["cuda-on-host"], indirect=True)
def test_next_frame_waits_for_work_queued_on_any_stream(gpu, remote, subscribe):
    frames, side_stream, finished = subscribe(remote, device="cuda"), host_cuda.Stream(), []
    side_stream.queue.append(lambda: finished.append(True))
    remote.evaluate("publish(publisher)")
    assert intact(next(frames)) and finished


def test_subscriber_reads_on_after_running_out_of_gpu_memory(gpu, remote, subscribe, monkeypatch):
    def refuse_allocation(*_):
        raise MemoryError

    frames = subscribe(remote, device="cuda")
    remote.evaluate("publish(publisher)")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(gpu.cupy, "empty", refuse_allocation)
        next(frames)
    remote.evaluate("publish(publisher)")
    frame = next(frames)
    assert (frames.transport, frame.sequence, frame.skipped, intact(frame)) == ("cuda", 1, 1, True)


@pytest.mark.parametrize("gpu", ["cuda-on-host"], indirect=True)
def test_full_card_refuses_a_queue_and_the_run_goes_on(gpu, stack, subscribe, monkeypatch):
    allocate, max_count = gpu.cupy.cuda.runtime.malloc, 3

    def allocate_within_limit(nbytes):
        if gpu.allocation_count >= max_count:
            raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
        return allocate(nbytes)

    monkeypatch.setattr(gpu.cupy.cuda.runtime, "malloc", allocate_within_limit)
    with pytest.raises(DeviceError, match=r"MB on the GPU.*out of memory.*fewer outputs"):
        Publisher(ANY_PORT, PLANES, device=CudaDevice())
    max_count = 12
    publisher = stack.enter_context(Publisher(ANY_PORT, PLANES, device=CudaDevice()))
    with pytest.raises(StreamError, match=r"queue of every_frame=True.*out of memory"):
        next(Subscriber(publisher.endpoint, timeout=10, every_frame=True))
    wait_until(lambda: gpu.allocation_count == 7)
    max_count = 100
    frames = subscribe(publisher, every_frame=True)
    publish(publisher)
    assert intact(next(frames))
    publisher.check()


@pytest.mark.parametrize("gpu", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_torch_shares_frames_and_its_queued_work_sees_them_intact(gpu, remote, subscribe):
    if not find_spec("torch"):
        pytest.skip("needs the extra train")
    import torch

    frames, side_stream, copies = subscribe(remote, device="cuda"), torch.cuda.Stream(), []
    for _ in range(10):
        remote.evaluate("publish(publisher)")
        array = next(frames)["s0"]
        with torch.cuda.stream(side_stream):
            tensor = torch.from_dlpack(array)
            assert tensor.data_ptr() == array.data.ptr
            torch.cuda._sleep(40_000_000)  # The frame is released long before this copy runs.
            copies.append(tensor.clone())
        del array, tensor
    torch.cuda.synchronize()
    for number, copy in enumerate(copies):
        np.testing.assert_array_equal(copy.cpu().numpy(), expected("s0", number))


@pytest.mark.parametrize("gpu", ["cuda-on-host"], indirect=True)
def test_cuda_subscriber_without_cupy_says_what_to_install(publisher, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"no GPU.*cuda12"):
        Subscriber(publisher.endpoint, device="cuda")
