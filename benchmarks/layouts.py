"""Output arrays in each of the layouts that a kernel's stores have to be fast for."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from benchmarks.report import milliseconds
from malus.stream.publisher import Publisher
from malus.stream.wire import Plane

type Maps = Mapping[str, np.ndarray]

PAGE_BYTES = 4096


def allocate_maps(like: Maps, first_offset: int, offset_step: int) -> Maps:
    """Return arrays whose k-th plane starts `first_offset + k * offset_step` past a page."""
    maps, offset = {}, first_offset
    for name, array in like.items():
        *planes, height, width = array.shape
        plane_count, plane_bytes = math.prod(planes), height * width * array.itemsize
        pitch = -(-plane_bytes // PAGE_BYTES) * PAGE_BYTES + offset_step
        memory = np.ones(plane_count * pitch + PAGE_BYTES, np.uint8)
        start = (offset - memory.ctypes.data) % PAGE_BYTES
        rows = memory[start : start + plane_count * pitch].reshape(plane_count, pitch)
        maps[name] = rows[:, :plane_bytes].view(array.dtype).reshape(array.shape)
        offset += plane_count * offset_step
    return maps


@contextmanager
def open_layouts(like: Maps) -> Iterator[dict[str, Maps]]:
    """Yield maps of the same shapes and types, by the name of their layout."""
    planes = {name: Plane(array.shape, array.dtype) for name, array in like.items()}
    with Publisher("tcp://127.0.0.1:*", planes) as publisher:
        draft = publisher.reserve()
        yield {
            "equal offsets": allocate_maps(like, 0, 0),
            "unequal offsets": allocate_maps(like, 0, 320),
            "unaligned": allocate_maps(like, 16, 0),
            "publisher's buffers": dict(draft.arrays),
        }
        publisher.discard(draft)


def time_layouts(
    compute: Callable[..., Maps], *peers: Callable[[], Any], **options: Any
) -> tuple[dict[str, float], list[float]]:
    """Return the ms of `compute(out=...)` by layout, and of each peer, timed in turns."""
    with open_layouts(compute()) as layouts:
        works = {name: partial(compute, out=maps) for name, maps in layouts.items()}
        works["allocating"] = compute
        times = milliseconds(*works.values(), *peers, pause_s=0.3 * bool(peers), **options)
    return dict(zip(works, times, strict=False)), times[len(works) :]


def compare_layouts(
    label: str, compute: Callable[..., Maps], peer: Callable[[], Any], min_speedup: float | None
) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of a report. `min_speedup` over polanalyser holds for the slowest layout."""
    times, [peer_ms] = time_layouts(compute, peer)
    yield f"{label}: polanalyser, ms", peer_ms
    for layout, ms in times.items():
        yield f"{label}: Malus, {layout}, ms", ms
    target = () if min_speedup is None else (">", min_speedup)
    yield f"{label}: times faster, in the slowest layout", peer_ms / max(times.values()), *target
