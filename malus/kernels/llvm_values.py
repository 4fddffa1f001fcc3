"""Prints values as LLVM IR on vectors of neighbouring pixels."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from malus.kernels.program import Array, Picks, Plane, Store
from malus.kernels.values import COLUMN, FLOAT_KINDS, ROW, Value

_TYPES = {"float": "float", "double": "double", "int": "i32", "int64": "i64", "bool": "i1"}
_TYPES |= {"byte": "i8"}
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_FLOAT |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}
_INT = {"add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "shr": "lshr"}
_INT |= {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "abs": "fabs", "fma": "fmuladd"}


def element(array: Array) -> tuple[str, int]:
    """The LLVM type of an array's elements, and their size in bytes."""
    size = np.dtype(array.dtype).itemsize
    return {"float32": "float", "float64": "double"}.get(array.dtype, f"i{8 * size}"), size


def get_phase_mask(value: Value, index: Value) -> int:
    """Return m if `value` is `index & m` for an m from 1 to 3, else 0."""
    if value.op != "and" or value.args[0] is not index or value.args[1].op != "constant":
        return 0
    mask: int = value.args[1].detail
    return mask if 0 < mask < 4 else 0


class Writer:
    """The text of one function. An expression is printed once for as long as it is in scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known: dict[str, str] = {}

    def __call__(self, expression: str) -> str:
        if expression not in self._known:
            self._known[expression] = self.fresh(expression)
        return self._known[expression]

    def fresh(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def i64(self, op: str, a: str | int, b: str | int) -> str:
        if op in ("smin", "smax"):
            return self(f"call i64 @llvm.{op}.i64(i64 {a}, i64 {b})")
        return self(f"{op} i64 {a}, {b}")

    def offset(self, pointer: str, nbytes: str | int) -> str:
        return self(f"getelementptr i8, ptr {pointer}, i64 {nbytes}") if nbytes else pointer

    def prefetch(self, pointer: str, level: int) -> None:
        """Into the first or the second cache. An address outside any array does no harm."""
        self.lines.append(
            f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {4 - level}, i32 1)"
        )

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label, known = f"if{len(self.lines)}", dict(self._known)
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        self._known = known

    @contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        """Runs at least once."""
        at, known = f"for{len(self.lines)}", dict(self._known)
        self.lines += [f"br label %{at}.in", f"{at}.in:", f"br label %{at}", f"{at}:"]
        self.lines.append(f"%{at}.i = phi i64 [{start}, %{at}.in], [%{at}.next, %{at}.again]")
        yield f"%{at}.i"
        self.lines += [f"br label %{at}.again", f"{at}.again:"]
        self.lines.append(f"%{at}.next = add i64 %{at}.i, {step}")
        more = self.i64("icmp slt", f"%{at}.next", stop)
        self.lines += [f"br i1 {more}, label %{at}, label %{at}.end", f"{at}.end:"]
        self._known = known


class Vectors:
    """Prints values for the `lanes` pixels that start at (`row`, `column`)."""

    def __init__(
        self,
        write: Writer,
        lanes: int,
        row: str,
        column: str = "0",
        row_phase: int | None = None,
        column_phases: bool = False,
    ) -> None:
        """`row_phase` is the row's low bits, if known. `column_phases`: 4 divides `column`."""
        self._row_phase, self._column_phases = row_phase, column_phases
        self.write, self.lanes, self.row, self.column = write, lanes, row, column
        self.names: dict[Value, str] = {}
        self.pointers: dict[Value, str] = {}
        """Where the values that were loaded from a stage lie in memory."""

    def of(self, scalar_type: str, times: int = 1) -> str:
        return f"<{self.lanes * times} x {scalar_type}>"

    def splat(self, scalar_type: str, scalar: str) -> str:
        one = self.write(f"insertelement <1 x {scalar_type}> poison, {scalar_type} {scalar}, i32 0")
        return self._shuffle(f"<1 x {scalar_type}>", one, "poison", [0] * self.lanes)

    def columns(self) -> str:
        first = self.splat("i32", self.write(f"trunc i64 {self.column} to i32"))
        return self.write(f"add {self.of('i32')} {first}, {_literal(range(self.lanes))}")

    def plane_start(self, array: Array, plane: Plane) -> str:
        start = self.write(f"inttoptr i64 %{array.name}_address to ptr")
        if array.batched:
            sample_offset = self.write.i64("mul", f"%{array.name}_sample_stride", "%sample")
            start = self.write.offset(start, sample_offset)
        for axis, index in enumerate(plane):
            stride = array.stride(axis)
            if isinstance(stride, int):
                start = self.write.offset(start, index * stride)
            elif index:
                start = self.write.offset(start, self.write.i64("mul", f"%{stride}", index))
        return start

    def row_start(self, array: Array, plane: Plane) -> str:
        down = self.write.i64("mul", self.row, "%" + array.field("row_stride"))
        return self.write.offset(self.plane_start(array, plane), down)

    def add(self, value: Value) -> None:
        """Print a value whose arguments have been printed."""
        self.names[value] = self._print(value, [self.names[arg] for arg in value.args])

    def load_stage(self, value: Value, pointer: str) -> None:
        self.pointers[value] = pointer
        self.names[value] = self._read(self.of(_TYPES[value.kind]), pointer)

    def store_stage(self, value: Value, pointer: str) -> None:
        vector = f"{self.of(_TYPES[value.kind])} {self.names[value]}"
        self.write.lines.append(f"store {vector}, ptr {pointer}, align 1")

    def store(self, store: Store, pointer: str, *, non_temporal: bool) -> None:
        scalar, size = element(store.array)
        value, suffix = self.names[store.value], "align 1"
        if store.value.kind == "bool":
            value = self.write(f"zext {self.of('i1')} {value} to {self.of('i8')}")
        elif store.value.kind == "int64":
            if size < 8:
                value = self.write(f"trunc {self.of('i64')} {value} to {self.of(scalar)}")
        elif non_temporal and size == 4:
            suffix = f"align {size * self.lanes}, !nontemporal !0"
        self.write.lines.append(f"store {self.of(scalar)} {value}, ptr {pointer}, {suffix}")

    def _print(self, value: Value, args: list[str]) -> str:
        write, op, scalar = self.write, value.op, _TYPES[value.kind]
        result = self.of(scalar)
        given = [f"{self.of(_TYPES[v.kind])} {a}" for v, a in zip(value.args, args, strict=True)]
        if self._row_phase is not None and (mask := get_phase_mask(value, ROW)):
            return f"splat (i32 {self._row_phase & mask})"
        if self._column_phases and (mask := get_phase_mask(value, COLUMN)):
            return _literal(lane & mask for lane in range(self.lanes))
        match op, value.kind:
            case "constant", "float" | "double":
                return f"splat ({scalar} 0x{struct.pack('>d', float.fromhex(value.detail)).hex()})"
            case "constant", _:
                return f"splat ({scalar} {value.detail})"
            case "parameter", "float":
                return self.splat(scalar, write(f"fptrunc double %{value.detail} to float"))
            case "parameter", _:
                return self.splat(scalar, write(f"trunc i64 %{value.detail} to {scalar}"))
            case "row", _:
                return self.splat(scalar, write(f"trunc i64 {self.row} to i32"))
            case "column", _:
                return self.columns()
            case "load", _:
                return self._widen(value.detail[0], self._load(*value.detail), scalar)
            case "gather", "int64":
                array, elements = value.detail[0], self._gather(value)
                if array.dtype == "int64":
                    return elements
                extend = "sext" if array.dtype.startswith("int") else "zext"
                return write(f"{extend} {self.of(element(array)[0])} {elements} to {result}")
            case "gather", _:
                return self._widen(value.detail[0], self._gather(value))
            case "word", _:
                return self._word(*value.detail)
            case "repeated", _:
                return args[0]
            case "where", _:
                return write(f"select {', '.join(given)}")
            case "not", _:
                return write(f"xor {given[0]}, splat (i1 1)")
            case "neg", "int":
                return write(f"sub {result} zeroinitializer, {args[0]}")
            case "abs", "int":
                return write(f"call {result} @llvm.abs.v{self.lanes}i32({given[0]}, i1 0)")
            case "bits", _:
                return write(f"bitcast {given[0]} to {result}")
            case "to_double", _ if value.args[0].kind == "float":
                return write(f"fpext {given[0]} to {result}")
            case "to_float", _ if value.args[0].kind == "double":
                return write(f"fptrunc {given[0]} to {result}")
            case "to_float" | "to_double", _:
                return write(f"sitofp {given[0]} to {result}")
            case "to_int", _:  # frozen, as a NaN would give poison, which no clamp can tame
                return write(f"freeze {result} {write(f'fptosi {given[0]} to {result}')}")
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.v{self.lanes}f{64 if scalar == 'double' else 32}"
            return write(f"call {result} @{name}({', '.join(given)})")
        instruction = (_FLOAT if value.args[0].kind in FLOAT_KINDS else _INT)[op]
        return write(f"{instruction} {', '.join([given[0], *args[1:]])}")

    def _shuffle(self, vector_type: str, a: str, b: str, picks: list[int]) -> str:
        mask = f"<{len(picks)} x i32> {_literal(picks)}"
        return self.write(f"shufflevector {vector_type} {a}, {vector_type} {b}, {mask}")

    def _read(self, llvm_type: str, pointer: str) -> str:
        return self.write(f"load {llvm_type}, ptr {pointer}, align 1")

    def _read_lanes(self, scalar: str, pointers: Iterable[str]) -> str:
        """One load per lane, which beats gather instructions on many processors."""
        vector = "poison"
        for lane, pointer in enumerate(pointers):
            item = f"{scalar} {self._read(scalar, pointer)}"
            vector = self.write(f"insertelement {self.of(scalar)} {vector}, {item}, i32 {lane}")
        return vector

    def _load(self, array: Array, plane: Plane) -> str:
        write, n, step = self.write, self.lanes, array.step
        (scalar, size), start = element(array), self.row_start(array, plane)
        if step == 0:
            return self.splat(scalar, self._read(scalar, start))
        if step is None:
            stride = "%" + array.field("column_stride")
            across = (write.i64("mul", write.i64("add", self.column, i), stride) for i in range(n))
            return self._read_lanes(scalar, (write.offset(start, nbytes) for nbytes in across))
        first, vector = (
            write.offset(start, write.i64("mul", self.column, step * size)),
            self.of(scalar),
        )
        if step == -1:
            forwards = self._read(vector, write.offset(first, (1 - n) * size))
            return self._shuffle(vector, forwards, "poison", list(range(n))[::-1])
        low = self._read(vector, first)
        if step == 1:
            return low
        # The two halves overlap by one element, so that nothing past the last one is read.
        high = self._read(vector, write.offset(first, (n - 1) * size))
        return self._shuffle(vector, low, high, [2 * i + (2 * i >= n) for i in range(n)])

    def gather_start(self, value: Value) -> tuple[str, int | None]:
        """Where a gather's lanes count from, and its place in a pair that is read as one."""
        array, plane, (_, across), (down, right) = value.detail
        paired = array.step == 1 and array.dtype == "float32" and right | 1 < across
        start = self.plane_start(array, plane)
        for index, stride in ((down, "row_stride"), (right - right % 2 * paired, "column_stride")):
            start = self.write.offset(
                start, index and self.write.i64("mul", "%" + array.field(stride), index)
            )
        return start, right & 1 if paired else None

    def load_offset(self, pointer: str) -> str:
        return self.write(f"sext i32 {self._read('i32', pointer)} to i64")

    def _gather_offsets(self, value: Value) -> list[str]:
        write, array, wide = self.write, value.detail[0], self.of("i64")
        if len(value.args) == 1:  # See `stage_gather_offsets`.
            first = self.pointers[value.args[0]]
            return [self.load_offset(write.offset(first, 4 * lane)) for lane in range(self.lanes)]
        total = "zeroinitializer"
        for index, axis in zip(value.args, ("row", "column"), strict=True):
            steps = write(f"zext {self.of('i32')} {self.names[index]} to {wide}")
            stride = self.splat("i64", "%" + array.field(f"{axis}_stride"))
            nbytes = write(f"mul {wide} {steps}, {stride}")
            total = write(f"add {wide} {total}, {nbytes}")
        return [write(f"extractelement {wide} {total}, i32 {i}") for i in range(self.lanes)]

    def _gather(self, value: Value) -> str:
        write, scalar, offsets = (
            self.write,
            element(value.detail[0])[0],
            self._gather_offsets(value),
        )
        start, k = self.gather_start(value)
        if k is None:
            return self._read_lanes(scalar, (write.offset(start, o) for o in offsets))
        # Read in this order, a single in-lane shuffle parts the pairs.
        order = sorted(range(self.lanes), key=lambda lane: lane & 2)
        pairs = self._read_lanes("double", (write.offset(start, offsets[lane]) for lane in order))
        both = write(f"bitcast {self.of('double')} {pairs} to {self.of(scalar, 2)}")
        picks = [2 * order.index(lane) + k for lane in range(self.lanes)]
        return self._shuffle(self.of(scalar, 2), both, "poison", picks)

    def _word(self, array: Array, plane: Plane, group_bytes: int, picks: Picks) -> str:
        write, pixels = self.write, len(picks)
        nbytes = self.lanes // pixels * group_bytes
        first = write.i64("mul", write.i64("udiv", self.column, pixels), group_bytes)
        raw = self._read(f"<{nbytes} x i8>", write.offset(self.row_start(array, plane), first))
        order: list[int] = []
        for lane in range(self.lanes):
            pick = [lane // pixels * group_bytes + byte for byte in picks[lane % pixels]]
            order += pick + [nbytes] * (4 - len(pick))
        spread = self._shuffle(f"<{nbytes} x i8>", raw, "zeroinitializer", order)
        return write(f"bitcast {self.of('i8', 4)} {spread} to {self.of('i32')}")

    def _widen(self, array: Array, vector: str, scalar: str = "float") -> str:
        given = f"{self.of(element(array)[0])} {vector}"
        if array.dtype == "bool" and scalar != "double":
            return self.write(f"icmp ne {given}, zeroinitializer")
        if element(array)[0] == scalar:
            return vector
        resize = "fpext" if scalar == "double" else "fptrunc"
        convert = {"f": resize, "b": "uitofp", "u": "uitofp", "i": "sitofp"}[array.dtype[0]]
        return self.write(f"{convert} {given} to {self.of(scalar)}")


def _literal(numbers: Iterable[Any]) -> str:
    return f"<{', '.join(f'i32 {n}' for n in numbers)}>"
