"""Timers for work that a GPU runs asynchronously."""

import statistics
import time
from collections.abc import Callable, Sequence

import cupy


def time_graph_ms(calls: Sequence[Callable[[], object]], repeat_count: int = 5) -> float:
    """Return the median device time of one call, without Python's time to launch it.

    The calls are captured into one CUDA graph, `repeat_count` times over. Pass several calls with
    buffers of their own, so that the card's cache does not hold a call's data from the last one.
    """
    stream, start, end = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(), cupy.cuda.Event()
    cupy.cuda.Device().synchronize()
    with stream:
        for call in calls:
            call()
        stream.begin_capture()
        try:
            for call in [*calls] * repeat_count:
                call()
        finally:
            graph = stream.end_capture()
        times_ms = []
        for _ in range(9):
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times_ms.append(cupy.cuda.get_elapsed_time(start, end))
    return statistics.median(times_ms) / (repeat_count * len(calls))


def time_call_ms(call: Callable[[], object], duration_s: float = 0.15) -> float:
    """Return the median wall time of one call among consecutive ones, Python's share included.

    The call may use CuPy or torch, on any stream of the current device.
    """

    def time_batch_s(call_count: int) -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) / call_count

    time_batch_s(2)
    call_count = max(int(duration_s / 5 / time_batch_s(1)), 1)
    return 1e3 * statistics.median(time_batch_s(call_count) for _ in range(5))
