"""Textbook float64 optics from Jones calculus and LAPACK. It shares nothing with the product.

Matrices here have their axes last, as in NumPy; `image` moves them to the front.
"""

import numpy as np
from scipy import ndimage

SONY = ((90, 45), (135, 0))
_TO_STOKES = np.array([[1, 0, 0, 1], [1, 0, 0, -1], [0, 1, 1, 0], [0, 1j, -1j, 0]])


def image(stack):
    return np.ascontiguousarray(np.moveaxis(stack, (-2, -1), (0, 1)))


def stack(picture):
    return np.moveaxis(picture, (0, 1), (-2, -1)).astype(float)


def wrapped(difference, period=180):
    return np.abs((difference + period / 2) % period - period / 2)


def from_jones(jones):
    kron = np.einsum("...ij,...kl->...ikjl", jones, jones.conj()).reshape(*jones.shape[:-2], 4, 4)
    return (_TO_STOKES @ kron @ np.linalg.inv(_TO_STOKES)).real


def _turn(degrees):
    c, s = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.stack([np.stack([c, -s], -1), np.stack([s, c], -1)], -2)


def _linear_element(along, across, axis):
    along, across, axis = np.broadcast_arrays(along, across, axis)
    own = np.stack([along, across], -1)[..., None] * np.eye(2)
    return from_jones(_turn(axis) @ own @ _turn(-axis))


def retarder(retardance, fast_axis):
    return _linear_element(1, np.exp(-1j * np.radians(retardance)), fast_axis)


def diattenuator(diattenuation, axis):
    return _linear_element(np.sqrt(1 + diattenuation), np.sqrt(1 - diattenuation), axis)


def rotator(degrees):
    return from_jones(_turn(np.asarray(degrees, float)) + 0j)


def random_mueller(random, size, depolarization=(0, 0.9), retardance=(1, 179)):
    """Admissible matrices, as an image: a pure element, partly mixed with an ideal depolarizer."""

    def draw(low, high):
        return random.uniform(low, high, size)

    pure = rotator(draw(-40, 40)) @ retarder(draw(*retardance), draw(0, 180))
    kept = 1 - draw(*depolarization)[..., None] * np.array([0, 1, 1, 1])
    return image(kept[..., None] * pure @ diattenuator(draw(0.01, 0.7), draw(0, 180))) * draw(
        0.5, 2
    )


def coherency(m):
    """Cloude's, through the Choi matrix of the map on Jones coherency vectors."""
    kron = np.linalg.inv(_TO_STOKES) @ m @ _TO_STOKES
    return 0.5 * kron.reshape(*m.shape[:-2], 2, 2, 2, 2).swapaxes(-3, -2).reshape(m.shape)


def decompose(picture):
    M = stack(picture)
    m = M / M[..., :1, :1]
    d, p = m[..., 0, 1:], m[..., 1:, 0]
    size = np.linalg.norm(d, axis=-1)
    root = np.sqrt(1 - size**2)[..., None, None]
    unit = d / np.maximum(size, 1e-300)[..., None]
    first = np.zeros_like(m)
    first[..., 0, :] = first[..., :, 0] = m[..., 0, :]
    first[..., 1:, 1:] = root * np.eye(3) + (1 - root) * unit[..., :, None] * unit[..., None, :]
    rest = m @ np.linalg.inv(first)
    u, singular, vt = np.linalg.svd(rest[..., 1:, 1:])
    sign = np.linalg.det(u @ vt)
    u[..., 2] *= sign[..., None]
    R = np.zeros_like(m) + np.eye(4)
    R[..., 1:, 1:] = u @ vt
    values, vectors = np.linalg.eigh(coherency(m))
    positive = values.clip(0)
    shares = positive / positive.sum(-1, keepdims=True)
    choi = (vectors * positive[..., None, :]) @ vectors.conj().mT
    kron = 2 * choi.reshape(*m.shape[:-2], 2, 2, 2, 2).swapaxes(-3, -2).reshape(m.shape)
    filtered = image((_TO_STOKES @ kron @ np.linalg.inv(_TO_STOKES)).real)
    fast = np.degrees(np.arctan2(-R[..., 1, 3], R[..., 2, 3])) / 2 % 180
    return {
        "mueller": image(M),
        "mueller_normalized": image(m),
        "mueller_filtered": filtered / filtered[0, 0] * M[..., 0, 0],
        "intensity": M[..., 0, 0],
        "diattenuation": size,
        "diattenuation_axis": np.degrees(np.arctan2(d[..., 1], d[..., 0])) / 2 % 180,
        "polarizance": np.linalg.norm(p, axis=-1),
        "depolarization": 1 - singular.mean(-1),
        "depolarization_index": np.sqrt(((m**2).sum((-2, -1)) - 1) / 3),
        "retardance": np.degrees(np.arccos(np.clip(np.trace(R, 0, -2, -1) / 2 - 1, -1, 1))),
        "linear_retardance": np.degrees(np.arccos(R[..., 3, 3].clip(-1, 1))),
        "circular_retardance": np.degrees(
            np.arctan2(R[..., 1, 2] - R[..., 2, 1], R[..., 1, 1] + R[..., 2, 2])
        ),
        "fast_axis": fast,
        "slow_axis": (fast + 90) % 180,
        "diattenuator": image(first) * M[..., 0, 0],
        "retarder": image(R),
        "depolarizer": image(rest @ R.mT),
        "eigenvalues": np.moveaxis(values[..., ::-1], -1, 0),
        "min_eigenvalue": values[..., 0],
        "entropy": -(shares * np.log(shares.clip(1e-300))).sum(-1) / np.log(4),
        "admissible": values[..., 0] >= -1e-5,
        "negative_determinant": sign < 0,
        "gap": singular[..., 1] + sign * singular[..., 2],
    }


