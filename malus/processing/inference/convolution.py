"""A direct 2-D convolution in float32, tiled in registers, with fused bias and ReLU.

A warp covers 32 adjacent columns. Each thread accumulates a column of outputs for several output
channels, so an input is loaded once for all of them, and a warp's weight loads are broadcasts.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from malus.processing.inference.compilation import compile_kernel
from malus.processing.inference.elementwise import allocate_tensor, apply_operation, make_contiguous

_WARP_THREADS, _BLOCK_WARPS = 32, 4
_TILE_ROWS, _MAX_TILE_CHANNELS = 8, 8
"""The outputs of one thread."""
_UNROLLED_TAPS = 9
"""Loops over a filter's columns and over input channels are unrolled up to this many taps."""

_SOURCE = r"""
#define SPAN_ROWS ((TILE_ROWS - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1)
#define SPAN_COLUMNS (31 * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1)
static const int column_unroll = COLUMN_UNROLL, channel_unroll = CHANNEL_UNROLL;

template <bool AT_BORDER> __device__ __forceinline__ void accumulate(
    float (&sums)[TILE_ROWS][TILE_CHANNELS], const float* __restrict__ planes,
    const float* __restrict__ weights, int channel_count, int height, int width, int top,
    int left) {
  const float* corner = planes + ((long long)top * width + left);
  #pragma unroll channel_unroll
  for (int channel = 0; channel < channel_count; channel++, corner += (long long)height * width) {
    #pragma unroll column_unroll
    for (int tap_x = 0; tap_x < TAPS_X; tap_x++) {
      const bool column_inside = (unsigned)(left + tap_x * DILATION_X) < (unsigned)width;
      float inputs[SPAN_ROWS];
      #pragma unroll
      for (int row = 0; row < SPAN_ROWS; row++) {
        const bool inside = !AT_BORDER || (column_inside && (unsigned)(top + row) < height);
        inputs[row] = inside ? (corner + row * width)[tap_x * DILATION_X] : 0.0f;
      }
      #pragma unroll
      for (int tap_y = 0; tap_y < TAPS_Y; tap_y++, weights += TILE_CHANNELS) {
        float w[TILE_CHANNELS];
#if TILE_CHANNELS % 4 == 0
        #pragma unroll
        for (int m = 0; m < TILE_CHANNELS; m += 4) {
          const float4 four = *(const float4*)(weights + m);
          w[m] = four.x, w[m + 1] = four.y, w[m + 2] = four.z, w[m + 3] = four.w;
        }
#else
        #pragma unroll
        for (int m = 0; m < TILE_CHANNELS; m++) w[m] = weights[m];
#endif
        #pragma unroll
        for (int row = 0; row < TILE_ROWS; row++)
          #pragma unroll
          for (int m = 0; m < TILE_CHANNELS; m++)
            sums[row][m] = fmaf(inputs[row * STRIDE_Y + tap_y * DILATION_Y], w[m], sums[row][m]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * BLOCK_WARPS) convolve(
    float* __restrict__ out, const float* __restrict__ in, const float* __restrict__ weights,
    const float* __restrict__ bias, int batch_size, int group_count, int group_tile_count,
    int group_channel_count, int height, int width, int out_height, int out_width,
    int pad_top, int pad_left, int relu) {
  // Channel tiles vary fastest, so that the warps of a block share their inputs in the L1 cache.
  const unsigned tile_count = group_count * group_tile_count;
  const unsigned tiles_x = (out_width + 31) / 32;
  const unsigned tiles_y = (out_height + TILE_ROWS - 1) / TILE_ROWS;
  unsigned index = blockIdx.x * BLOCK_WARPS + threadIdx.y;
  const int tile = index % tile_count;
  index /= tile_count;
  const int warp_x = index % tiles_x * 32, x = warp_x + threadIdx.x;
  index /= tiles_x;
  const int y = index % tiles_y * TILE_ROWS, sample = index / tiles_y;
  if (sample >= batch_size || x >= out_width) return;

  const long long group = sample * group_count + tile / group_tile_count;
  in += group * group_channel_count * height * width;
  weights += tile * group_channel_count * (TAPS_X * TAPS_Y * TILE_CHANNELS);
  const int top = y * STRIDE_Y - pad_top, left = x * STRIDE_X - pad_left;
  const int warp_left = warp_x * STRIDE_X - pad_left;
  float sums[TILE_ROWS][TILE_CHANNELS] = {};
  if (top >= 0 && top + SPAN_ROWS <= height && warp_left >= 0 && warp_left + SPAN_COLUMNS <= width)
    accumulate<false>(sums, in, weights, group_channel_count, height, width, top, left);
  else
    accumulate<true>(sums, in, weights, group_channel_count, height, width, top, left);

  const long long plane_size = (long long)out_height * out_width;
  out += (sample * tile_count + tile) * TILE_CHANNELS * plane_size + y * out_width + x;
  #pragma unroll
  for (int m = 0; m < TILE_CHANNELS; m++, out += plane_size) {
    const float offset = bias ? bias[tile * TILE_CHANNELS + m] : 0.0f;
    #pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) {
      const float value = sums[row][m] + offset;
      if (y + row < out_height) out[row * out_width] = relu && value < 0.0f ? 0.0f : value;
    }
  }
}
"""


