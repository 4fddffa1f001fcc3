"""Prints the addresses of a thread's scratch rows, and copies from them to the outputs."""

from typing import NamedTuple

from malus.kernels.cpu_stages import StagePlan
from malus.kernels.llvm_values import Writer
from malus.kernels.values import Value

LINE_BYTES = 64
MAX_UNROLLED_LANES = 32


class ScratchRow(NamedTuple):
    """Column 0 of the image would lie at `pointer` + `byte_offset`. Rows can share a pointer."""

    pointer: str
    byte_offset: int
    itemsize: int

    def get_pointer(self, write: Writer, column: str) -> str:
        pixel = write.offset(self.pointer, write.i64("mul", column, self.itemsize))
        return write.offset(pixel, self.byte_offset)


class Scratch:
    """The rings of a plan's stages, then `buffer_count` rows for outputs, from %tile.left on."""

    def __init__(self, write: Writer, plan: StagePlan, tile_width: int, buffer_count: int) -> None:
        self._write, self._plan = write, plan
        margin = max((each.margin for each in plan.passes), default=0)
        # A loop runs over its margin by up to one iteration, and reads its neighbours from there.
        self._padding = MAX_UNROLLED_LANES + 16 * (1 + margin // 8)
        columns = tile_width + MAX_UNROLLED_LANES + 2 * self._padding
        # An odd number of cache lines spreads the rows over all of the cache's sets.
        self._pitch = LINE_BYTES * (4 * columns // LINE_BYTES | 1)
        self.nbytes = (plan.scratch_rows + buffer_count) * self._pitch

    def get_stage_row(self, stage: Value, row: str) -> ScratchRow:
        i64, ring = self._write.i64, self._plan.rings[stage]
        index = "0"
        if ring.length > 1:
            positive = i64("add", row, ring.length << 10)  # Rows above the image are negative.
            index = i64("mul", i64("urem", positive, ring.length), ring.stage_count)
        return self._get_row(index, ring.first_row + ring.slot, 1 if stage.kind == "byte" else 4)

    def get_buffer_row(self, index: int) -> ScratchRow:
        return self._get_row("0", self._plan.scratch_rows + index, 4)

    def _get_row(self, variable_index: str, constant_index: int, itemsize: int) -> ScratchRow:
        i64 = self._write.i64
        shift = i64("mul", i64("sub", self._padding, "%tile.left"), itemsize)
        origin = i64("add", i64("mul", variable_index, self._pitch), shift)
        pointer = self._write.offset("%scratch", origin)
        return ScratchRow(pointer, constant_index * self._pitch, itemsize)


def copy_non_temporal(
    write: Writer, source: ScratchRow, target: str, later_target: str, left: str, right: str
) -> None:
    """Copy columns `left` to `right` of 4 bytes each to the output row at `target`.

    Only whole cache lines bypass the cache. The partial ones at the ends have to be read before
    they are written, so those of the row at `later_target` are prefetched.
    """
    i64, origin = write.i64, source.get_pointer(write, "0")
    start, stop = i64("mul", left, 4), i64("mul", right, 4)
    address = write(f"ptrtoint ptr {write.offset(target, start)} to i64")
    first_line = i64("add", start, i64("and", i64("sub", 0, address), LINE_BYTES - 1))
    first_line = i64("smin", first_line, stop)
    last_line = i64("add", first_line, i64("and", i64("sub", stop, first_line), -LINE_BYTES))
    for edge in (start, stop):
        pointer = write.offset(later_target, edge)
        within_line = i64("and", write(f"ptrtoint ptr {pointer} to i64"), LINE_BYTES - 1)
        with write.when(i64("icmp ne", within_line, 0)):
            write.prefetch(pointer, level=2)
    for begin, end, nbytes in (
        (start, first_line, 4),
        (first_line, last_line, LINE_BYTES),
        (last_line, stop, 4),
    ):
        with write.when(i64("icmp slt", begin, end)), write.loop(begin, end, nbytes) as offset:
            vector = f"<{nbytes // 4} x float>"
            data = write.fresh(f"load {vector}, ptr {write.offset(origin, offset)}, align 4")
            hint = ", !nontemporal !0" if nbytes == LINE_BYTES else ""
            pointer = write.offset(target, offset)
            write.lines.append(f"store {vector} {data}, ptr {pointer}, align {nbytes}{hint}")
