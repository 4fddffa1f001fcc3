"""Describes a launch by the shapes, strides and types of its arrays, whatever their addresses."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from malus.kernels.program import STEPS, STORAGE_DTYPES, Array, Scalar

type ArrayLayout = tuple[str, tuple[int, ...], tuple[int, ...], Any]
"""An array's name, shape, strides in bytes and NumPy dtype."""


@dataclass(frozen=True, eq=False)
class LaunchLayout:
    inputs: tuple[Array | Scalar, ...]
    outputs: tuple[Array, ...]
    """These two are compiled in."""
    integers: tuple[int, ...]
    """The integers among `Program.parameters`, with 0 for each address."""
    address_indices: tuple[int, ...]
    """Into `integers`: of the input arrays, then of the outputs."""
    input_shapes: dict[str, tuple[int, ...]]
    output_shapes: tuple[tuple[int, ...], ...]


@lru_cache(maxsize=1024)
def describe_launch(
    inputs: tuple[ArrayLayout, ...],
    scalar_names: tuple[str, ...],
    outputs: tuple[ArrayLayout, ...],
    batched: bool,
) -> LaunchLayout:
    """Return the layout of a launch. If `batched`, each array's first axis counts samples."""
    integers, address_indices, arrays = [*outputs[0][1][-2:], 0], [], []
    grids: dict[Hashable, str] = {}
    for index, layout in enumerate((*inputs, *outputs)):
        array, fields = _describe_array(layout, grids if index < len(inputs) else {}, batched)
        arrays.append(array)
        address_indices.append(len(integers))
        integers += fields
    return LaunchLayout(
        inputs=(*arrays[: len(inputs)], *(Scalar(name, "float") for name in scalar_names)),
        outputs=tuple(arrays[len(inputs) :]),
        integers=tuple(integers),
        address_indices=tuple(address_indices),
        input_shapes={name: shape for name, shape, *_ in inputs},
        output_shapes=tuple(shape for _, shape, *_ in outputs),
    )


def _describe_array(
    layout: ArrayLayout, grids: dict[Hashable, str], batched: bool
) -> tuple[Array, list[int]]:
    """Return what is compiled in, and the values of `Array.fields`.

    `grids` names the first array of each size and pair of pixel strides so far.
    """
    name, (*planes, height, width), (*strides, row_stride, column_stride), dtype = layout
    row_stride, column_stride = row_stride * (height > 1), column_stride * (width > 1)
    sample_strides = [strides.pop(0) * (planes.pop(0) > 1)] if batched else []
    step, remainder = divmod(column_stride, dtype.itemsize)
    twin = grids.setdefault((row_stride, column_stride, height, width), name)
    array = Array(
        name,
        STORAGE_DTYPES[dtype],
        tuple(planes),
        step=None if remainder or step not in STEPS else step,
        strides=tuple(strides) if height == width == 1 else None,
        twin="" if twin == name else twin,
        transposed=abs(column_stride) > abs(row_stride) > 0,
        batched=batched,
    )
    return array, [0, *sample_strides, *strides, row_stride, column_stride, height, width]
