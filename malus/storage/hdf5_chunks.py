"""Reads a large checksummed HDF5 dataset on several threads. HDF5 itself uses only one."""

import itertools
import math
import operator
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.kernels.cpu import for_each

MIN_BYTES = 16 << 20
"""Smaller datasets do not repay the threads."""
_CHECKSUM_BYTES = 4
_TASK_BYTES = 16 << 20
"""Each thread reads runs of chunks of this size, so that threads fault in different pages."""
_MAX_THREADS = 4


def read_chunks_in_parallel(dataset: Any) -> NDArray[Any] | None:
    """Read an h5py dataset whose only filter is Fletcher-32, and verify each chunk's checksum.

    Returns None if the dataset is small, is stored in any other way, or fails a checksum. The
    caller then reads it with HDF5, which reports any damage.
    """
    if dataset.nbytes < MIN_BYTES or not _has_supported_layout(dataset):
        return None
    from imagecodecs import h5checksum_fletcher32

    chunk_shape, dtype, chunks = dataset.chunks, dataset.dtype, list[Any]()
    dataset.id.chunk_iter(chunks.append)
    chunk_bytes = math.prod(chunk_shape) * dtype.itemsize
    stored_bytes = chunk_bytes + _CHECKSUM_BYTES
    grid = [range(0, length, step) for length, step in zip(dataset.shape, chunk_shape, strict=True)]
    # Every element must be written exactly once, because the result starts uninitialized.
    if (
        len(chunks) != math.prod(map(len, grid))
        or {chunk.chunk_offset for chunk in chunks} != set(itertools.product(*grid))
        or any(chunk.filter_mask or chunk.size != stored_bytes for chunk in chunks)
    ):
        return None
    descriptor = dataset.file.id.get_vfd_handle()
    result = np.empty(dataset.shape, dtype)
    failed_chunks: list[Any] = []

    def read_run(run: list[Any]) -> None:
        buffer = np.empty(stored_bytes, np.uint8)
        payload, checksum = buffer[:chunk_bytes], buffer[chunk_bytes:].view("<u4")
        values = payload.view(dtype).reshape(chunk_shape)
        for chunk in run:
            read_bytes = os.preadv(descriptor, [buffer], chunk.byte_offset)
            if read_bytes != stored_bytes or h5checksum_fletcher32(payload) != checksum[0]:
                failed_chunks.append(chunk)
                return
            ends = map(operator.add, chunk.chunk_offset, chunk_shape)
            target = result[tuple(map(slice, chunk.chunk_offset, ends))]
            target[...] = values[tuple(map(slice, target.shape))]  # Edge chunks are padded.

    run_length = max(_TASK_BYTES // chunk_bytes, 1)
    runs = (chunks[start : start + run_length] for start in range(0, len(chunks), run_length))
    for_each(read_run, runs, _MAX_THREADS)
    return None if failed_chunks else result


def _has_supported_layout(dataset: Any) -> bool:
    """Whether each chunk on disk is NumPy's representation of its values, then their checksum."""
    from h5py import h5t

    file = dataset.file
    return bool(
        hasattr(os, "preadv")
        and hasattr(dataset.id, "chunk_iter")
        and (file.mode, file.driver, file.userblock_size) == ("r", "sec2", 0)
        and dataset.fletcher32
        and dataset.id.get_create_plist().get_nfilters() == 1
        and dataset.id.get_type() == h5t.py_create(dataset.dtype)
    )
