"""The traced functions of `Augment`. Each sees one sample of a batched launch."""

from typing import Any, NamedTuple

import numpy as np

from malus.kernels.maths import NAN, is_finite
from malus.kernels.program import Array
from malus.kernels.values import Matrix, Value, where
from malus.optics import transforms
from malus.optics.pixels import intensities
from malus.optics.resampling import sample, sample_integers
from malus.processing.transforms.geometry import Mover, Sampling

type Columns = tuple[int, int, int]
"""The start, stop and step of a set of M's columns that a rotation mixes with no others."""


class BatchSampling(NamedTuple):
    """What is compiled into a kernel that transforms a batch."""

    sampling: Sampling
    has_on_grid_samples: bool
    """Whether some samples are only flipped, although others need interpolation."""
    reads_views: bool
    """Whether all samples have the same flip, which their source view has already applied."""


class LabelEncoding(NamedTuple):
    """Labels are copied as integers of their own size, whatever their type."""

    ignore: int
    """The bit pattern of the ignore label."""
    unknown_mask: int
    """A label with all of these bits set is ignored, such as a NaN. 0 if there is none."""


class SampleMover(Mover):
    """A `Mover` whose parameters are in an array: those of `Mover`, then the on-grid flag."""

    def __init__(self, options: BatchSampling, reference: Array, parameters: Array) -> None:
        *values, on_grid = parameters.here()
        super().__init__(options.sampling, reference, {f"move{i}": v for i, v in enumerate(values)})
        self._options, self._on_grid = options, on_grid > 0 if options.has_on_grid_samples else None

    def take(self, image: Array) -> Any:
        if self._options.reads_views:
            return image.here()
        interpolation, taps = self._options.sampling[:2]
        assert interpolation is not None
        return sample(image, self.row, self.column, interpolation, taps, self._on_grid)

    def compute_masks(self, measured: Value) -> tuple[Any, Any]:
        """Return where the pixel is valid, and where it keeps its value instead of the identity."""
        valid = measured & ~self.filled
        return valid, measured if self._options.sampling.outside == "mirror" else valid

    def take_labels(self, labels: Array, encoding: LabelEncoding, valid: Value) -> Any:
        ignore, mask = encoding
        return [
            where(valid & ~(label & mask).equals(mask) if mask else valid, label, ignore)
            for label in sample_integers(labels, self.row, self.column)
        ]


def _are_finite(values: Matrix, previous: Array | None = None) -> Any:
    flags = [is_finite(value) for value in values.flat] + ([previous.here()] if previous else [])
    return np.bitwise_and.reduce(np.array(flags))


def detect_missing_row(last_row: Array) -> dict[str, Any]:
    return {"missing": ~np.bitwise_or.reduce(np.array([v.equals(v) for v in last_row.here()]))}


def transform_image(
    options: BatchSampling,
    columns: Columns | None,
    encoding: LabelEncoding | None,
    image: Array,
    parameters: Array,
    last_row_count: Array | None = None,
    previous_finite: Array | None = None,
    labels: Array | None = None,
) -> dict[str, Any]:
    """Transform a Stokes image, or the given `columns` of a Mueller image, and its labels.

    `last_row_count` is 0 if the sample's last row of M is NaN at every pixel. `previous_finite`
    is the result `finite` of the launch for the other columns.
    """
    mover = SampleMover(options, image, parameters)
    values = mover.take(image)
    identity: Any
    if columns is None or last_row_count is None:
        identity, result = np.eye(len(values))[0], transforms.vectors(mover.t, values)
    else:
        identity = np.eye(4)[:, slice(*columns)]
        result = transforms.mueller(mover.t, values, slice(*columns))
        # A linear analyser does not measure this row, and no other row depends on it.
        result[3] = where(last_row_count.here().equals(0.0), identity[3], result[3])
    finite = _are_finite(result, previous_finite)
    valid, keep = mover.compute_masks(finite)
    results = {"image": where(keep, result, identity), "valid": valid, "finite": finite}
    if labels and encoding:
        results["labels"] = mover.take_labels(labels, encoding, valid)
    return results


def transform_labels(
    options: BatchSampling, encoding: LabelEncoding, labels: Array, parameters: Array, valid: Array
) -> dict[str, Any]:
    mover = SampleMover(options, labels, parameters)
    return {"labels": mover.take_labels(labels, encoding, valid.here())}


def subtract_dark(raw: Array, **levels: Any) -> dict[str, Any]:
    """Clipped values become NaN: after interpolation, they could no longer be recognised."""
    values, clipped = intensities(raw.here(), raw, **levels)
    return {"values": [where(flag, NAN, v) for flag, v in zip(clipped, values, strict=True)]}


def transform_planes(
    options: BatchSampling,
    kind: str,
    source: Array,
    reference: Array,
    parameters: Array,
    previous_finite: Array | None = None,
) -> dict[str, Any]:
    """Transform part of a raw sample. A pixel with a non-finite value becomes 0.

    `kind` is intensities, for planes of B; or states or uniform states, for rows of A or of W
    transposed. `reference` has the image's size.
    """
    mover = SampleMover(options, reference, parameters)
    values = source.here() if kind == "uniform states" else mover.take(source)
    if kind != "intensities":
        values = transforms.states(mover.t, values)
    finite = _are_finite(values, previous_finite)
    return {"values": where(finite, values, 0.0), "finite": finite}


def combine_masks(options: BatchSampling, parameters: Array, **finite: Array) -> dict[str, Any]:
    measured = finite["finite_b"].here() & finite["finite_a"].here() & finite["finite_w"].here()
    valid, keep = SampleMover(options, finite["finite_b"], parameters).compute_masks(measured)
    return {"valid": valid, "keep": keep}


def fill_with_air(B: Array, A: Array, W: Array, keep: Array) -> dict[str, Any]:
    """Where `keep` is false, B becomes A W: for a grid of states, or for a list of pairs."""
    air = A.here() @ W.here()[: A.planes[1]]
    return {"B": where(keep.here(), B.here(), air if len(B.planes) == 2 else air.diagonal())}
