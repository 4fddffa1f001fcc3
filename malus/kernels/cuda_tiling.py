"""Divides a program's work among the threads of a CUDA block.

A block computes one tile of the image, and each thread a small patch of that tile. A value that is
read in neighbouring columns is a *stage*: the block computes it once for each pixel of the tile
and its margin, into shared memory, in a *phase* that ends at a barrier. A value that is read only
in neighbouring rows stays in registers, and a thread recomputes it above and below its patch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from malus.kernels.program import Program, ordered
from malus.kernels.values import Value

VECTOR_LENGTH = 4
"""The columns in one 16-byte access, which is also the period of a colour mosaic."""
MAX_SHARED_BYTES = 48 << 10
"""The static shared memory that every CUDA device gives a block."""
WARP_SIZE = 32
_LIGHT_KERNEL_VALUES = 100
"""A kernel with fewer values needs several rows a thread to keep enough loads in flight."""

Offset = tuple[int, int]
"""Rows down and columns to the right."""


class BlockShape(NamedTuple):
    threads_down: int
    threads_across: int
    patch_rows: int
    patch_columns: int
    warp_columns: int
    """How many of a warp's threads lie side by side. The others lie below them."""

    @property
    def thread_count(self) -> int:
        return self.threads_down * self.threads_across

    @property
    def tile_size(self) -> tuple[int, int]:
        return self.threads_down * self.patch_rows, self.threads_across * self.patch_columns


@dataclass(frozen=True)
class Phase:
    """Stages that do not read each other, or the program's results."""

    roots: Sequence[Value]
    margin: Offset
    """The rows and columns that it computes on either side of the tile."""
    shape: BlockShape
    """The threads that take part."""


@dataclass(frozen=True)
class Tiling:
    stage_phases: Sequence[Phase]
    output_phase: Phase
    reach: int
    """The largest distance, in rows or columns, from a result to an input pixel that it reads."""
    pitch: int
    """The length of a row in shared memory, in floats."""
    origins: dict[Value, int]
    """For each stage, the index in shared memory of the tile's top left pixel."""
    shared_length: int


def plan_tiling(program: Program) -> Tiling:
    """Return the tiling with the best block shape whose stages fit into shared memory."""
    for shape in _list_block_shapes(program):
        tiling = _plan_phases(program, shape)
        if 4 * tiling.shared_length <= MAX_SHARED_BYTES:
            return tiling
    raise ValueError(f"{len(tiling.origins)} filter stages exceed a block's shared memory")


def get_shift(value: Value) -> Offset:
    """Return the offset at which `value` reads its arguments."""
    return value.detail if value.op == "at" else (0, 0)


def _list_block_shapes(program: Program) -> Iterator[BlockShape]:
    values = list(ordered(program.results))
    patch_rows = 4 if len(values) < _LIGHT_KERNEL_VALUES else 1
    if any(value.op == "at" and value.detail != (0, 0) for value in values):
        for threads_down, threads_across in ((8, 16), (8, 8), (4, 8)):
            yield BlockShape(threads_down, threads_across, 4, VECTOR_LENGTH, threads_across)
    elif any(v.op == "gather" for v in values) or any(a.transposed for a in program.arrays):
        # A warp that is nearly square reads few cache lines, whatever the direction of its reads.
        yield BlockShape(8, 32, patch_rows, 1, warp_columns=8)
    else:
        yield BlockShape(2, 128, patch_rows, 1, WARP_SIZE)


def _plan_phases(program: Program, shape: BlockShape) -> Tiling:
    values = list(ordered(program.results))
    margins = dict.fromkeys(values, (0, 0))
    for value in reversed(values):
        rows, columns = (m + abs(s) for m, s in zip(margins[value], get_shift(value), strict=True))
        for argument in value.args:
            margins[argument] = max(margins[argument][0], rows), max(margins[argument][1], columns)

    stages = {value.args[0] for value in values if get_shift(value)[1]}
    barriers_before: dict[Value, int] = {}
    stages_by_phase: dict[int, list[Value]] = {}
    for value in values:
        barriers_before[value] = max(
            (barriers_before[argument] + (argument in stages) for argument in value.args), default=0
        )
        if value in stages:
            stages_by_phase.setdefault(barriers_before[value], []).append(value)
    phases = [
        _plan_stage_phase(roots, [margins[root] for root in roots], shape)
        for _, roots in sorted(stages_by_phase.items())
    ]

    output_phase = Phase(program.results, (0, 0), shape)
    pitch = shape.tile_size[1] + 2 * max((phase.margin[1] for phase in phases), default=0)
    origins, shared_length = _allocate_stages([*phases, output_phase], pitch)
    reach = max(max(margin) for margin in margins.values())
    return Tiling(phases, output_phase, reach, pitch, origins, shared_length)


def _plan_stage_phase(roots: list[Value], margins: list[Offset], block: BlockShape) -> Phase:
    """Choose patches just tall enough for the block's threads to cover the tile and its margin."""
    row_margin, column_margin = map(max, zip(*margins, strict=True))
    column_margin += -column_margin % VECTOR_LENGTH
    row_count = block.tile_size[0] + 2 * row_margin
    threads_across = block.threads_across + 2 * column_margin // VECTOR_LENGTH
    patch_rows = -(-row_count // (block.thread_count // threads_across))
    threads_down = -(-row_count // patch_rows)
    shape = BlockShape(threads_down, threads_across, patch_rows, VECTOR_LENGTH, threads_across)
    return Phase(roots, (row_margin, column_margin), shape)


def _allocate_stages(phases: Sequence[Phase], pitch: int) -> tuple[dict[Value, int], int]:
    """Give each stage a slot of shared memory, which is reused after the stage's last reader.

    Returns `Tiling.origins` and `Tiling.shared_length`. A phase covers whole patches, so it also
    computes pixels that nothing uses. The length includes what it reads for those.
    """
    *stage_phases, _ = phases
    slot_length = pitch * max((phase.shape.tile_size[0] for phase in stage_phases), default=0)
    origins: dict[Value, int] = {}
    reads, earlier_stages = [], set[Value]()
    for phase in phases:
        reads.append(_find_stage_reads(phase.roots, earlier_stages))
        earlier_stages.update(phase.roots)
    slots: dict[Value, int] = {}
    for index, phase in enumerate(stage_phases):
        slots = {s: slot for s, slot in slots.items() if any(s in read for read in reads[index:])}
        for stage in phase.roots:
            slots[stage] = min(set(range(len(slots) + 1)).difference(slots.values()))
            origins[stage] = slots[stage] * slot_length + phase.margin[0] * pitch + phase.margin[1]

    first, end = 0, 0
    for phase, read in zip(phases, reads, strict=True):
        for stage, rows in (dict.fromkeys(origins.keys() & set(phase.roots), 0) | read).items():
            top = origins[stage] - phase.margin[0] * pitch - phase.margin[1]
            first = min(first, top - (rows + 1) * pitch)
            end = max(end, top + (phase.shape.tile_size[0] + rows + 1) * pitch)
    return {stage: origin - first for stage, origin in origins.items()}, end - first


def _find_stage_reads(roots: Sequence[Value], stages: set[Value]) -> dict[Value, int]:
    """Return those of `stages` that the roots read, each with the furthest row offset."""
    reach = dict.fromkeys(roots, 0)
    for value in reversed(list(ordered(roots, stages.__contains__))):
        for argument in () if value in stages else value.args:
            reach[argument] = max(reach.get(argument, 0), reach[value] + abs(get_shift(value)[0]))
    return {value: rows for value, rows in reach.items() if value in stages}
