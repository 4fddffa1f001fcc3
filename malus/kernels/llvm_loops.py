"""Prints a program as an LLVM function that takes tiles from a queue until none is left."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from malus.kernels.cpu_stages import Pass, StagePlan
from malus.kernels.llvm_scratch import MAX_UNROLLED_LANES, Scratch, ScratchRow, copy_non_temporal
from malus.kernels.llvm_values import Vectors, Writer, element, get_phase_mask
from malus.kernels.maths import mirrored, repeating
from malus.kernels.program import Program, Scalar, Store, ordered
from malus.kernels.values import ROW, Value

QUEUE = [Scalar(name, "int") for name in ("next_tile", "tiles", "tiles_across", "tile_height")]
"""The arguments that come before the program's own. Threads share them."""

_READS = ("load", "word", "gather")
_LOAD_LEAD = 3
"""How many rows ahead memory is fetched."""
_MAX_UNROLLED_OPERATIONS = 80
"""A longer loop would run out of registers with two vectors."""
_FORESEEN_PLANES, _LEAD_BYTES = 8, 256
"""A processor foresees the reads of only so many planes. More are fetched ahead along the row."""


type StoreMode = Literal["cached", "direct", "buffered"]
"""How outputs are written: with ordinary stores; with a non-temporal store of each vector; or into
a scratch row, which is then copied with non-temporal stores, one plane after another."""


class Variant(NamedTuple):
    """The choices that compiled code depends on, besides its program and its processor."""

    lanes: int
    tile_width: int
    stores: StoreMode = "cached"
    unrolled: bool = False
    """Whether short loops take several vectors at a time, up to `MAX_UNROLLED_LANES`."""
    row_phases: bool = False
    """Whether loops are printed once per row of the sensor's pattern, which removes selects."""
    column_phases: bool = False
    """Whether the lanes and the width are multiples of 4, so that each lane's phase is known."""


