"""A specimen given by formulas and Jones calculus, which can itself be turned and turned over."""

import numpy as np

from tests.support import oracle


def own_coordinates(size, angle=0.0, mirror_axis=None, scale=None):
    """x + iy on a specimen that was mirrored about a line, and then turned."""
    rows, columns = np.indices(size)
    z = (columns - (size[1] - 1) / 2 + 1j * ((size[0] - 1) / 2 - rows)) / (scale or min(size) / 2)
    z = z * np.exp(-1j * np.radians(angle))
    return z if mirror_axis is None else z.conj() * np.exp(2j * np.radians(mirror_axis))


def mueller(size, angle=0.0, mirror_axis=None, scale=None):
    z = own_coordinates(size, angle, mirror_axis, scale)
    x, y, sense = z.real, z.imag, 1 if mirror_axis is None else -1

    def placed(axis):
        return angle + (axis if mirror_axis is None else 2 * mirror_axis - axis)

    pure = (
        oracle.rotator(sense * (8 + 4 * x))
        @ oracle.retarder(50 + 20 * np.sin(2 * x + y), placed(20 + 45 * x + 25 * y * y))
        @ oracle.diattenuator(0.3 + 0.1 * np.cos(2 * y), placed(100 + 20 * x))
    )
    kept = 1 - (0.3 + 0.1 * np.sin(x - 2 * y))[..., None] * np.array([0, 1, 1, 1.2])
    return oracle.image(kept[..., None] * pure) * (1 + 0.2 * x)