def assert_maps_close(found, expected, where=True, degrees=0.05, fraction=1e-4, full_scale=None):
    """Given the mosaic's `full_scale`, intensities may differ by its float32 rounding errors."""
    for name, values in found.items():
        angular = name.endswith(("axis", "retardance", "aop"))
        error = values.astype(float) - expected[name]
        if angular:
            error = wrapped(error, 360 if name.endswith("retardance") else 180)
        error = np.where(np.isnan(values) & np.isnan(expected[name]), 0, np.abs(error))
        worst = np.max(error, where=where, initial=0)
        limit = degrees if angular else fraction
        if full_scale and name in ("i0", "i45", "i90", "i135", "s0", "s1", "s2"):
            limit = 2e-6 * full_scale
        assert worst <= limit, f"{name} is off by {worst}"


def sample_mosaic(channels, layout=SONY):
    """`channels` maps each angle to its full image."""
    mosaic = np.empty_like(channels[0])
    for row, column in np.ndindex(2, 2):
        mosaic[row::2, column::2] = channels[layout[row][column]][row::2, column::2]
    return mosaic


def malus_law(s0, dolp, aop):
    return {a: s0 / 2 * (1 + dolp * np.cos(2 * np.radians(aop - a))) for a in (0, 45, 90, 135)}


def dilate_by_default_filter(flags):
    """Return the pixels into which `demosaic` carries a flagged one: 7x7 without the corners."""
    footprint = np.ones((7, 7), bool)
    footprint[::6, ::6] = False
    return ndimage.maximum_filter(flags, footprint=footprint, mode="mirror")


def demosaic(mosaic, method="ratio", layout=SONY):
    """By convolving each channel's samples, with zeros between them."""
    mosaic = mosaic.astype(float)

    def blur(picture, taps):
        return ndimage.convolve(picture, np.outer(taps, taps), mode="mirror")

    guide = blur(mosaic, [0.25, 0.5, 0.25]) if method == "difference" else np.zeros_like(mosaic)
    level = 1.0
    if method == "ratio":
        root = blur(np.sqrt(np.abs(mosaic)), [0.25, 0.5, 0.25])
        guide = (root - 5 / 16 * ndimage.laplace(root, mode="mirror")).clip(0) ** 2
        level = root**2
    residual = (mosaic - guide) / np.where(level == 0, 1, level)
    taps = np.array([-1, 0, 9, 16, 9, 0, -1]) / 16 if method == "bicubic" else [0.5, 1, 0.5]
    maps = {}
    for row, column in np.ndindex(2, 2):
        sparse = np.zeros_like(mosaic)
        sparse[row::2, column::2] = residual[row::2, column::2]
        whole = mosaic[row::2, column::2][: len(mosaic) // 2, : mosaic.shape[1] // 2]
        maps[f"i{layout[row][column]}"] = (
            whole if method == "superpixel" else guide + level * blur(sparse, taps)
        )
    s0, s1, s2 = sum(maps.values()) / 2, maps["i0"] - maps["i90"], maps["i45"] - maps["i135"]
    with np.errstate(all="ignore"):
        dolp = np.where(s0 > 0, np.hypot(s1, s2) / s0, np.nan).clip(0, 1)
    aop = np.where(dolp > 1e-6, np.degrees(np.arctan2(s2, s1)) / 2 % 180, np.nan)
    return maps | {"s0": s0, "s1": s1, "s2": s2, "dolp": dolp, "aop": aop}


def polarimeter(random, na=4, ng=4, size=()):
    """A and W: a tetrahedron of states and any further ones, scattered from pixel to pixel."""

    def states(n):
        corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1.0]])
        points = np.vstack([corners, random.normal(size=(n - 4, 3))])
        rows = np.column_stack([np.ones(n), points / np.linalg.norm(points, axis=1)[:, None]])
        return rows + 0.03 * random.normal(size=(*size, n, 4))

    return image(states(na)), image(states(ng).mT)


def intensities(A, M, W):
    return image(stack(A) @ stack(M) @ stack(W))
