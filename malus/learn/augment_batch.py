"""The transforms of a batch, as a table of parameters on the batch's device."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import InputError
from malus.kernels.launch import launch
from malus.learn.augment_kernels import BatchSampling
from malus.optics.resampling import TAPS
from malus.processing.arrays import Place
from malus.processing.transforms.geometry import Sampling, compute_move_parameters

_MAX_SCALAR_SAMPLES = 8
"""Up to this batch size, Python's floats are faster than NumPy's per-call overhead."""


class BatchTransform:
    """One flip and rotation for each sample. On a GPU, it costs one asynchronous upload.

    Args:
        context: The batch's device.
        angles: (N,) float64: each rotation, in degrees.
        mirrored: (N,) bool: whether each sample is mirrored before its rotation.
        size: A sample's height and width.
        interpolation: nearest, bilinear or bicubic.
        fill: identity or mirror.

    Attributes:
        angles, mirrored: The arguments, on the device.
        pixel_counts: (N, 1, 1) int32, each -H * W, so that counting every pixel gives exactly 0.
    """

    def __init__(
        self,
        context: Place,
        angles: NDArray[Any],
        mirrored: NDArray[Any],
        size: tuple[int, ...],
        interpolation: str,
        fill: str,
    ) -> None:
        if min(size) < 1:
            raise InputError(f"an image of {size[0]}x{size[1]} pixels can't be transformed")
        table = _compute_parameter_table(angles, mirrored, size)
        on_grid_count = np.count_nonzero(table[:, -1])
        interpolation = "nearest" if on_grid_count == len(angles) else interpolation
        taps = min(TAPS[interpolation], size[0]), min(TAPS[interpolation], size[1])
        self._shared_flip = _find_shared_flip(table) if on_grid_count == len(angles) else None
        self._options = BatchSampling(
            Sampling(interpolation, taps, fill),
            has_on_grid_samples=bool(on_grid_count) and interpolation != "nearest",
            reads_views=self._shared_flip is not None,
        )
        counts = np.full((len(angles), 1, 1), -size[0] * size[1], np.int32)
        arrays = [angles, table[..., None, None], counts, mirrored]
        if context.gpu is not None:
            arrays = _upload_together(context.xp, arrays)
        self.angles, self._parameters, self.pixel_counts, self.mirrored = arrays

    def view_source(self, array: Any) -> Any:
        """Return the view of `array` (..., H, W) that a kernel passes to `SampleMover.take`."""
        if self._shared_flip is None:
            return array
        return array[..., :: self._shared_flip[0], :: self._shared_flip[1]]

    def launch_kernel(
        self,
        function: Callable[..., Mapping[str, Any]],
        options: tuple[Hashable, ...],
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
    ) -> None:
        """Launch `function(sampling, *options, **inputs, parameters=...)` on every sample."""
        inputs = {**inputs, "parameters": self._parameters}
        launch(function, (self._options, *options), inputs, outputs, batched=True)


def split_range(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def _compute_parameter_table(
    angles: NDArray[Any], mirrored: NDArray[Any], size: tuple[int, ...]
) -> NDArray[np.float32]:
    """Return (N, 10): each sample's parameters of `SampleMover`."""

    def compute_row(angle: Any, is_mirrored: Any) -> tuple[Any, ...]:
        parameters, on_grid = compute_move_parameters(angle, 1.0 - 2.0 * is_mirrored, size, size)
        return *parameters, on_grid

    if 0 < len(angles) <= _MAX_SCALAR_SAMPLES:
        return np.array(list(map(compute_row, angles.tolist(), mirrored.tolist())), np.float32)
    return np.array(compute_row(angles, mirrored), np.float32).T.copy()


def _find_shared_flip(table: NDArray[np.float32]) -> tuple[int, int] | None:
    """Return the row and column steps, if all samples have the same flip and no other rotation.

    Contiguous loads from such a view are faster than gathers.
    """
    matrices = set(map(tuple, table[:, :4].tolist()))
    if len(matrices) != 1:
        return None
    row_step, shear, _, column_step = matrices.pop()
    return None if shear else (int(row_step), int(column_step))


def _upload_together(cupy: Any, arrays: list[Any]) -> list[Any]:
    """Upload arrays, ordered by decreasing item size, in one copy.

    CuPy stages the copy in pinned memory, which it keeps until the stream has read it.
    """
    buffer = cupy.asarray(np.frombuffer(b"".join([a.tobytes() for a in arrays]), np.uint8))
    views, start = [], 0
    for array in arrays:
        views.append(buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape))
        start += array.nbytes
    return views
