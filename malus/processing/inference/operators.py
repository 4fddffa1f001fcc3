"""The supported ONNX operators, as functions of a node's inputs and attributes.

A float32 tensor is a CuPy array. An integer tensor is a NumPy array: it holds shapes and indices,
so it never depends on a device value. Each function takes exactly the attributes that it
implements, as keywords, and raises ValueError for a value that it does not.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from malus.processing.inference.convolution import convolve, pack_weights
from malus.processing.inference.elementwise import (
    EXPRESSIONS,
    allocate_tensor,
    apply_operation,
    make_contiguous,
)

OPSETS = range(13, 26)
"""In these, the operators below differ only in their types, and in optional parameters."""

_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    "Max": np.maximum,
    "Min": np.minimum,
}


def _is_on_host(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray)


def _require_value(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise ValueError(f"{name}={value!r} is not supported")


def _reshape(tensor: Any, shape: Sequence[int]) -> Any:
    return (tensor if _is_on_host(tensor) else make_contiguous(tensor)).reshape(tuple(shape))


def _slice_axis(tensor: Any, axis: int, index: slice) -> Any:
    return tensor[(slice(None),) * (axis % tensor.ndim) + (index,)]


def _run_elementwise(name: str, first: Any, *others: Any) -> Any:
    operation = partial(apply_operation, name)
    function = _INTEGER_FUNCTIONS.get(name, operation) if _is_on_host(first) else operation
    if not others and name not in ("Max", "Min"):
        return function(first)
    return reduce(function, others, first)


def _run_clip(tensor: Any, low: Any = None, high: Any = None) -> Any:
    tensor = tensor if low is None else _run_elementwise("Max", tensor, low)
    return tensor if high is None else _run_elementwise("Min", tensor, high)


def _run_conv(
    images: Any,
    packed_weights: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (1, 1),
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
    fused_relu: bool = False,
) -> Any:
    _require_value("auto_pad", auto_pad, "NOTSET", "VALID")
    return convolve(images, packed_weights, bias, strides, pads, dilations, fused_relu)


def _run_average_pool(
    images: Any,
    packed_weights: Any,
    *,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attributes: Any,
) -> Any:
    """Convolve each channel with the box filter that the graph loader supplies."""
    _require_value("ceil_mode", ceil_mode, 0)
    if any(attributes.get("pads", ())):
        _require_value("count_include_pad", count_include_pad, 1)
    pooled = _run_conv(_reshape(images, (-1, 1, *images.shape[2:])), packed_weights, **attributes)
    return pooled.reshape(*images.shape[:2], *pooled.shape[2:])


def _run_matmul(left: Any, right: Any) -> Any:
    if min(left.ndim, right.ndim) < 2:
        raise ValueError(f"the operands {left.shape} and {right.shape} are not both matrices")
    return apply_operation("Dot", left[..., None, :], right.swapaxes(-1, -2)[..., None, :, :])


def _run_reduction(
    name: str, tensor: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    if axes is None or len(axes) == 0:
        axes = () if noop_with_empty_axes else range(tensor.ndim)
    reduced = {int(axis) % tensor.ndim for axis in axes}
    shape = [1 if i in reduced else n for i, n in enumerate(tensor.shape)]
    for axis in sorted(reduced, reverse=True):
        order = (*(i for i in range(tensor.ndim) if i != axis), axis)
        tensor = apply_operation(name, tensor.transpose(order))
    return _reshape(tensor, shape) if keepdims else tensor


def _run_concat(*tensors: Any, axis: int) -> Any:
    if _is_on_host(tensors[0]):
        return np.concatenate(tensors, axis)
    shape, start = list(tensors[0].shape), 0
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    result = allocate_tensor(tuple(shape))
    for tensor in tensors:
        stop = start + tensor.shape[axis]
        if stop > start:
            apply_operation("Identity", tensor, out=_slice_axis(result, axis, slice(start, stop)))
        start = stop
    return result


def _run_split(tensor: Any, sizes: Any = None, *, axis: int = 0, num_outputs: int) -> list[Any]:
    if sizes is None:
        sizes = [-(-tensor.shape[axis] // num_outputs)] * num_outputs
    stops = np.cumsum(sizes).tolist()
    return [
        _slice_axis(tensor, axis, slice(a, b)) for a, b in zip([0, *stops], stops, strict=False)
    ]


def _run_slice(tensor: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = i if axes is None else int(axes[i]), 1 if steps is None else int(steps[i])
        size = tensor.shape[axis]
        start, end = max(min(start, size), -size), max(min(end, size), -size - 1)
        tensor = _slice_axis(tensor, axis, slice(start, end, step))
    return tensor


def _run_gather(tensor: Any, indices: Any, *, axis: int = 0) -> Any:
    if _is_on_host(tensor):
        return np.take(tensor, indices, axis)
    _require_value("the rank of indices", indices.ndim, 0)
    return tensor[(slice(None),) * (axis % tensor.ndim) + (int(indices), ...)]


def _run_reshape(tensor: Any, shape: Any, *, allowzero: int = 0) -> Any:
    sizes = enumerate(shape.tolist())
    return _reshape(tensor, [n if n or allowzero else tensor.shape[i] for i, n in sizes])


def _run_squeeze(tensor: Any, axes: Any = None) -> Any:
    dropped = range(tensor.ndim) if axes is None else (axes % tensor.ndim).tolist()
    return _reshape(tensor, [n for i, n in enumerate(tensor.shape) if n != 1 or i not in dropped])


def _run_unsqueeze(tensor: Any, axes: Any) -> Any:
    shape = list(tensor.shape)
    for axis in sorted(axes.reshape(-1) % (tensor.ndim + axes.size)):
        shape.insert(axis, 1)
    return _reshape(tensor, shape)


def _run_expand(tensor: Any, shape: Any) -> Any:
    library = np if _is_on_host(tensor) else sys.modules["cupy"]
    return library.broadcast_to(tensor, np.broadcast_shapes(tensor.shape, tuple(shape.tolist())))


def _run_transpose(tensor: Any, *, perm: Sequence[int] = ()) -> Any:
    return tensor.transpose(tuple(perm or reversed(range(tensor.ndim))))


def _run_shape(tensor: Any, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(tensor.shape[start:end], np.int64)


def _run_depth_to_space(tensor: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    n, _, height, width = tensor.shape
    if mode == "CRD":
        shape, order = (n, -1, blocksize, blocksize, height, width), (0, 1, 4, 2, 5, 3)
    else:
        shape, order = (n, blocksize, blocksize, -1, height, width), (0, 3, 4, 1, 5, 2)
    blocks = _reshape(tensor, shape).transpose(order)
    return _reshape(blocks, (n, -1, height * blocksize, width * blocksize))


def _run_space_to_depth(tensor: Any, *, blocksize: int) -> Any:
    n, channel_count, height, width = tensor.shape
    size = height // blocksize, width // blocksize
    blocks = _reshape(tensor, (n, channel_count, size[0], blocksize, size[1], blocksize))
    return _reshape(blocks.transpose(0, 3, 5, 1, 2, 4), (n, -1, *size))


def make_box_filter(kernel_shape: Sequence[int]) -> Any:
    """Return AveragePool's weights, on the host."""
    return np.full((1, 1, *kernel_shape), 1 / math.prod(kernel_shape), np.float32)


PACK_WEIGHTS = "PackWeights"
"""The node that the graph loader inserts before each convolution."""

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_run_elementwise, name) for name in EXPRESSIONS},
    "AveragePool": _run_average_pool,
    "Clip": _run_clip,
    "Concat": _run_concat,
    "Conv": _run_conv,
    "DepthToSpace": _run_depth_to_space,
    "Expand": _run_expand,
    "Gather": _run_gather,
    "Identity": lambda tensor: tensor,
    "MatMul": _run_matmul,
    "ReduceMean": partial(_run_reduction, "Mean"),
    "ReduceSum": partial(_run_reduction, "Sum"),
    "Reshape": _run_reshape,
    "Shape": _run_shape,
    "Slice": _run_slice,
    "SpaceToDepth": _run_space_to_depth,
    "Split": _run_split,
    "Squeeze": _run_squeeze,
    "Transpose": _run_transpose,
    "Unsqueeze": _run_unsqueeze,
    PACK_WEIGHTS: pack_weights,
}
