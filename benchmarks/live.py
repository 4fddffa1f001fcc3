"""The demos from end to end, with the publisher and the subscriber in separate processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import malus
from benchmarks import inputs
from benchmarks.report import show


class Run(NamedTuple):
    fps: float
    lost: int
    """Dropped before the publisher, or skipped after it."""
    median_ms: float
    p99_ms: float
    """From a frame's arrival until the subscriber has it."""


class Served(NamedTuple):
    endpoint: str
    process: subprocess.Popen


@contextmanager
def serving(config: dict, *flags: str) -> Iterator[Served]:
    """`malus run` in a folder of its own. It waits for one subscriber."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "errors").open("w+") as errors:
        stream = {"endpoint": "tcp://127.0.0.1:*", "wait_for_subscribers": 1}
        (path := Path(folder, "config.yaml")).write_text(json.dumps(config | {"stream": stream}))
        command = [sys.executable, "-m", "malus", "run", path, "--headless", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
        with subprocess.Popen(command, cwd=folder, **pipes) as process:
            try:
                endpoints = (line.split()[-1] for line in process.stdout if "tcp://" in line)
                if not (endpoint := next(endpoints, None)):
                    process.wait()
                    sys.exit(f"malus run failed:\n{Path(errors.name).read_text()}")
                yield Served(endpoint, process)
            finally:
                process.terminate()
                process.communicate()


def stream(source: dict, seconds: float, *flags: str, device: str = "cpu", **processing) -> Run:
    config = {"source": source, "processing": processing, "device": device}
    with serving(config, *flags) as (endpoint, process):
        run = _receive(endpoint, seconds)
    # A recording that lost frames shows in the exit status, where terminating leaves one.
    return run._replace(lost=run.lost + (os.name == "posix" and process.returncode != 0))


def _receive(endpoint: str, seconds: float) -> Run:
    ages, start = [], None
    with malus.Subscriber(endpoint, timeout=30, every_frame=True) as frames:
        for frame in frames:
            now = time.time_ns()
            ages.append((now - frame.arrival_ns) / 1e6)
            start = start or now
            if now - start > seconds * 1e9:
                break
    lost = frame.frame_id + 1 - len(ages)
    return Run((len(ages) - 1) * 1e9 / (now - start), lost, *np.percentile(ages, [50, 99]))


def highest_rate(source: dict, start: float, *flags: str, device: str = "cpu") -> float:
    """The highest rate, in steps of a sixth, that loses no frame in 5 s."""
    held, fps = 0, start
    while fps < 10_000 and not stream(source | {"fps": fps}, 5, *flags, device=device).lost:
        held, fps = fps, round(fps * 7 / 6)
    return held


def measure_replay():
    """The real mono frames, from their PNG files in a loop."""
    if not list((directory := inputs.DATA / "mosaics").glob("mono_*.png")):
        print(f"{directory} has no mono_*.png, so their replay is not timed")
        return
    source = {"type": "files", "path": str(directory / "mono_*.png"), "fps": 75, "loop": True}
    run = stream(source, 20)
    yield "replay of PNG files for 20 s: frames a second", run.fps, ">", 0.995 * 75
    yield "replay of PNG files: frames lost", run.lost, "<", 1
    yield "replay of PNG files: p99 latency, ms", run.p99_ms


def rows():
    yield from measure_replay()
    for name, fps, seconds in (("dofp", 75, 60), ("mueller", 100, 20)):
        source = {"type": f"simulated_{name}"}
        run = stream(source, seconds)
        yield f"{name} for {seconds} s: frames a second", run.fps, ">", 0.995 * fps
        yield f"{name}: frames lost", run.lost, "<", 1
        yield f"{name}: median latency, ms", run.median_ms
        yield f"{name}: p99 latency, ms", run.p99_ms, "<", 15
        turned = stream(source, 5, transform={"rotate": 30})
        yield f"{name}, turned by 30 degrees: frames a second", turned.fps, ">", 0.995 * fps
        yield f"{name}: highest rate with no loss", highest_rate(source, 1.5 * fps)
        recording = highest_rate(source, 0.75 * fps, "--record", "run.h5")
        yield f"{name}: highest rate with no loss while recording", recording


if __name__ == "__main__":
    sys.exit(show(rows()))
