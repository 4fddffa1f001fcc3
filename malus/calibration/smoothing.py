"""Takes the noise out of maps of A and W, and leaves what the data show to be real.

The elements are first mixed into channels of equal, independent noise. A polynomial surface of
the degree that the data support carries the trend, up to the very border. What it misses is
examined at every scale from coarse to fine, and kept where it exceeds the noise: in a few channels
all over the field (micro-polarizer scatter), or at one place (dust).
"""

import cv2
import numpy as np

from malus.calibration.frames import bands
from malus.calibration.references import Floats

MAX_DEGREE = 32
SAMPLE = 4000
"""How many pixels tell what structure a scale holds."""
MARGIN = 1.4
"""A channel holds structure if its variance is this many times what noise could make it."""
_SPLIT = np.array([3, -6, -16, 38, 90, 38, -16, -6, 3], np.float32) / 128
"""Turns doubled means of pairs into the pairs' members, exactly for polynomials up to degree 4."""


def smooth(maps: Floats, weights: Floats, covariance: Floats) -> Floats:
    """Smooth float32 (channels, H, W) in place. Returns how much of its own each pixel kept.

    A pixel's noise is `covariance` over its weight. Where that is 0, the result means nothing.
    """
    variances, axes = np.linalg.eigh(covariance)
    noisy = variances > 1e-7 * variances[-1]  # The scale of A and of W is fixed: no noise there.
    order = np.argsort(~noisy, kind="stable")
    scale, axes = np.sqrt(np.where(noisy, variances, 1))[order], axes[:, order]
    _mix(maps, (axes / scale).T)
    channels = maps[: noisy.sum()]
    trend = _Trend(channels, weights)
    trend.add(channels, -1)
    calm = _calm(channels, weights)  # Dust would make the surface ring.
    if calm.min() < 0.1:
        trend.add(channels, 1)
        trend = _Trend(channels, weights * calm)
        trend.add(channels, -1)
    kept = _denoise(channels, weights)
    trend.add(channels, 1)
    _mix(maps, axes * scale)
    return kept


def _mix(maps: Floats, matrix: Floats) -> None:
    matrix = matrix.astype(np.float32)
    for rows in bands(maps.shape[1:], len(maps)):
        band = maps[:, rows]
        band[:] = (matrix @ band.reshape(len(maps), -1)).reshape(band.shape)


class _Trend:
    """Each channel's weighted least-squares surface, less the degrees that are only noise."""

    def __init__(self, channels: Floats, weights: Floats) -> None:
        degree = int(min(MAX_DEGREE, np.sqrt(np.count_nonzero(weights)) / 2))
        down, across = (_polynomials(weights.max(axis) > 0, degree) for axis in (1, 0))
        tall, wide = down.shape[1], across.shape[1]
        i, j = np.indices((tall, wide)).reshape(2, -1)
        order = np.argsort(i + j, kind="stable")[: np.count_nonzero(i + j <= degree)]
        i, j = i[order], j[order]
        squares = [(p[:, :, None] * p[:, None]).reshape(len(p), -1) for p in (down, across)]
        gram = (squares[0].T @ weights @ squares[1]).reshape(tall, tall, wide, wide)
        gram = gram[i[:, None], i, j[:, None], j]
        # The ridge keeps terms within float32's reach where a mask leaves them undetermined.
        factor = np.linalg.cholesky(gram + 1e-6 * np.diag(np.diag(gram) * (i + j > 0)))
        self._down, self._across = down.astype(np.float32), across.astype(np.float32)
        # The mean comes out first: it is large, and float32 sums would round the rest away.
        centres = channels.reshape(len(channels), -1)[:, weights.argmax()]
        moments = [
            (self._down.T @ ((channel - centre) * weights) @ self._across)[i, j]
            for channel, centre in zip(channels, centres, strict=True)
        ]
        # In this basis each term has unit noise, so each degree can be weighed by itself.
        terms = np.linalg.solve(factor, np.transpose(moments))
        for shell in range(1, degree + 1):
            if (part := terms[i + j == shell]).size:
                u, s, vt = np.linalg.svd(part, full_matrices=False)
                terms[i + j == shell] = u * _shrunk(s, *part.shape) @ vt
        self._surfaces = np.zeros((len(channels), tall, wide), np.float32)
        self._surfaces[:, i, j] = np.linalg.solve(factor.T, terms).T
        self._surfaces[:, 0, 0] += centres

    def add(self, channels: Floats, sign: int) -> None:
        for channel, surface in zip(channels, self._surfaces, strict=True):
            channel += self._down @ (sign * surface) @ self._across.T


def _calm(channels: Floats, weights: Floats) -> Floats:
    """1 for most pixels; less where a neighbourhood departs from zero more than is usual."""
    energy = np.einsum("iyx,iyx->yx", channels, channels) * weights / len(channels)
    pooled = cv2.blur(energy, (5, 5))
    usual = 1.3 * max(1.0, float(np.median(pooled[::3, ::3])))
    result: Floats = np.square(np.square(usual / np.maximum(pooled, usual))) + np.float32(1e-3)
    return result