class Printer:
    def __init__(self, program: Program, variant: Variant) -> None:
        self._program, self._variant, self._write = program, variant, Writer()
        self._lanes, self._tile_width = variant.lanes, variant.tile_width
        self._plan, self._repeats = StagePlan(program), program.repeats
        buffer_rows = max(sum(map(self._is_buffered, each.stores)) for each in self._plan.outputs)
        self._scratch = Scratch(self._write, self._plan, variant.tile_width, buffer_rows)
        self.scratch_bytes = self._scratch.nbytes

    def text(self) -> str:
        write, i64 = self._write, self._write.i64
        for index, (name, kind) in enumerate([*QUEUE, *self._program.parameters]):
            place = write.offset("%arguments", 8 * index)
            write.lines.append(
                f"%{name} = load {'double' if kind == 'float' else 'i64'}, ptr {place}"
            )
        write.lines += ["%tile.count = alloca i64", "store i64 0, ptr %tile.count"]
        write.lines += ["br label %take", "take:"]
        tile = write.fresh("atomicrmw add ptr %arguments, i64 1 monotonic")
        with write.when(i64("icmp slt", tile, "%tiles")):
            down = i64("udiv", tile, "%tiles_across")
            if self._program.batched:
                tiles_down = i64("add", i64("udiv", i64("sub", "%height", 1), "%tile_height"), 1)
                write.lines.append(f"%sample = udiv i64 {down}, {tiles_down}")
                down = i64("urem", down, tiles_down)
            self._tile(down, i64("urem", tile, "%tiles_across"))
            if self._program.count is not None:
                self._flush_count(i64("mul", "%sample", 4) if self._program.batched else 0)
            write.lines += ["br label %take", "unreached:"]
        if self._variant.stores != "cached":
            write.lines.append("call void @llvm.x86.sse.sfence()")
        return "\n".join([
            "define void @kernel(ptr %arguments, ptr %scratch) #0 {", *write.lines, "ret void", "}",
            'attributes #0 = { nounwind "prefer-vector-width"="512" }', "!0 = !{i32 1}",
        ])  # fmt: skip

    def _flush_count(self, byte_offset: str | int) -> None:
        """Add a tile's count to the int32 at `count_address` + `byte_offset`, and reset it."""
        write = self._write
        total = write(f"trunc i64 {write.fresh('load i64, ptr %tile.count')} to i32")
        pointer = write.offset(write("inttoptr i64 %count_address to ptr"), byte_offset)
        write.fresh(f"atomicrmw add ptr {pointer}, i32 {total} monotonic")
        write.lines.append("store i64 0, ptr %tile.count")

    def _tile(self, down: str, across: str) -> None:
        write, i64 = self._write, self._write.i64
        top = i64("mul", down, "%tile_height")
        bottom = i64("smin", i64("add", top, "%tile_height"), "%height")
        left = "%tile.left"
        write.lines.append(f"{left} = mul i64 {across}, {self._tile_width}")
        # The last tile takes what is left over, so that none is narrower than a vector.
        last = i64("icmp eq", i64("add", across, 1), "%tiles_across")
        right = write(f"select i1 {last}, i64 %width, i64 {i64('add', left, self._tile_width)}")
        lead = max((each.lead for each in self._plan.passes), default=0)
        with write.loop(i64("sub", top, 2 * lead), bottom, 1) as row:
            for each in self._plan.passes:
                ahead = i64("add", row, each.lead)
                is_due = i64("icmp sge", ahead, i64("sub", top, each.reach))
                is_needed = i64("icmp slt", ahead, i64("add", bottom, each.reach))
                is_due = write(f"and i1 {is_due}, {is_needed}")
                if not self._repeats:  # Unsigned, so that rows above the image fail too.
                    is_due = write(f"and i1 {is_due}, {i64('icmp ult', ahead, '%height')}")
                with write.when(is_due):
                    self._stage_row(each, ahead, left, right)
            with write.when(i64("icmp sge", row, top)):
                for output in self._plan.outputs:
                    self._output_row(output, row, left, right)

    def _stage_row(self, each: Pass, row: str, left: str, right: str) -> None:
        write, i64 = self._write, self._write.i64
        rings = {stage: self._scratch.get_stage_row(stage, row) for stage in each.values}
        start = i64("add", left, -each.margin // self._lanes * self._lanes)
        stop = i64("add", right, each.margin)
        if not self._passes_edges(each):
            start, stop = i64("smax", start, 0), i64("smin", stop, "%width")
        if each.values[0].op == "repeated":
            row = self._inside(row, "%height", each.lead)
        for phase in self._branch_on_row_phase(each, row):
            with self._across(each, row, phase, start, stop) as (vectors, _):
                for stage, ring in rings.items():
                    vectors.store_stage(stage, ring.get_pointer(write, vectors.column))
                self._prefetch_gathers(rings, row, vectors)
        if self._passes_edges(each):
            return
        for edge, outwards in (("0", -1), (i64("sub", "%width", 1), 1)):
            inside = write(f"and i1 {i64('icmp sge', edge, start)}, {i64('icmp slt', edge, stop)}")
            with write.when(inside):
                for distance in range(1, each.margin + 1):
                    column = i64("add", edge, outwards * distance)
                    source = self._inside(column, "%width", distance)
                    for ring in rings.values():
                        bits = f"i{8 * ring.itemsize}"
                        pixel = write.fresh(f"load {bits}, ptr {ring.get_pointer(write, source)}")
                        pointer = ring.get_pointer(write, column)
                        write.lines.append(f"store {bits} {pixel}, ptr {pointer}")

    def _passes_edges(self, each: Pass) -> bool:
        """Whether it is computed outside the image too, rather than copied there."""
        return self._repeats and not each.is_output and each.values[0].op != "repeated"

    def _branch_on_row_phase(self, each: Pass, row: str) -> Iterator[int | None]:
        """Yield each phase of the row that the pass tells apart, inside a branch for that phase."""
        mask = max(get_phase_mask(value, ROW) for value in self._plan.iter_values(each))
        if not (mask and self._variant.row_phases):
            yield None
            return
        period = 1 << mask.bit_length()
        for phase in range(period):
            with self._write.when(
                self._write.i64("icmp eq", self._write.i64("and", row, period - 1), phase)
            ):
                yield phase

    def _output_row(self, output: Pass, row: str, left: str, right: str) -> None:
        write, starts = self._write, {}
        for store in output.stores:
            starts[store] = Vectors(write, self._lanes, row).row_start(store.array, store.plane)
        buffered = [store for store in output.stores if self._is_buffered(store)]
        if len(output.values) == len(buffered) == 1 and output.values[0] in self._plan.rings:
            ring = self._scratch.get_stage_row(output.values[0], row)
            self._copy_to_output(ring, buffered[0], row, right)
            return
        buffers = {
            store: self._scratch.get_buffer_row(index) for index, store in enumerate(buffered)
        }
        for phase in self._branch_on_row_phase(output, row):
            with self._across(output, row, phase, left, right) as (vectors, unclamped):
                for store in output.stores:
                    if store in buffers:
                        pointer = buffers[store].get_pointer(write, vectors.column)
                    else:
                        nbytes = write.i64("mul", vectors.column, element(store.array)[1])
                        pointer = write.offset(starts[store], nbytes)
                    vectors.store(store, pointer, non_temporal=self._variant.stores == "direct")
                if output.count is not None:
                    self._count_flags(vectors, vectors.names[output.count], unclamped)
        for store, buffer in buffers.items():
            self._copy_to_output(buffer, store, row, right)

    def _is_buffered(self, store: Store) -> bool:
        return self._variant.stores == "buffered" and element(store.array)[1] == 4

    def _get_lanes(self, each: Pass) -> int:
        """Return how many pixels an iteration covers: several vectors, if registers allow."""
        values = list(self._plan.iter_values(each))
        if not self._variant.unrolled:
            return self._lanes
        if all(value.kind in ("byte", "bool") and value.op not in _READS for value in values):
            return MAX_UNROLLED_LANES
        is_short = sum(bool(value.args) for value in values) <= _MAX_UNROLLED_OPERATIONS
        return 16 if is_short and all(value.op != "gather" for value in values) else self._lanes

    def _count_flags(self, vectors: Vectors, flags: str, first_new_column: str) -> None:
        """Add the true flags to the tile's count, less those that overlap the last vector."""
        write, i64 = self._write, self._write.i64
        mask = write(f"bitcast {vectors.of('i1')} {flags} to i{vectors.lanes}")
        bits = write(f"zext i{vectors.lanes} {mask} to i64")
        new = i64("lshr", bits, i64("sub", first_new_column, vectors.column))
        found = write(f"call i64 @llvm.ctpop.i64(i64 {new})")
        total = i64("add", write.fresh("load i64, ptr %tile.count"), found)
        write.lines.append(f"store i64 {total}, ptr %tile.count")

    def _copy_to_output(self, source: ScratchRow, store: Store, row: str, right: str) -> None:
        target, later_target = (
            Vectors(self._write, 1, each).row_start(store.array, store.plane)
            for each in (row, self._write.i64("add", row, _LOAD_LEAD))
        )
        copy_non_temporal(self._write, source, target, later_target, "%tile.left", right)

    def _prefetch_rows(self, each: Pass, values: list[Value], row: str, vectors: Vectors) -> None:
        """Fetch what later rows need: a processor can't foresee the rows of a narrow tile."""
        if not self._plan.passes:
            return
        write, i64 = self._write, self._write.i64
        planes = [value.detail for value in values if value.op == "load"]
        if self._variant.stores == "cached":
            planes += [(array, plane) for array, plane, _ in each.stores]
        ahead = Vectors(write, 1, i64("add", row, _LOAD_LEAD))
        for array, plane in dict.fromkeys(planes):
            if array.step == 1:
                along = i64("mul", vectors.column, element(array)[1])
                write.prefetch(write.offset(ahead.row_start(array, plane), along), level=2)

    def _prefetch_gathers(self, rings: dict[Value, ScratchRow], row: str, vectors: Vectors) -> None:
        """Fetch what will be gathered with the offsets that have just been stored."""
        write, i64, pointers = self._write, self._write.i64, []
        for gather in self._plan.gathers:
            if gather.args[0] in rings and gather.detail[-1] == (0, 0):
                # One lane in 8 will do if it is another in each row: a cache line serves several.
                for first in range(0, vectors.lanes, 8):
                    lane = i64("add", i64("urem", row, min(vectors.lanes, 8)), first)
                    column = i64("add", vectors.column, lane)
                    offset = vectors.load_offset(rings[gather.args[0]].get_pointer(write, column))
                    pointers.append(write.offset(vectors.gather_start(gather)[0], offset))
        for pointer in dict.fromkeys(pointers):
            write.prefetch(pointer, level=2)

    def _prefetch_planes(self, values: list[Value], vectors: Vectors) -> None:
        planes = [v.detail for v in values if v.op == "load" and v.detail[0].step == 1]
        for array, plane in planes if len(planes) > _FORESEEN_PLANES else ():
            along = self._write.i64("mul", vectors.column, element(array)[1])
            here = self._write.offset(vectors.row_start(array, plane), along)
            self._write.prefetch(self._write.offset(here, _LEAD_BYTES), level=1)

    @contextmanager
    def _across(
        self, each: Pass, row: str, row_phase: int | None, start: str, stop: str
    ) -> Iterator[tuple[Vectors, str]]:
        """Compute a pass along a row. The last vector overlaps the one before, not the edge."""
        write, i64 = self._write, self._write.i64
        values, rings, lanes = list(self._plan.iter_values(each)), {}, self._get_lanes(each)
        if self._passes_edges(each) and any(value.op in _READS for value in values):
            raise ValueError("a filter on a repeated value reads an array that isn't repeated")
        for value in values:  # Row addresses, printed here, stay out of the inner loop.
            if read := self._plan.get_read(value, each):
                source = i64("add", row, read.down) if read.down else row
                if read.down and not self._repeats:
                    source = self._inside(source, "%height", abs(read.down))
                ring = self._scratch.get_stage_row(read.stage, source)
                rings[value] = ring._replace(
                    byte_offset=ring.byte_offset + ring.itemsize * read.right
                )
            elif value.op == "load":
                Vectors(write, self._lanes, row).row_start(*value.detail)
            elif value.op == "gather":
                Vectors(write, self._lanes, row).gather_start(value)
            elif value.op == "parameter":
                Vectors(write, lanes, row).add(value)
        last = i64("sub", "%width", lanes)
        with write.loop(start, stop, lanes) as unclamped:
            column = unclamped if self._passes_edges(each) else i64("smin", unclamped, last)
            vectors = Vectors(write, lanes, row, column, row_phase, self._variant.column_phases)
            for value in values:
                if value in rings:
                    vectors.load_stage(value, rings[value].get_pointer(write, column))
                else:
                    vectors.add(value)
            yield vectors, unclamped
            self._prefetch_rows(each, values, row, vectors)
            self._prefetch_planes(values, vectors)

    def _inside(self, index: str, size: str, reach: int) -> str:
        """The row or column that stands in for one up to `reach` outside the image."""
        at, length = (Value("parameter", "int", detail=name[1:]) for name in (index, size))
        result = repeating(at, length) if self._repeats else mirrored(at, length, reach)
        scalars = Vectors(self._write, 1, "0")
        for value in ordered([result]):
            scalars.add(value)
        narrow = self._write(f"extractelement <1 x i32> {scalars.names[result]}, i32 0")
        return self._write(f"zext i32 {narrow} to i64")
