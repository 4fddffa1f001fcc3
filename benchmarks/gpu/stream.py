"""A live pipeline on the GPU, from a simulated 5 MP camera to a subscriber in another process.

Latency runs from the moment a frame is due at the camera until `next` returns it. It includes the
source's copy of the frame into the pipeline's buffer, which a GenICam camera needs too.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import NamedTuple

import cupy
import cupyx
import numpy as np

import malus
from benchmarks.live import serving
from benchmarks.report import milliseconds
from malus.acquisition.simulated.sensor import VARIATIONS

HEIGHT, WIDTH = 2048, 2448
FLOOD_FPS, TARGET_FPS, CAMERA_FPS = 1600, 1000, 75
WARM_UP_S, DURATION_S = 0.5, 2.0
MODEL_SCRIPT = """
import sys, time, torch
model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(8))).cuda()
batch = torch.zeros(4, 64, 512, 512, device="cuda")
with torch.no_grad():
    print(model(batch).sum().item(), flush=True)
    for line in sys.stdin:
        end = time.monotonic() + float(line)
        while time.monotonic() < end:
            model(batch).sum().item()
        print("idle", flush=True)
"""


class Run(NamedTuple):
    transport: str
    fps: float
    missed_count: int
    """Lost before the publisher, or skipped after it."""
    median_ms: float
    p99_ms: float
    median_until_sent_ms: float
    """The pipeline's share of the latency."""


def receive_frames(endpoint: str, device: str) -> Run:
    """Take every frame for DURATION_S, after a warm-up."""
    samples = []
    with malus.Subscriber(endpoint, timeout=30, every_frame=True, device=device) as frames:
        next(frames)
        start_ns = time.time_ns() + WARM_UP_S * 1e9
        for frame in frames:
            if (now_ns := time.time_ns()) >= start_ns:
                samples.append(
                    (now_ns, frame.arrival_ns, frame.sent_ns, frame.skipped + frame.lost)
                )
            if now_ns > start_ns + DURATION_S * 1e9 and len(samples) > 1:
                break
        transport = frames.transport
    received_ns, arrival_ns, sent_ns, missed_counts = np.array(samples).T
    return Run(
        transport,
        (len(samples) - 1) * 1e9 / (received_ns[-1] - received_ns[0]),
        missed_counts.sum(),
        *np.percentile((received_ns - arrival_ns) / 1e6, [50, 99]),
        np.median(sent_ns - arrival_ns) / 1e6,
    )


@contextmanager
def start_model() -> Iterator[Callable[[str], Run] | None]:
    """Yield a function that measures a GPU subscriber while a torch model fills the card.

    Yield None if torch is missing or cannot use the GPU.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", MODEL_SCRIPT], **pipes) as model:

        def receive_beside_model(endpoint: str) -> Run:
            print(WARM_UP_S + DURATION_S + 1.5, file=model.stdin, flush=True)
            run = receive_frames(endpoint, "cuda")
            model.stdout.readline()
            return run

        try:
            yield receive_beside_model if model.stdout.readline() else None
        finally:
            model.kill()


def measure_bus_fps() -> float:
    """Return how many frames of three maps a second the bus can download."""
    maps = cupy.zeros((3, HEIGHT, WIDTH), np.float32)
    host_maps = cupyx.empty_pinned(maps.shape, maps.dtype)
    return 1e3 / milliseconds(lambda: maps.get(out=host_maps), rounds=2)[0]


def measure_camera_copy_ms() -> float:
    frames = cycle(np.ones((VARIATIONS, HEIGHT, WIDTH), np.uint8))
    targets = cycle(cupyx.empty_pinned((6, HEIGHT, WIDTH), np.uint8))
    return milliseconds(lambda: np.copyto(next(targets), next(frames)), rounds=2)[0]


def measure_rows() -> Iterator[tuple]:
    yield "frames a second that the bus allows", (bus_fps := measure_bus_fps())
    yield "the source's copy of a frame on the host, ms", measure_camera_copy_ms()
    with ExitStack() as stack:
        stacks = {
            fps: stack.enter_context(ExitStack()) for fps in (FLOOD_FPS, TARGET_FPS, CAMERA_FPS)
        }

        def start_pipeline(fps: int) -> str:
            source = {"type": "simulated_dofp", "height": HEIGHT, "width": WIDTH, "fps": fps}
            return stacks[fps].enter_context(serving({"source": source, "device": "cuda"})).endpoint

        # They start side by side, and each is idle until its first subscriber.
        with ThreadPoolExecutor(len(stacks)) as pool:
            endpoints = pool.map(start_pipeline, stacks)
            receive_beside_model = stack.enter_context(start_model())
            flood_endpoint, target_endpoint, camera_endpoint = endpoints

        run = receive_frames(flood_endpoint, "cuda")
        yield "GPU subscriber: uses CUDA IPC", int(run.transport == "cuda"), ">", 0
        yield f"GPU subscriber: frames a second, of {FLOOD_FPS}", run.fps, ">", TARGET_FPS
        run = receive_frames(flood_endpoint, "cpu")
        yield "host subscriber: % of the bus's rate", 100 * run.fps / bus_fps, ">", 80
        if receive_beside_model:
            yield "beside a torch model: frames a second", receive_beside_model(flood_endpoint).fps
        stacks[FLOOD_FPS].close()

        for fps, endpoint in ((TARGET_FPS, target_endpoint), (CAMERA_FPS, camera_endpoint)):
            run, name = receive_frames(endpoint, "cuda"), f"GPU subscriber at {fps} fps"
            yield f"{name}: frames lost or skipped", run.missed_count
            yield f"{name}: median latency, ms", run.median_ms
            yield f"{name}: of that, until the frame is sent, ms", run.median_until_sent_ms
            yield f"{name}: p99 latency, ms", run.p99_ms, "<", 1
            stacks[TARGET_FPS].close()
        run = receive_frames(camera_endpoint, "cpu")
        yield f"host subscriber at {CAMERA_FPS} fps: p99 latency, ms", run.p99_ms
        if receive_beside_model:
            run = receive_beside_model(camera_endpoint)
            yield f"beside a torch model at {CAMERA_FPS} fps: p99 latency, ms", run.p99_ms
        else:
            print("Install torch with CUDA to time the stream beside a model.")
