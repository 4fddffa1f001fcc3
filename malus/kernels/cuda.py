"""Finds a GPU, and runs programs on it as CuPy kernels on the current stream."""

import math
import struct
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from malus.errors import DeviceError
from malus.kernels.cuda_source import generate_source
from malus.kernels.cuda_tiling import VECTOR_LENGTH, plan_tiling
from malus.kernels.cuda_values import VECTOR_TYPES
from malus.kernels.program import Program
from malus.kernels.replay import run_launch

OPTIONS = ("--fmad=false",)
"""The trace says which products are fused, so that a GPU gives the same bits as a CPU.

The exception is numbers below 1.2e-38, which CuPy's compiler options flush to zero, and those
that `BRANCHLESS_ARITHMETIC` names.
"""
_MAX_GRID_ROWS = 65_535

_pending_uploads: set[Any] = set()
"""The events of `record_upload` that were not yet complete at the last launch."""


def gpu_name() -> str:
    """The name of the current GPU, or a DeviceError that says what is missing."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import cupy
    except ImportError as error:
        raise DeviceError(
            f"no GPU: CuPy can't be imported ({str(error).strip().splitlines()[0]}). "
            "Install Malus with its cuda12 or cuda13 extra, or use device: cpu"
        ) from error
    try:
        runtime = cupy.cuda.runtime
        card = runtime.getDeviceProperties(runtime.getDevice())
        oldest = min(cupy.cuda.nvrtc.getSupportedArchs())
        runtime.memGetInfo()  # Makes a context, which fails if the card is full or reserved.
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"no GPU: CUDA reports {str(error).splitlines()[0]}. "
            "Check the card and its driver with nvidia-smi, or use device: cpu"
        ) from error
    name: str = card["name"].decode()
    if 10 * card["major"] + card["minor"] < oldest:
        raise DeviceError(
            f"no GPU: {name} has compute capability {card['major']}.{card['minor']}, and this "
            f"CUDA needs {oldest / 10}. The cuda12 extra goes down to 5.0. Or use device: cpu"
        )
    return name


def record_upload() -> None:
    """Make every later launch, on any stream, wait for the current stream's work so far."""
    cuda = sys.modules["cupy"].cuda
    _pending_uploads.add(cuda.get_current_stream().record(cuda.Event(disable_timing=True)))


def _order_after_uploads() -> None:
    stream = sys.modules["cupy"].cuda.get_current_stream()
    # An event from outside a graph capture can be neither queried nor waited for inside it.
    for event in () if stream.is_capturing() else list(_pending_uploads):
        if event.done:
            _pending_uploads.discard(event)
        else:
            stream.wait_event(event)


class CudaKernel:
    """A program, compiled as needed for each set of its arrays that is aligned for vectors."""

    def __init__(self, program: Program) -> None:
        self._program, self._tiling = program, plan_tiling(program)
        self._shape, self._batched = self._tiling.output_phase.shape, program.batched
        formats = ["f4x" if kind == "float" else "q" for _, kind in program.parameters]
        self._format = struct.Struct(f"<{''.join(formats)}q")
        # CuPy passes an array of one structure by value, which is faster than many scalars.
        self._argument_dtype = np.dtype([("words", np.int64, (self._format.size // 8,))])
        self._vector_arrays = _list_vector_arrays(program) if self._tiling.reach else []
        self._address_indices = [
            index for index, (name, _) in enumerate(program.parameters) if name.endswith("_address")
        ]
        self._variants: dict[frozenset[str], Any] = {}

    def __call__(
        self, numbers: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        enqueue = partial(self._enqueue, len(outputs[0]) if self._batched else 1)
        run_launch(enqueue, numbers, self._address_indices, (*inputs, *outputs))

    def _enqueue(self, sample_count: int, numbers: Sequence[Any]) -> None:
        """Launch on the current stream. `numbers` are the values of the program's parameters."""
        height, width = numbers[:2]
        aligned_arrays = frozenset(
            name
            for name, fields, vector_bytes in self._vector_arrays
            if width % VECTOR_LENGTH == 0 and math.gcd(*numbers[fields]) % vector_bytes == 0
        )
        if aligned_arrays not in self._variants:
            import cupy

            source = generate_source(self._program, self._tiling, aligned_arrays)
            self._variants[aligned_arrays] = cupy.RawKernel(source, "kernel", options=OPTIONS)
        tile_height, tile_width = self._shape.tile_size
        tile_row_count = -(-height // tile_height) * sample_count
        layer_count = -(-tile_row_count // _MAX_GRID_ROWS)
        grid = -(-width // tile_width), -(-tile_row_count // layer_count), layer_count
        if _pending_uploads:
            _order_after_uploads()
        argument = np.frombuffer(
            self._pack_arguments(numbers, tile_row_count), self._argument_dtype
        )
        self._variants[aligned_arrays](grid, (self._shape.thread_count,), (argument,))

    def _pack_arguments(self, numbers: Sequence[Any], tile_row_count: int) -> bytes:
        try:
            return self._format.pack(*numbers, tile_row_count)
        except OverflowError:  # Beyond float32's range a number rounds to infinity, as on the CPU.
            with np.errstate(over="ignore"):
                rounded = [np.float32(n) if isinstance(n, float) else n for n in numbers]
            return self._format.pack(*rounded, tile_row_count)


def _list_vector_arrays(program: Program) -> list[tuple[str, slice, int]]:
    """Return the name of each array that vectors can serve, and what its alignment depends on.

    That is the slice of the parameters from its address to its row stride, and a vector's bytes.
    """
    names = [name for name, _ in program.parameters]
    return [
        (
            array.name,
            slice(names.index(f"{array.name}_address"), names.index(f"{array.name}_column_stride")),
            VECTOR_LENGTH * np.dtype(array.dtype).itemsize,
        )
        for array in program.arrays
        if array.step == 1 and array.dtype in VECTOR_TYPES
    ]
