"""Compiles programs to vector code with LLVM, and runs them on threads without the GIL."""

import ctypes
import os
import re
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from malus.errors import InputError
from malus.kernels.cpu_lowering import lower_program
from malus.kernels.cpu_stages import StagePlan
from malus.kernels.llvm_loops import QUEUE, Printer, StoreMode, Variant
from malus.kernels.llvm_scratch import LINE_BYTES, MAX_UNROLLED_LANES
from malus.kernels.llvm_values import get_phase_mask
from malus.kernels.memory import aligned_empty
from malus.kernels.program import Program, ordered
from malus.kernels.values import COLUMN, ROW

_WORK_PER_THREAD = 6_000_000
"""Pixels times operations, with loads and stores counting extra. Less isn't worth a thread."""
CACHE_BYTES = 16 << 20
"""Larger outputs get non-temporal stores, which saves reading them first."""
MIN_SPECIALISED_PIXELS = 1 << 17
"""On a smaller image, the code for large ones would not repay its time to compile."""
_MIN_BUFFERED_BYTES = 512
"""In a shorter row of a tile, the partial cache lines at both ends outweigh the whole ones."""
_EXTENT_FIELDS = ("height", "row_stride", "width", "column_stride")
_VALUES_PER_GATHER = 12
"""With fewer, gathers set the pace."""


class Target(NamedTuple):
    """The processor to compile for, in LLVM's words."""

    name: str
    features: str

    @property
    def lanes(self) -> int:
        return 16 if "+avx512bw" in self.features else 8

    @property
    def has_avx(self) -> bool:
        """AVX is what the non-temporal stores and the unrolling are tuned for."""
        return "+avx" in self.features


@cache
def host() -> Target:
    """This processor, without AVX-512 if MALUS_MAX_ISA is avx2."""
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features().flatten()
    if limit := os.environ.get("MALUS_MAX_ISA"):
        if limit != "avx2":
            raise InputError(f"MALUS_MAX_ISA is {limit!r}: set it to avx2, or unset it")
        features = re.sub(r"\+(avx512|avx10|amx|evex)", r"-\1", features)
    return Target(llvm.get_host_cpu_name(), features)


def thread_count() -> int:
    """MALUS_THREADS, else the number of cores that this process may use."""
    if wanted := os.environ.get("MALUS_THREADS"):
        if not wanted.isdecimal() or int(wanted) < 1:
            raise InputError(f"MALUS_THREADS is {wanted!r}: set it to a positive whole number")
        return int(wanted)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_loader_worker() -> bool:
    """Whether this process is a worker of a torch DataLoader. It doesn't import torch."""
    ask = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return ask is not None and ask() is not None


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="malus-kernel")


_compiling = threading.Lock()
_local = threading.local()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )
    os.register_at_fork(after_in_child=_pool.cache_clear)


class _Code:
    def __init__(self, printer: Printer, target: Target) -> None:
        import llvmlite.binding as llvm

        text = printer.text()
        with _compiling:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu=target.name, features=target.features, opt=2, jit=True
            )
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
            self._engine.finalize_object()
            address = self._engine.get_function_address("kernel")
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)
        self._scratch_bytes = printer.scratch_bytes

    def run(self, arguments: Any, _keep_alive: object) -> None:
        if getattr(_local, "size", -1) < self._scratch_bytes:
            _local.scratch = aligned_empty((self._scratch_bytes,), np.uint8)
            _local.scratch.fill(0)
            _local.size, _local.address = self._scratch_bytes, _local.scratch.ctypes.data
        self._function(arguments, _local.address)


