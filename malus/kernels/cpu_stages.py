"""Plans which values of a program the CPU keeps in scratch rows, and which loops compute them.

A value that is read at neighbouring pixels is a *stage*: it is computed once per pixel, a few rows
ahead of its readers, into a ring of rows that stays in the cache. A *pass* is one loop along a row.
Stages that are due at the same time share a pass, and with it their common subexpressions.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from malus.kernels.program import Program, Store, ordered
from malus.kernels.values import Value

_GATHER_LEAD = 8
"""How many rows before a gather its offsets are computed, and its memory is prefetched."""


@dataclass
class Pass:
    values: list[Value] = field(default_factory=list)
    """The stages that it stores, or the program's results."""
    lead: int = 0
    """How many rows it runs ahead of the outputs."""
    margin: int = 0
    """How many columns it computes on either side of a tile."""
    reach: int = 0
    """How many rows it computes above and below a tile."""
    stores: list[Store] = field(default_factory=list)
    count: Value | None = None

    @property
    def is_output(self) -> bool:
        return bool(self.stores) or self.count is not None


class Ring(NamedTuple):
    """Row r of a stage is scratch row `first_row + (r % length) * stage_count + slot`.

    Stages with rings of one length and lead are interleaved, so that one pointer serves them all.
    """

    first_row: int
    length: int
    stage_count: int
    slot: int


class Read(NamedTuple):
    stage: Value
    down: int
    right: int


class StagePlan:
    def __init__(self, program: Program) -> None:
        values = list(ordered(program.results))
        shifted = {value.args[0] for value in values if value.op == "at"}
        # A boundary is of use only if something is computed from it.
        boundaries = {arg for value in values for arg in value.args if arg.is_boundary}
        self.gathers = [v for v in values if v.op == "gather" and len(v.args) == 1]
        """Those whose offsets are a stage."""
        shifted |= {gather.args[0] for gather in self.gathers}
        self._stages = shifted | boundaries | {v for v in values if v.op == "repeated"}
        stages = [value for value in values if value in self._stages]
        self.outputs = [Pass(program.results, stores=list(program.stores), count=program.count)]
        if boundaries:
            self.outputs = self._split_independent(self.outputs[0])
        self.passes = self._group_stages(stages)
        """Each comes before those that read it."""
        self.rings = self._allocate_rings()
        self.scratch_rows = sum(ring.length for ring in self.rings.values())

    def get_read(self, value: Value, reader: Pass) -> Read | None:
        """Return the read from a ring that `value` stands for, or None if `reader` computes it."""
        if value.op == "at":
            return Read(value.args[0], *value.detail)
        computed = value not in self._stages or (not reader.is_output and value in reader.values)
        return None if computed else Read(value, 0, 0)

    def iter_values(self, reader: Pass) -> Iterator[Value]:
        """Yield what a pass computes or reads, each value after its arguments."""
        return ordered(reader.values, lambda value: self.get_read(value, reader) is not None)

    def _iter_reads(self, reader: Pass) -> Iterator[tuple[Value, Read]]:
        reads = ((value, self.get_read(value, reader)) for value in self.iter_values(reader))
        return ((value, read) for value, read in reads if read)

    def _split_independent(self, output: Pass) -> list[Pass]:
        """Return a pass for each group of results that share no floating-point arithmetic."""
        parts = [Pass([store.value], stores=[store]) for store in output.stores]
        if output.count is not None:
            parts.append(Pass([output.count], count=output.count))
        groups: list[tuple[Pass, set[Value]]] = []
        for part in parts:
            computed = {
                value
                for value in self.iter_values(part)
                if value.args and value.kind == "float" and not self.get_read(value, part)
            }
            for group in [group for group in groups if group[1] & computed]:
                groups = [other for other in groups if other is not group]
                part.values += group[0].values
                part.stores += group[0].stores
                part.count = group[0].count if part.count is None else part.count
                computed |= group[1]
            groups.append((part, computed))
        return [part for part, _ in groups]

    def _group_stages(self, stages: list[Value]) -> list[Pass]:
        # A stage's depth is the number of passes that must follow it.
        leads, depths = dict.fromkeys(stages, 0), dict.fromkeys(stages, 1)
        leads |= {gather.args[0]: _GATHER_LEAD for gather in self.gathers}
        sources, on_bytes = set(stages), set()
        for reader in (*self.outputs, *(Pass([stage]) for stage in reversed(stages))):
            first = reader.values[0]
            lead, depth = (0, 0) if reader.is_output else (leads[first], depths[first])
            for value, read in self._iter_reads(reader):
                leads[read.stage] = max(leads[read.stage], lead + abs(read.down))
                # Only floats of the same pixel pass between stages within one loop.
                is_earlier = value.op in ("at", "repeated") or {value.kind, first.kind} != {"float"}
                depths[read.stage] = max(depths[read.stage], depth + is_earlier)
                if not reader.is_output:
                    sources.discard(first)
                    on_bytes |= {first} if first.kind == "byte" else set()
        groups = defaultdict(list)
        for stage in stages:
            depth, lead = depths[stage], leads[stage]
            if stage in sources:  # These read no other stage, so the first pass can take them all.
                depth, lead = max(depths.values()), max(leads[each] for each in sources)
            key = depth, lead, stage in sources, stage in on_bytes, stage.op == "repeated"
            groups[key].append(stage)
        return [Pass(groups[key], lead=key[1]) for key in sorted(groups, reverse=True)]

    def _allocate_rings(self) -> dict[Value, Ring]:
        """Also sets each pass's margin and reach, which depend on the same reads."""
        writers = {stage: each for each in self.passes for stage in each.values}
        lengths = dict.fromkeys(writers, 1)
        for reader in (*self.outputs, *reversed(self.passes)):
            for _, (stage, down, right) in self._iter_reads(reader):
                writer = writers[stage]
                writer.margin = max(writer.margin, reader.margin + abs(right))
                writer.reach = max(writer.reach, reader.reach + abs(down))
                lengths[stage] = max(lengths[stage], writer.lead - reader.lead + abs(down) + 1)
        groups = defaultdict(list)
        for stage, writer in writers.items():
            groups[writer.lead, stage.kind == "byte", lengths[stage]].append(stage)
        rings, first_row = {}, 0
        for (*_, length), stages in groups.items():
            for index, stage in enumerate(stages):
                rings[stage] = Ring(first_row, length, len(stages), index)
            first_row += length * len(stages)
        return rings
