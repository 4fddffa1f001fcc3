"""Symbolic scalars: arithmetic on them records what to do at each pixel."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Kind = Literal["float", "double", "int", "int64", "byte", "bool"]
type Number = Value | float
type Matrix = NDArray[Any]
"""A vector or matrix of numbers, so that `@` and slicing work on symbolic scalars too."""

FLOAT_KINDS = ("float", "double")


def _operator(op: str, *, swap: bool = False) -> Any:
    def method(self: "Value", other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented
        return _binary(op, other, self) if swap else _binary(op, self, other)

    return method


class Value:
    """One float32, float64 (double), int32, int64 or boolean at every pixel."""

    __slots__ = ("args", "detail", "is_boundary", "kind", "op")

    def __init__(self, op: str, kind: Kind, *args: "Value", detail: Any = None) -> None:
        self.op, self.kind, self.args, self.detail = op, kind, args, detail
        self.is_boundary = False

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __rshift__, equals = _operator("shr"), _operator("eq")

    def __neg__(self) -> "Value":
        return self.args[0] if self.op == "neg" else Value("neg", self.kind, self)

    def __abs__(self) -> "Value":
        return Value("abs", self.kind, self)

    def __invert__(self) -> "Value":
        return Value("not", "bool", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel can't branch on a pixel's value: use where()")

    def to(self, kind: Kind) -> "Value":
        """Convert between float and double, or float and int. An int must be whole and in range."""
        return self if kind == self.kind else Value(f"to_{kind}", kind, self)

    def at(self, down: int, right: int) -> "Value":
        """This float at a neighbouring pixel, mirrored about the outermost rows and columns.

        Filters built on it must be symmetric: back ends differ in which stage they mirror.
        """
        return Value("at", "float", self, detail=(down, right))

    def repeated(self) -> "Value":
        """This float, continued past the edges by repeating the outermost four rows and columns.

        That keeps the phase of a 4x4 pattern. A program that uses it mirrors nothing: its filters
        are computed past the edges too, and may read arrays only through such values.
        """
        return Value("repeated", "float", self)


ROW, COLUMN = Value("row", "int"), Value("column", "int")


def constant(number: Any, kind: Kind = "float") -> Value:
    """`number` as a Value, unless it is one."""
    if isinstance(number, Value):
        return number
    if isinstance(number, bool | np.bool_):
        kind = "bool"
    if kind == "float":
        number = np.float32(number)
    exact = float(number).hex() if kind in FLOAT_KINDS else int(number)
    return Value("constant", kind, detail=exact)


def _alike(a: Any, b: Any) -> tuple[Value, Value]:
    """Give a literal the kind of its partner."""
    kinds = {v.kind for v in (a, b) if isinstance(v, Value)}
    if len(kinds) > 1:
        raise TypeError(f"can't combine {a.kind} with {b.kind}")
    kind = kinds.pop() if kinds else "int" if type(a) is type(b) is int else "float"
    return constant(a, kind), constant(b, kind)


def _simplify(op: str, a: Any, b: Any) -> Any:
    """Drop work on literal zeros and ones, which makes products with sparse matrices free."""
    if op in ("add", "mul", "and", "or") and not isinstance(a, Value):
        a, b = b, a
    if isinstance(b, Value):
        return -b if op == "sub" and not isinstance(a, Value) and a == 0 else None
    if op in ("add", "sub", "or", "shr") and b == 0:
        return a
    if op in ("mul", "div") and abs(b) == 1:
        return a if b == 1 else -a
    return 0.0 if op == "mul" and b == 0 else None


def _binary(op: str, left: Any, right: Any) -> Any:
    if (simple := _simplify(op, left, right)) is not None:
        return simple
    a, b = _alike(left, right)
    # Fusing here, not in the compilers, gives the same bits on every back end.
    if op in ("add", "sub") and a.kind in FLOAT_KINDS:
        if b.op == "mul":
            return Value("fma", a.kind, b.args[0] if op == "add" else -b.args[0], b.args[1], a)
        if a.op == "mul":
            return Value("fma", a.kind, *a.args, b if op == "add" else -b)
    return Value(op, "bool" if op in ("lt", "le", "eq") else a.kind, a, b)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """Choose by a condition, element by element if given matrices."""
    if isinstance(then, np.ndarray) or isinstance(otherwise, np.ndarray):
        return np.frompyfunc(lambda a, b: where(condition, a, b), 2, 1)(then, otherwise)
    if not isinstance(condition, Value):
        return then if condition else otherwise
    a, b = _alike(then, otherwise)
    return Value("where", a.kind, condition, a, b)


def mark_boundary(value: Any) -> Any:
    """Hint that a float is one of a few that separate two long parts of a program, and return it.

    Results don't change. The CPU computes the parts in separate loops, which are short enough to
    stay in registers and to overlap their iterations.
    """
    if isinstance(value, Value) and value.kind == "float" and value.args and value.op != "at":
        value.is_boundary = True
    return value


def sqrt(x: Any) -> Value:
    value = constant(x)
    return Value("sqrt", value.kind, value)


def floor(x: Value) -> Value:
    return Value("floor", x.kind, x)