class CpuKernel:
    """A program, compiled as needed for narrow, ordinary and very large images."""

    def __init__(self, program: Program) -> None:
        values = list(ordered(program.results))
        names, kinds = zip(*QUEUE, *program.parameters, strict=True)
        self._program, self._target = program, host()
        moved = len(program.stores) + sum(value.op == "load" for value in values)
        self._cost = len(values) + 4 * moved
        self._format = struct.Struct("".join("d" if kind == "float" else "q" for kind in kinds))
        self._fewest_lanes = max((len(v.detail[-1]) for v in values if v.op == "word"), default=1)
        gathered = [value.detail[0] for value in values if value.op == "gather"]
        self._extent_indices = [
            [names.index(array.field(name)) - len(QUEUE) for name in _EXTENT_FIELDS]
            for array in set(gathered)
        ]
        # Each lane of a gather takes a register for its offset, and there are too few for 16.
        # That matters less than the wider arithmetic, if there is enough of that.
        mostly_gathers = len(values) < _VALUES_PER_GATHER * len(gathered)
        self._lanes = 8 if mostly_gathers else self._target.lanes
        self._has_stages = bool(gathered or StagePlan(program).passes)
        self._has_phases = any(get_phase_mask(v, index) for v in values for index in (ROW, COLUMN))
        transposed = any(array.transposed for array in program.arrays)
        # What a tile reads again, its source's rows or its stages, has to stay in the cache.
        if gathered:
            plane_count = len({value.detail[:2] for value in values if value.op == "gather"})
            self._tile = 512, 256 if plane_count <= 4 else 128
        elif self._has_stages:
            self._tile = 128, 256 if transposed else 512
        elif transposed:
            self._tile = 256, 32
        else:
            self._tile = 64, 4096
        self._threads = thread_count()
        self._variants: dict[tuple[Variant, bool], _Code] = {}

    def __call__(self, numbers: Sequence[float], inputs: object, outputs: Sequence[Any]) -> None:
        height, width = int(numbers[0]), int(numbers[1])
        sample_count = len(outputs[0]) if self._program.batched else 1
        variant = self._choose_variant(sample_count * height, width, outputs)
        tile_height, tile_width = self._tile
        work = sample_count * height * width * self._cost
        threads = min(self._threads, 1 + work // _WORK_PER_THREAD)
        if threads > 1 and in_loader_worker():  # The other workers have the other cores.
            threads = 1
        min_width = MAX_UNROLLED_LANES if variant.unrolled else variant.lanes
        across = (width - min_width) // tile_width + 1
        if threads > 1:  # Enough tiles for the threads to finish together.
            tile_height = min(tile_height, -(-sample_count * height * across // (8 * threads)))
        tiles = sample_count * across * -(-height // tile_height)
        packed = self._format.pack(0, tiles, across, tile_height, *numbers)
        arguments = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
        code = self._get_code(variant, self._offsets_fit_int32(numbers))
        share(code.run, (arguments, (inputs, outputs)), min(threads, tiles))

    def _get_code(self, variant: Variant, staged_offsets: bool) -> _Code:
        if (key := (variant, staged_offsets)) not in self._variants:
            program = lower_program(self._program, staged_offsets=staged_offsets)
            self._variants[key] = _Code(Printer(program, variant), self._target)
        return self._variants[key]

    def _offsets_fit_int32(self, numbers: Sequence[float]) -> bool:
        return all(
            abs(numbers[height] * numbers[down]) + abs(numbers[width] * numbers[across]) < 2**31
            for height, down, width, across in self._extent_indices
        )

    def _choose_variant(self, row_count: int, width: int, outputs: Sequence[Any]) -> Variant:
        lanes, tile_width = self._lanes, self._tile[1]
        if width < lanes:
            return Variant(self._fewest_lanes, tile_width)
        if width < MAX_UNROLLED_LANES or row_count * width < MIN_SPECIALISED_PIXELS:
            return Variant(lanes, tile_width)
        return Variant(
            lanes,
            tile_width,
            self._choose_store_mode(width, outputs),
            unrolled=self._has_stages and self._target.has_avx,
            row_phases=self._has_phases,
            column_phases=self._has_phases and width % 4 == 0,
        )

    def _choose_store_mode(self, width: int, outputs: Sequence[Any]) -> StoreMode:
        """Non-temporal stores are fast only if each cache line is completed before the next.

        A line that is left half written while other planes take their turn is flushed in parts,
        which is several times slower. So only a vector that is a whole line is stored directly.
        """
        if not self._target.has_avx or sum(output.nbytes for output in outputs) <= CACHE_BYTES:
            return "cached"
        positions = [
            number
            for output in outputs
            if output.itemsize == 4
            for number in (output.ctypes.data, *output.strides[:-1])
        ]
        if 4 * self._lanes == LINE_BYTES and all(
            n % LINE_BYTES == 0 for n in (4 * width, *positions)
        ):
            return "direct"
        is_wide = 4 * min(width, self._tile[1]) >= _MIN_BUFFERED_BYTES
        return "buffered" if is_wide and all(n % 4 == 0 for n in positions) else "cached"


def share(work: Callable[..., None], arguments: tuple[Any, ...], threads: int) -> None:
    """Call `work` on this thread and on others. Every call empties the same queue."""
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool().submit(work, *arguments))
    except RuntimeError:  # The interpreter is exiting; this thread can do it all.
        pass
    work(*arguments)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def for_each(work: Callable[[Any], None], items: Iterable[Any], most_threads: int) -> None:
    """Call `work` with each item, in no order. It has to let go of the GIL, as NumPy does."""
    left = deque(items)

    def drain() -> None:
        while True:
            try:
                item = left.popleft()
            except IndexError:
                return
            work(item)

    try:
        share(drain, (), 1 if in_loader_worker() else min(thread_count(), most_threads, len(left)))
    finally:  # After Ctrl-C, the other threads stop too.
        left.clear()
