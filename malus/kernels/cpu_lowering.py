"""Rewrites a program into forms that suit the CPU and give the same results."""

from collections.abc import Callable
from dataclasses import replace

from malus.kernels.program import Program, ordered
from malus.kernels.values import Value, constant


def lower_program(program: Program, *, staged_offsets: bool) -> Program:
    """`staged_offsets` says that every gathered plane spans less than 2 GiB."""
    program = narrow_flag_filters(merge_equal_values(program))
    return stage_gather_offsets(program) if staged_offsets else program


def _rewrite(program: Program, convert: Callable[[Value, list[Value]], Value | None]) -> Program:
    """Replace each value for which `convert(value, rewritten arguments)` returns another."""
    new: dict[Value, Value] = {}
    for value in ordered(program.results):
        args = [new[arg] for arg in value.args]
        if (converted := convert(value, args)) is None:
            converted = Value(value.op, value.kind, *args, detail=value.detail) if args else value
            converted.is_boundary = value.is_boundary
        new[value] = converted
    return replace(
        program,
        stores=tuple(store._replace(value=new[store.value]) for store in program.stores),
        count=None if program.count is None else new[program.count],
    )


def merge_equal_values(program: Program) -> Program:
    """Make equal expressions one value, so that a stage which was traced twice is stored once."""
    known: dict[tuple[object, ...], Value] = {}

    def convert(value: Value, args: list[Value]) -> Value:
        copy = Value(value.op, value.kind, *args, detail=value.detail) if args else value
        merged = known.setdefault((value.op, value.kind, value.detail, *args), copy)
        merged.is_boundary |= value.is_boundary
        return merged

    return _rewrite(program, convert)


def _get_constant(value: Value) -> float | None:
    is_known = value.op == "constant" and value.kind == "float"
    return float.fromhex(value.detail) if is_known else None


def narrow_flag_filters(program: Program) -> Program:
    """Compute `sum of neighbouring where(flag, 1.0, 0.0) > 0` on bytes, not on floats."""
    as_bytes: dict[Value, Value] = {}

    def convert(value: Value, args: list[Value]) -> Value | None:
        if value.op == "where" and [_get_constant(arg) for arg in args[1:]] == [1, 0]:
            as_bytes[value] = Value(
                "where", "byte", args[0], *(constant(n, "byte") for n in (1, 0))
            )
        elif value.op in ("add", "at", "repeated") and all(arg in as_bytes for arg in value.args):
            op = "or" if value.op == "add" else value.op
            narrow = Value(op, "byte", *(as_bytes[arg] for arg in value.args), detail=value.detail)
            narrow.is_boundary, as_bytes[value] = value.is_boundary, narrow
        elif value.op == "lt" and _get_constant(args[0]) == 0 and value.args[1] in as_bytes:
            return Value("lt", "bool", constant(0, "byte"), as_bytes[value.args[1]])
        return None

    return _rewrite(program, convert)


def stage_gather_offsets(program: Program) -> Program:
    """Give each gather one argument, its offset in bytes, which must fit in an int32.

    An earlier loop computes the offsets. The gather then loads them as scalars, which is faster
    than extracting them from vectors, and its memory has been prefetched by then.
    """
    offsets: dict[tuple[Value | str, ...], Value] = {}

    def convert(value: Value, args: list[Value]) -> Value | None:
        if value.op != "gather":
            return None
        names = [value.detail[0].field(f"{axis}_stride") for axis in ("row", "column")]
        if (key := (*args, *names)) not in offsets:
            row_stride, column_stride = (Value("parameter", "int", detail=name) for name in names)
            offsets[key] = args[0] * row_stride + args[1] * column_stride
        return Value("gather", value.kind, offsets[key], detail=value.detail)

    return _rewrite(program, convert)
