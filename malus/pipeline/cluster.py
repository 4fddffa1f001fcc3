"""Runs a job on a Dask cluster, whose workers see the inputs at the same paths."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import islice

from distributed import Client, KilledWorker
from distributed.comm import get_address_host_port

from malus import __version__
from malus.errors import DeviceError, FileError, MalusError
from malus.pipeline.jobs import Job, Plan, Result

_TASK_BYTES, _TASK_FRAMES = 32 << 20, 16
_AHEAD_BYTES = 256 << 20
"""Of results that may wait on each worker."""
_CONNECT_S, _WORKERS_S = 10, 60

_opened = threading.local()


def run_on_cluster(address: str, plan: Plan, job: Job, frames: range) -> Iterator[Result]:
    """Results in order. Dask runs the tasks of a worker that dies on another."""
    frame_bytes = sum(array.nbytes for array in job.like.values())
    size = min(max(_TASK_BYTES // frame_bytes, 1), _TASK_FRAMES)
    per_worker = min(max(_AHEAD_BYTES // (size * frame_bytes), 2), 8)
    plan, fingerprint = plan.absolute(), plan.fingerprint(job)
    try:
        get_address_host_port(address)  # A client that fails on this hangs on its way out.
        with Client(address, timeout=_CONNECT_S, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=_WORKERS_S)
            parts = (frames[start : start + size] for start in range(0, len(frames), size))
            tasks = (client.submit(_run, plan, fingerprint, part, pure=False) for part in parts)
            ahead = deque(islice(tasks, 1))
            while ahead:
                room = per_worker * len(client.nthreads()) - len(ahead)
                ahead.extend(islice(tasks, max(room, len(ahead) < 2)))
                yield from ahead.popleft().result()
    except (OSError, ValueError, KilledWorker, CancelledError) as error:
        if isinstance(error, MalusError):
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise DeviceError(
            f"the cluster at {address} failed: {reason}. "
            "Any finished frames are kept, and the same command goes on from there."
        ) from error


def _run(plan: Plan, fingerprint: str, frames: range) -> list[Result]:
    # A worker's thread keeps its job, so that the calibration is read and inverted only once.
    fresh = getattr(_opened, "fingerprint", None) != fingerprint
    _opened.fingerprint = None
    try:
        if fresh:
            _opened.job = plan.open()
            if plan.fingerprint(_opened.job) != fingerprint:
                raise FileError("its files or its version of Malus differ")
        job: Job = _opened.job
        results = [({n: a.copy() for n, a in maps.items()}, k) for maps, k in job.run(frames)]
    except FileError as error:
        raise DeviceError(
            f"a worker (Malus {__version__}) can't run this job: {str(error).rstrip('.')}. "
            "Workers need the same files at the same paths"
        ) from error
    _opened.fingerprint = fingerprint
    return results