def _polynomials(used: Floats, degree: int) -> Floats:
    """Legendre's, over the span of the lines in use."""
    lines = np.flatnonzero(used)
    x = np.interp(np.arange(len(used)), (lines[0], lines[-1] + 1e-9), (-1, 1))
    return np.polynomial.legendre.legvander(x, min(degree, len(lines) - 1))


def _shrunk(singular: Floats, rows: int, columns: int) -> Floats:
    """The best estimate of a matrix's singular values under unit noise (Gavish and Donoho)."""
    s = np.maximum(singular, edge := np.sqrt(rows) + np.sqrt(columns))
    inside = np.maximum((s**2 - rows - columns) ** 2 - 4 * rows * columns, 0)
    return np.where(singular > 1.05 * edge, np.sqrt(inside) / s, 0)


def _denoise(channels: Floats, weights: Floats) -> Floats:
    """In place: the denoised half-size image, plus the detail that stands out from the noise."""
    if np.count_nonzero(weights) < 32:
        return _shrink(channels, weights)
    coarse_weights = _binned(weights)
    scale = np.divide(1, coarse_weights, np.zeros_like(coarse_weights), where=coarse_weights > 0)
    coarse = np.empty((len(channels), *scale.shape), np.float32)
    for channel, small in zip(channels, coarse, strict=True):
        small[:] = _binned(channel * weights) * scale
    _denoise(coarse, coarse_weights)
    for channel, small in zip(channels, coarse, strict=True):
        channel -= _enlarged(small, weights.shape)
    kept = _shrink(channels, weights)
    for channel, small in zip(channels, coarse, strict=True):
        channel += _enlarged(small, weights.shape)
    return kept


def _binned(plane: Floats) -> Floats:
    rows = plane[::2].copy()
    rows[: len(plane) // 2] += plane[1::2]
    result = rows[:, ::2].copy()
    result[:, : plane.shape[1] // 2] += rows[:, 1::2]
    return result


def _enlarged(plane: Floats, size: tuple[int, ...]) -> Floats:
    doubled = cv2.resize(plane, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    result: Floats = cv2.sepFilter2D(doubled, -1, _SPLIT, _SPLIT, borderType=cv2.BORDER_REFLECT)
    return result[: size[0], : size[1]]


def _shrink(detail: Floats, weights: Floats) -> Floats:
    """Wiener's filter for the structure found everywhere; pixels that stand out keep more."""
    n = len(detail)
    axes, variances = _structure(detail, weights)
    limit = 1.25 * (1 + 4.5 * np.sqrt(2 / n))
    kept = np.empty(weights.shape, np.float32)
    for rows in bands(weights.shape, n):
        band, w = detail[:, rows], weights[rows].ravel()
        d = band.reshape(n, -1)
        ratio = variances[:, None] * w
        gain = ratio / (1 + ratio)
        signal = axes @ (gain * (axes.T @ d))
        rest = d - signal
        energy = np.einsum("in,in->n", d, rest) * w / n
        own = np.where(energy > limit, 1 - 1 / np.maximum(energy, 1), np.float32(0))
        rest *= own
        band[:] = (rest + signal).reshape(band.shape)
        kept[rows] = (own + (1 - own) * gain.sum(0) / n).reshape(band.shape[1:])
    return kept


def _structure(detail: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mixtures of channels that vary more than noise does at most pixels, and by how much."""
    # Differences within the cells of the half-size image, whose noise no coarser scale has taken.
    first, second = _pairs(weights)
    if not len(first):
        return np.zeros((len(detail), 0), np.float32), np.zeros(0, np.float32)
    flat, w = detail.reshape(len(detail), -1), weights.ravel()
    w = w[first] * w[second] / (w[first] + w[second])
    sample = (flat.take(first, 1) - flat.take(second, 1)) * np.sqrt(w)
    whitened = sample
    for _ in range(3):
        energy = np.square(whitened).sum(0)
        usual = sample[:, energy <= 2.5 * np.median(energy)].astype(float)
        values, axes = np.linalg.eigh(usual @ usual.T / usual.shape[1])
        real = values > MARGIN * (1 + np.sqrt(len(detail) / usual.shape[1])) ** 2
        whitened = (axes / np.sqrt(np.where(real, values, 1))).T @ sample
    return axes[:, real].astype(np.float32), ((values[real] - 1) / (2 * w.mean())).astype(
        np.float32
    )


def _pairs(weights: Floats) -> tuple[Floats, Floats]:
    """Flat indices of some neighbours, side by side or one above the other, in 2x2 cells."""
    index = np.arange(weights.size, dtype=np.int32).reshape(weights.shape)
    first = np.concatenate([index[:, :-1:2].ravel(), index[:-1:2].ravel()])
    second = np.concatenate([index[:, 1::2].ravel(), index[1::2].ravel()])
    known = weights.ravel() > 0
    used = np.flatnonzero(known[first] & known[second])
    used = used[np.linspace(0, len(used) - 1, min(len(used), SAMPLE)).astype(int)]
    return first[used], second[used]
