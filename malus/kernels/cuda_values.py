"""Prints values as CUDA C expressions, at offsets from a thread's first pixel (y, x)."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from malus.kernels.cuda_tiling import VECTOR_LENGTH, Offset, get_shift
from malus.kernels.program import Array, Plane
from malus.kernels.values import Value, where

ZERO = "0.0f"
COMPONENTS = "xyzw"
"""The members of a CUDA vector type."""

_SCALAR_TYPES = {
    "bool": "unsigned char",
    "uint8": "unsigned char",
    "int8": "signed char",
    "uint16": "unsigned short",
    "int16": "short",
    "uint32": "unsigned int",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
VECTOR_TYPES = {
    "bool": "uchar4",
    "uint8": "uchar4",
    "int8": "char4",
    "uint16": "ushort4",
    "int16": "short4",
    "uint32": "uint4",
    "int32": "int4",
    "float32": "float4",
}
_FORMATS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "divide({}, {})",
    "sqrt": "take_root({})",
    "neg": "-({})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "where": "{} ? {} : {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "!{}",
    "shr": "{} >> {}",
    "bits": "__float_as_int({})",
    "to_float": "(float){}",
    "to_double": "(double){}",
    "to_int": "__float2int_rz({})",
    "row": "y",
    "column": "x",
}
_MATH_FUNCTIONS = {"floor": "floor", "fma": "fma", "abs": "fabs"}

Resolver = Callable[[Value, Offset], str | None]
"""Returns the name of a value at an offset, or None if it is computed from its arguments."""


def get_c_type(kind: str) -> str:
    return "long long" if kind == "int64" else kind


def format_parameter(name: str | int) -> str:
    """Return a literal, or a parameter's C name, which is no keyword or local variable."""
    return f"p_{name}" if isinstance(name, str) else f"{name}LL"


def format_pointer(
    array: Array,
    plane: Plane,
    pixel: tuple[str, str] = ("y", "x"),
    offset: Offset = (0, 0),
    vector: bool = False,
) -> str:
    """Return the address of the element at `offset` from `pixel`, or of the vector there.

    The offset is added last, in 64 bits, so that all offsets share the pixel's index arithmetic.
    """
    row_stride = array.field("row_stride")
    column_stride: str | int = array.field("column_stride")
    if array.step is not None:
        column_stride = array.step * np.dtype(array.dtype).itemsize
    products = [
        (pixel[0], row_stride),
        (pixel[1], column_stride),
        *((f"{index}LL", array.stride(axis)) for axis, index in enumerate(plane)),
        (f"{offset[0]}LL", row_stride),
        (f"{offset[1]}LL", column_stride),
    ]
    terms = [format_parameter(f"{array.name}_address")]
    terms += [f"{n} * {format_parameter(stride)}" for n, stride in products if n != "0LL"]
    element_type = (VECTOR_TYPES if vector else _SCALAR_TYPES)[array.dtype]
    return f"({element_type}*)({' + '.join(terms)})"


class Scope:
    """A run of statements, in which each distinct expression is defined once."""

    def __init__(self, names: Iterator[str], resolve: Resolver = lambda value, offset: None):
        self.lines: list[str] = []
        self._unused_names, self._resolve = names, resolve
        self._definitions: dict[tuple[str, str], str] = {}
        self._names: dict[tuple[Value, Offset], str] = {}

    def define(self, c_type: str, expression: str) -> str:
        """Return the name of a constant that holds `expression`."""
        if (c_type, expression) not in self._definitions:
            name = self._definitions[c_type, expression] = next(self._unused_names)
            self.lines.append(f"const {c_type} {name} = {expression};")
        return self._definitions[c_type, expression]

    def evaluate(self, root: Value, offset: Offset = (0, 0)) -> str:
        """Print `root` at `offset`, with whatever it needs, and return its name."""
        stack = [(root, offset)]
        while stack:
            value, (row, column) = key = stack[-1]
            if key not in self._names and (name := self._resolve(*key)) is not None:
                self._names[key] = name
            if key not in self._names:
                down, right = get_shift(value)
                arguments = [(argument, (row + down, column + right)) for argument in value.args]
                if missing := [argument for argument in arguments if argument not in self._names]:
                    stack += reversed(missing)
                    continue
                self._names[key] = self._print(value, [self._names[a] for a in arguments])
            stack.pop()
        return self._names[root, offset]

    def read_input(self, value: Value, row: Value, column: Value) -> str:
        """Print a `load`, `word`, `row` or `column` for the pixel at these coordinates."""
        if value.op in ("row", "column"):
            return self.evaluate(row if value.op == "row" else column)
        if value.op == "word":
            return self.define("int", self._format_word(value, row, column))
        array, plane = value.detail
        pointer = format_pointer(array, plane, (self.evaluate(row), self.evaluate(column)))
        return self.define(get_c_type(value.kind), f"__ldg({pointer})")

    def read_component(
        self, vector_type: str, format_load: Callable[[int], str], column: int
    ) -> str:
        """Read `column` as part of its aligned vector. `format_load` takes the vector's column."""
        component = column % VECTOR_LENGTH
        vector = self.define(vector_type, format_load(column - component))
        return f"{vector}.{COMPONENTS[component]}"

    def _print(self, value: Value, arguments: list[str]) -> str:
        match value.op, value.detail:
            case (("at" | "repeated"), _):
                return arguments[0]
            case "add", _ if arguments == [ZERO, ZERO]:
                return ZERO
            case "constant", number if value.kind in ("float", "double"):
                return _format_float(float.fromhex(number), _get_suffix(value))
            case "constant", number:
                expression = str(number)
            case "parameter", name:
                expression = format_parameter(name)
            case "gather", (array, plane, _, offset):
                corner = arguments[0], arguments[1]
                expression = f"__ldg({format_pointer(array, plane, corner, offset)})"
            case "div", _ if arguments[0] == "1.0f":
                expression = f"take_reciprocal({arguments[1]})"
            case "abs", _ if value.kind == "int":
                expression = f"abs({arguments[0]})"
            case op, _ if op in _MATH_FUNCTIONS:
                expression = f"{_MATH_FUNCTIONS[op]}{_get_suffix(value)}({', '.join(arguments)})"
            case _:
                expression = _FORMATS[value.op].format(*arguments)
        return self.define(get_c_type(value.kind), expression)

    def _format_word(self, word: Value, row: Value, column: Value) -> str:
        array, plane, group_bytes, picks = word.detail
        group, member = column >> (len(picks).bit_length() - 1), column & (len(picks) - 1)
        terms = []
        for position, choices in enumerate(zip(*picks, strict=True)):
            byte = choices[0]
            for index, choice in enumerate(choices[1:], 1):
                byte = where(member.equals(index), choice, byte)
            byte_column = self.evaluate(group * group_bytes + byte)
            pointer = format_pointer(array, plane, (self.evaluate(row), byte_column))
            terms.append(f"__ldg({pointer}) << {8 * position}")
        return " | ".join(terms)


def _get_suffix(value: Value) -> str:
    """Return the suffix of C's literals and math functions for this value's precision."""
    return "f" if value.kind == "float" else ""


def _format_float(number: float, suffix: str) -> str:
    if math.isfinite(number):
        return f"{number!r}{suffix}"
    bits = "0x7fc00000" if math.isnan(number) else "0x7f800000"
    return f"({'float' if suffix else 'double'}){'-' * (number < 0)}__int_as_float({bits})"