def pack_weights(weights: Any, group: int = 1) -> Any:
    """Reorder filters (M, C, KH, KW) to (group, tiles, C, KW, KH, channels of a tile)."""
    if weights.ndim != 4:
        raise ValueError(f"the weights have shape {weights.shape}: only 2-D filters are supported")
    group_size = len(weights) // group
    tile_size = next(
        n for n in (16, 8, 4, 3, 2, 1) if n <= _MAX_TILE_CHANNELS and group_size % n == 0
    )
    tiles = make_contiguous(weights).reshape(group, -1, tile_size, *weights.shape[1:])
    return apply_operation("Identity", tiles.transpose(0, 1, 3, 5, 4, 2))


def convolve(
    images: Any,
    packed_weights: Any,
    bias: Any,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    relu: bool,
) -> Any:
    """Queue a cross-correlation, as ONNX's Conv defines it, and return its result.

    Args:
        images: A float32 CuPy array (N, C, H, W).
        packed_weights: From `pack_weights`.
        bias: One value for each output channel, or None.
        strides: Vertical and horizontal, in pixels.
        pads: The zeros added at the top, left, bottom and right, in pixels.
        dilations: Vertical and horizontal, in pixels.
        relu: Whether negative results become 0.
    """
    batch_size, channel_count, height, width = images.shape
    groups, tiles, group_channels, taps_x, taps_y, tile_channels = packed_weights.shape
    if channel_count != groups * group_channels:
        raise ValueError(f"the input has {channel_count} channels, not {groups * group_channels}")
    out_height, out_width = (
        (size + pads[axis] + pads[axis + 2] - (taps - 1) * dilations[axis] - 1) // strides[axis] + 1
        for axis, (size, taps) in enumerate(((height, taps_y), (width, taps_x)))
    )
    out = allocate_tensor((batch_size, groups * tiles * tile_channels, out_height, out_width))
    kernel = compile_kernel(
        sys.modules["cupy"],
        _SOURCE,
        "convolve",
        TAPS_Y=taps_y,
        TAPS_X=taps_x,
        STRIDE_Y=strides[0],
        STRIDE_X=strides[1],
        DILATION_Y=dilations[0],
        DILATION_X=dilations[1],
        TILE_ROWS=_TILE_ROWS,
        TILE_CHANNELS=tile_channels,
        BLOCK_WARPS=_BLOCK_WARPS,
        COLUMN_UNROLL=min(taps_x, max(_UNROLLED_TAPS // taps_y, 1)),
        CHANNEL_UNROLL=min(4, max(_UNROLLED_TAPS // (taps_y * taps_x), 1)),
    )
    tiles_y, tiles_x = -(-out_height // _TILE_ROWS), -(-out_width // _WARP_THREADS)
    warp_count = batch_size * tiles_y * tiles_x * groups * tiles
    bias = np.uint64(0) if bias is None else make_contiguous(bias)
    counts = batch_size, groups, tiles, group_channels
    integers = *counts, height, width, out_height, out_width, *pads[:2], relu
    arguments = out, make_contiguous(images), packed_weights, bias, *map(np.int32, integers)
    kernel((-(-warp_count // _BLOCK_WARPS),), (_WARP_THREADS, _BLOCK_WARPS), arguments)
    return out
