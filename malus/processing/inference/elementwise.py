"""One kernel for elementwise operations, copies and dot products on strided float32 arrays."""

import sys
from typing import Any

import numpy as np

from malus.processing.inference.compilation import compile_kernel

EXPRESSIONS = {
    "Identity": "x",
    "Abs": "fabsf(x)",
    "Neg": "-x",
    "Reciprocal": "1.0f / x",
    "Relu": "x < 0.0f ? 0.0f : x",
    "Sqrt": "sqrtf(x)",
    "Add": "x + y",
    "Sub": "x - y",
    "Mul": "x * y",
    "Div": "x / y",
    "Max": "x > y || x != x ? x : y",
    "Min": "x < y || x != x ? x : y",
    "Sigmoid": "1.0f / (1.0f + expf(-x))",
    "Tanh": "tanhf(x)",
    "Exp": "expf(x)",
}
"""CUDA C, by ONNX operator. The kernel is memory-bound, so it selects one at run time."""

_REDUCTIONS = {"Dot": "x * y", "Sum": "x", "Mean": "x"}
_OPCODES = {name: code for code, name in enumerate(EXPRESSIONS | _REDUCTIONS)}
_CASES = " ".join(
    f"case {_OPCODES[name]}: return {text};" for name, text in (EXPRESSIONS | _REDUCTIONS).items()
)
_BLOCK_THREADS, _THREAD_ELEMENTS = 256, 4
MAX_ELEMENT_COUNT = 2**31 - 1

_SOURCE = r"""
struct Axis { long long size, out_stride, x_stride, y_stride; };
struct Axes { Axis term, outer[RANK]; };

__device__ __forceinline__ float evaluate(int opcode, float x, float y) {
  switch (opcode) { CASES }
  return x;
}

extern "C" __global__ void apply_operation(
    float* __restrict__ out, const float* __restrict__ x, const float* __restrict__ y,
    int opcode, int element_count, const Axes axes) {
  const unsigned first = blockIdx.x * (BLOCK_THREADS * THREAD_ELEMENTS) + threadIdx.x;
  long long out_offsets[THREAD_ELEMENTS];
  const float *xs[THREAD_ELEMENTS], *ys[THREAD_ELEMENTS];
  float results[THREAD_ELEMENTS];
  #pragma unroll
  for (int i = 0; i < THREAD_ELEMENTS; i++) {
    unsigned rest = min(first + i * BLOCK_THREADS, (unsigned)element_count - 1);
    out_offsets[i] = 0, xs[i] = x, ys[i] = y;
    #pragma unroll
    for (int k = RANK - 1; k >= 0; k--) {
      const Axis axis = axes.outer[k];
      const unsigned quotient = k ? rest / (unsigned)axis.size : 0;
      const unsigned index = rest - quotient * (unsigned)axis.size;
      out_offsets[i] += index * axis.out_stride;
      xs[i] += index * axis.x_stride, ys[i] += index * axis.y_stride;
      rest = quotient;
    }
    results[i] = -0.0f;  // The additive identity that also preserves the sign of a zero.
  }
  for (int term = 0; term < (int)axes.term.size; term++) {
    float a[THREAD_ELEMENTS], b[THREAD_ELEMENTS];
    #pragma unroll
    for (int i = 0; i < THREAD_ELEMENTS; i++) {
      a[i] = *xs[i], b[i] = *ys[i];
      xs[i] += axes.term.x_stride, ys[i] += axes.term.y_stride;
    }
    #pragma unroll
    for (int i = 0; i < THREAD_ELEMENTS; i++) results[i] += evaluate(opcode, a[i], b[i]);
  }
  #pragma unroll
  for (int i = 0; i < THREAD_ELEMENTS; i++) {
    if (opcode == MEAN_OPCODE) results[i] /= axes.term.size;
    if (first + i * BLOCK_THREADS < element_count) out[out_offsets[i]] = results[i];
  }
}
"""


def allocate_tensor(shape: tuple[int, ...]) -> Any:
    """Return an uninitialised float32 CuPy array whose size the kernels can index."""
    if not 0 < np.prod(shape, dtype=object) <= MAX_ELEMENT_COUNT:
        raise ValueError(f"a tensor of shape {shape} is empty or has 2**31 or more elements")
    return sys.modules["cupy"].empty(shape, np.float32)


def apply_operation(name: str, x: Any, y: Any = None, out: Any = None) -> Any:
    """Queue an operation on float32 CuPy arrays of any strides, which are broadcast together.

    Args:
        name: A key of `EXPRESSIONS`; or Dot, Sum or Mean, which reduce the last axis.
        x: The first operand.
        y: The second operand, if the operation has one.
        out: The result's array, of any strides. By default a new, contiguous one.
    """
    cupy, y = sys.modules["cupy"], x if y is None else y
    if not all(isinstance(a, cupy.ndarray) and a.dtype == np.float32 for a in (x, y)):
        raise ValueError(f"the operands are {x.dtype} and {y.dtype}, not float32")
    shape = x.shape if x.shape == y.shape else np.broadcast_shapes(x.shape, y.shape)
    operand_strides = [_get_element_strides(operand, len(shape)) for operand in (x, y)]
    term_axis = [1, 0, 0, 0]
    if name in _REDUCTIONS:
        shape, term_axis = shape[:-1], [shape[-1], 0, *(s.pop() for s in operand_strides)]
    out = allocate_tensor(shape) if out is None else out
    if out.shape != shape:
        raise ValueError(f"the result has shape {shape}, but out has {out.shape}")
    axes = _merge_axes(shape, _get_element_strides(out, len(shape)), *operand_strides)
    kernel = compile_kernel(
        cupy,
        _SOURCE,
        "apply_operation",
        RANK=len(axes),
        CASES=_CASES,
        MEAN_OPCODE=_OPCODES["Mean"],
        BLOCK_THREADS=_BLOCK_THREADS,
        THREAD_ELEMENTS=_THREAD_ELEMENTS,
    )
    table = np.array([term_axis, *axes], np.int64).reshape(-1)
    by_value = table.view([("axes", np.int64, table.size)])
    block_count = -(-out.size // (_BLOCK_THREADS * _THREAD_ELEMENTS))
    arguments = out, x, y, np.int32(_OPCODES[name]), np.int32(out.size), by_value
    kernel((block_count,), (_BLOCK_THREADS,), arguments)
    return out


def make_contiguous(tensor: Any) -> Any:
    return tensor if tensor.flags.c_contiguous else apply_operation("Identity", tensor)


def _get_element_strides(array: Any, rank: int) -> list[int]:
    """Return the strides in elements, after broadcasting to `rank` axes."""
    strides = [s // 4 * (n > 1) for n, s in zip(array.shape, array.strides, strict=True)]
    return [0] * (rank - len(strides)) + strides


def _merge_axes(shape: tuple[int, ...], *strides: list[int]) -> list[list[int]]:
    """Return each axis as its size and strides. Merging adjacent axes saves integer divisions."""
    axes: list[list[int]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if axes and axes[-1][1:] == [size * step for step in steps]:
            axes[-1] = [axes[-1][0] * size, *steps]
        elif size > 1:
            axes.append([size, *steps])
    return axes or [[1, 0, 0, 0]]
