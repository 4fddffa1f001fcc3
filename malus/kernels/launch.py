"""Runs a per-pixel function over arrays, on the device that holds them."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from malus.kernels.cpu import CpuKernel
from malus.kernels.cuda import CudaKernel
from malus.kernels.layout import LaunchLayout, describe_launch
from malus.kernels.program import Array, Program, Scalar, ordered, trace

Function = Callable[..., Mapping[str, Any]]
_ReadTests = tuple[tuple[str, Callable[..., bool]], ...]

_COUNT_ADDRESS_INDEX = 2
"""In `Program.parameters`."""


def launch(
    function: Function,
    options: tuple[Hashable, ...],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    count: tuple[str, Any] | None = None,
    *,
    batched: bool = False,
) -> None:
    """Fill `outputs` with the results of the same names of `function(*options, **inputs)`.

    Options are compiled in. Of the inputs, a float is a run-time parameter, an array of shape
    (..., H, W) or (..., 1, 1) arrives as a `program.Array`, and None is left out. Outputs are
    contiguous along rows and overlap no input. `count` names a flag among the results, and an
    int32 array to whose first element the number of its true pixels is added.

    If `batched`, one launch covers N samples. Every array then has a leading axis of length N, or
    of length 1 for an input that they share, and the array of `count` has N contiguous elements.
    """
    arrays, layouts, scalars = [], [], {}
    for name, value in inputs.items():
        if isinstance(value, float):
            scalars[name] = value
        elif value is not None:
            arrays.append(value)
            layouts.append((name, value.shape, value.strides, value.dtype))
    targets = list(outputs.values())
    output_layouts = [(name, a.shape, a.strides, a.dtype) for name, a in outputs.items()]
    layout = describe_launch(tuple(layouts), tuple(scalars), tuple(output_layouts), batched)
    on_host = isinstance(targets[0], np.ndarray)
    kernel, reads = _compile(
        function, options, layout.inputs, layout.outputs, count and count[0], on_host
    )
    _check_shapes(function, layout, reads, count and count[1].size)
    if not targets[0].size:
        return
    numbers: list[float] = [*layout.integers, *scalars.values()]
    for index, array in zip(layout.address_indices, arrays + targets, strict=True):
        numbers[index] = array.ctypes.data if on_host else array.data.ptr
    if count:
        arrays.append(counter := count[1])
        numbers[_COUNT_ADDRESS_INDEX] = counter.ctypes.data if on_host else counter.data.ptr
    kernel(numbers, arrays, targets)


@lru_cache(maxsize=1024)
def _check_shapes(
    function: Function, layout: LaunchLayout, reads: _ReadTests, counter_size: int | None
) -> None:
    """Raise ValueError if the kernel would read or write outside an array."""
    first, shapes = layout.output_shapes[0], layout.input_shapes
    size, sample_count = first[-2:], first[0]
    if any(shape[-2:] != size for shape in layout.output_shapes) or not all(
        covers(shapes[name][-2:], size) for name, covers in reads
    ):
        raise ValueError(f"the arrays of {function.__name__} don't fit its {size} pixels")
    if layout.outputs[0].batched and not (
        all(shape[0] == sample_count for shape in layout.output_shapes)
        and all(shape[0] in (1, sample_count) for shape in shapes.values())
        and counter_size in (None, sample_count)
    ):
        raise ValueError(f"the arrays of {function.__name__} don't have {sample_count} samples")


@lru_cache(maxsize=512)
def _compile(
    function: Function,
    options: tuple[Hashable, ...],
    inputs: tuple[Array | Scalar, ...],
    outputs: tuple[Array, ...],
    count: str | None,
    on_host: bool,
) -> tuple[CpuKernel | CudaKernel, _ReadTests]:
    if any(output.step not in (0, 1) for output in outputs):
        raise ValueError("outputs must be contiguous along rows")
    # On Windows, comparing with a NaN constant sets a flag that NumPy's loops would warn of.
    with np.errstate(invalid="ignore"):
        program = trace(partial(function, *options), inputs, outputs, count)
    return (CpuKernel if on_host else CudaKernel)(program), _reads(program)


def _reads(program: Program) -> _ReadTests:
    """For each way that an input is read, a test that its size keeps the reads inside it."""
    tests: dict[tuple[str, Hashable], Callable[..., bool]] = {}
    for value in ordered(program.results):
        match value.op, value.detail:
            case "load", (array, _):
                tests[array.name, "load"] = lambda has, grid: has in (grid, (1, 1))
            case "gather", (array, _, block, _):
                tests[array.name, block] = lambda has, _, b=block: has[0] >= b[0] and has[1] >= b[1]
            case "word", (array, _, nbytes, picks):
                tests[array.name, "word"] = lambda has, grid, n=nbytes, p=picks: (
                    grid[1] % len(p) == 0 and has == (grid[0], grid[1] // len(p) * n)
                )
    return tuple((name, test) for (name, _), test in tests.items())
