"""A traced function: what it reads and writes, and the order in which to compute it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from malus.kernels.maths import clip
from malus.kernels.values import Kind, Value, constant

HEIGHT, WIDTH = (Value("parameter", "int", detail=name) for name in ("height", "width"))
"""The size of the grid of pixels that a kernel runs over."""

DTYPES = {
    np.dtype(name): name
    for name in "bool uint8 int8 uint16 int16 uint32 int32 float32 float64".split()  # noqa: SIM905
}
"""What kernels read. They write bool, int32, float32 and float64."""

STORAGE_DTYPES = DTYPES | {np.dtype("int64"): "int64"}
"""Values of kind int64 are read from, and written to, any integer or boolean type of these."""

STEPS = (-1, 0, 1, 2)
"""Distances between neighbouring columns, in elements, that get code of their own."""

Plane = tuple[int, ...]
Picks = tuple[tuple[int, ...], ...]


class Array(NamedTuple):
    """What compiled code depends on in an array of shape (*planes, H, W)."""

    name: str
    dtype: str
    planes: tuple[int, ...]
    step: int | None
    strides: tuple[int, ...] | None = None
    """Between the planes, if all pixels share one value: known, they take up no registers."""
    twin: str = ""
    """An earlier input with the same rows and columns, whose index arithmetic serves both."""
    transposed: bool = False
    """Whether its rows lie closer together than its columns."""
    batched: bool = False
    """Whether a sample axis precedes `planes`. A traced function sees one sample."""

    @property
    def kind(self) -> Kind:
        return "bool" if self.dtype == "bool" else "float"

    @property
    def fields(self) -> list[str]:
        """The names of the run-time integers that place it in memory."""
        strides = [f"stride{axis}" for axis in range(len(self.planes))]
        if self.batched:
            strides.insert(0, "sample_stride")
        names = ["address", *strides, "row_stride", "column_stride", "height", "width"]
        return [f"{self.name}_{name}" for name in names]

    def stride(self, axis: int) -> int | str:
        """Between planes, in bytes: a number, or the name of a run-time one."""
        return self.strides[axis] if self.strides else f"{self.name}_stride{axis}"

    def field(self, name: str) -> str:
        """The run-time integer that holds its row_stride, column_stride, height or width."""
        return f"{self.twin or self.name}_{name}"

    @property
    def size(self) -> tuple[Value, Value]:
        height, width = (
            Value("parameter", "int", detail=self.field(n)) for n in ("height", "width")
        )
        return height, width

    def here(self, kind: Kind | None = None) -> Any:
        """Its value at this pixel, or the matrix of its planes' values.

        With `kind="double"`, numbers are read exactly, not rounded to float32.
        """
        return self._each(lambda plane: Value("load", kind or self.kind, detail=(self, plane)))

    def gather(
        self, row: Value, column: Value, block: tuple[int, int], kind: Kind | None = None
    ) -> list[list[Any]]:
        """Its values in a block of pixels, whose top left corner is clamped so that it fits.

        With `kind="int64"`, integers are read exactly, not rounded to float32.
        """
        height, width = self.size
        corner = clip(row, 0, height - block[0]), clip(column, 0, width - block[1])

        def at(*offset: int) -> Any:
            return self._each(
                lambda plane: Value(
                    "gather", kind or self.kind, *corner, detail=(self, plane, block, offset)
                )
            )

        return [[at(down, right) for right in range(block[1])] for down in range(block[0])]

    def word(self, plane: Plane, group_bytes: int, picks: Picks) -> Value:
        """An integer from rows of bytes in which each group holds `len(picks)` pixels.

        `picks[i]` lists the bytes of the group, lowest first, that make up its i-th pixel's word.
        """
        return Value("word", "int", detail=(self, plane, group_bytes, picks))

    def _each(self, make: Callable[..., Value]) -> Any:
        values = [make(plane) for plane in np.ndindex(self.planes)]
        return np.array(values, dtype=object).reshape(self.planes)[()]


class Scalar(NamedTuple):
    """A number that may change from one launch to the next."""

    name: str
    kind: Kind


class Store(NamedTuple):
    array: Array
    plane: Plane
    value: Value


@dataclass(frozen=True)
class Program:
    arrays: tuple[Array, ...]
    scalars: tuple[Scalar, ...]
    stores: tuple[Store, ...]
    count: Value | None
    """A flag whose true pixels are added to the int32 at `count_address`, one per sample."""

    @property
    def batched(self) -> bool:
        return self.arrays[-1].batched

    @property
    def parameters(self) -> list[Scalar]:
        """Every run-time number, in the order of a launch's arguments."""
        names = ["height", "width", "count_address", *(f for a in self.arrays for f in a.fields)]
        return [*(Scalar(name, "int") for name in names), *self.scalars]

    @property
    def results(self) -> list[Value]:
        return [s.value for s in self.stores] + ([] if self.count is None else [self.count])

    @property
    def repeats(self) -> bool:
        """Whether images are continued past their edges as in `Value.repeated`, not mirrored."""
        return any(value.op == "repeated" for value in ordered(self.results))


def trace(
    function: Callable[..., Mapping[str, Any]],
    inputs: Iterable[Array | Scalar],
    outputs: Iterable[Array],
    count: str | None,
) -> Program:
    """Call `function` on symbols, and keep what the outputs need."""
    inputs, outputs = tuple(inputs), tuple(outputs)
    symbols = {
        i.name: i if isinstance(i, Array) else Value("parameter", i.kind, detail=i.name)
        for i in inputs
    }
    results = function(**symbols)
    stores = []
    for output in outputs:
        matrix = np.asarray(results[output.name], dtype=object)
        target = output._replace(name=f"out_{output.name}")
        stores += [Store(target, p, constant(matrix[p])) for p in np.ndindex(output.planes)]
    return Program(
        arrays=(*(i for i in inputs if isinstance(i, Array)), *{s.array: 0 for s in stores}),
        scalars=tuple(i for i in inputs if isinstance(i, Scalar)),
        stores=tuple(stores),
        count=None if count is None else constant(results[count]),
    )


def ordered(
    roots: Iterable[Value], is_leaf: Callable[[Value], bool] = lambda _: False
) -> Iterator[Value]:
    """Every value that the roots need, once, each after its arguments."""
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, ready = stack.pop()
        if ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if not is_leaf(value):
                stack += [(arg, False) for arg in reversed(value.args)]
