"""Specimens given by formulas, so that their truth is exact at any size and angle."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.optics import elements

POLARIZER_PATCHES = {0: (-1, 1), 45: (1, 1), 90: (1, -1), 135: (-1, -1)}
"""The corner, as (right, up), in which `stressed_plastic` has the polarizer at each angle."""


def _points(size: tuple[int, int], angle: float = 0.0) -> NDArray[np.complex64]:
    """x + iy on a specimen turned by `angle`, with y up and the shorter side from -1 to 1."""
    y, x = (np.arange(n, dtype=np.float32) - (n - 1) / 2 for n in size)
    turn = np.complex64(np.exp(-1j * np.radians(angle)) * 2 / min(size))
    return np.asarray((x - 1j * y[:, None]) * turn)


def stressed_plastic(
    size: tuple[int, int], wavelength_nm: float = 530.0, dimmed: Collection[int] = ()
) -> NDArray[np.float32]:
    """Stokes (3, H, W), with S0 up to 1, of a squeezed disc and four polarizers on a light table.

    The disc is Hertz's, loaded at its top and bottom, and the light is nearly circular.
    The polarizers at the `dimmed` angles are of a colour that absorbs this light.
    """
    z, radius = _points(size), 0.8
    s0 = 1 - 0.12 * np.abs(z / np.abs(z[0, 0] + 1e-6j)) ** 2
    linear = np.full(size, 0.2 * np.exp(2j * np.radians(20)), np.complex64)  # (S1 + i S2) / S0
    disc = np.abs(z) < radius
    # The difference of the principal stresses, at twice their angle: a radial field per load.
    above, below = z[disc] - 1.02j * radius, z[disc] + 1.02j * radius
    stress = sum(np.abs(d.imag) / np.conj(d * d) for d in (above, below))
    axis, retardance = stress / np.abs(stress), 5 * 530 / wavelength_nm * np.abs(stress)
    own = linear[disc] / axis
    linear[disc] = axis * (
        own.real + 1j * (own.imag * np.cos(retardance) + 0.95 * np.sin(retardance))
    )
    s0[disc] *= 0.88
    for angle, (right, up) in POLARIZER_PATCHES.items():
        centre = right * (size[1] / min(size) - 0.22) + 0.78j * up
        patch = np.abs(z - np.complex64(centre)) < 0.16
        linear[patch] = 0.98 * np.exp(2j * np.radians(angle))
        s0[patch] *= 0.09 if angle in dimmed else 0.45
    return np.array([s0, s0 * linear.real, s0 * linear.imag], np.float32)


def coloured_plastic(size: tuple[int, int]) -> NDArray[np.float32]:
    """Stokes x colour (3, 3, H, W). The polarizers at 0, 45 and 90 are red, green and blue."""
    bands = {610: (45, 90), 530: (0, 90), 460: (0, 45)}
    return np.stack([stressed_plastic(size, nm, dimmed) for nm, dimmed in bands.items()], axis=1)


def fibrous_tissue(size: tuple[int, int], angle: float = 0.0) -> NDArray[Any]:
    """Mueller (4, 4, H, W), with M00 up to 1, of fibres that part round a lesion without any."""
    z = _points(size, angle).astype(complex)
    outline = 0.9 + 0.05 * np.sin(3 * np.angle(z) + 1) + 0.025 * np.sin(7 * np.angle(z))
    tissue = _step((outline - np.abs(z)) / 0.02)
    offset = z - (0.25 + 0.15j)
    lesion = _step((0.22 - np.abs(offset)) / 0.04)
    # The fibres are the streamlines of a flow that curves, and passes round the lesion.
    soft = offset / (np.abs(offset) ** 2 + 0.01)
    stream = (z + 0.45 * z * z * 1j + 0.05 * np.conj(soft)).imag
    direction = np.conj(1 + 0.9j * z - 0.05 * np.conj(soft) ** 2)
    slow_axis = np.degrees(np.angle(direction)) + angle
    fibres = tissue * (1 - lesion) * (0.65 + 0.25 * np.sin(22 * stream) + 0.1 * np.sin(57 * stream))
    kept = 0.75 - tissue * (0.3 + 0.2 * fibres - 0.12 * lesion)
    matrix = elements.product(
        elements.depolarizer(kept, 0.8 * kept),
        elements.retarder(3 + 50 * fibres, slow_axis + 90),
        elements.diattenuator(0.01 + 0.07 * fibres, slow_axis),
    )
    return np.asarray(matrix * (0.25 + tissue * (0.5 + 0.25 * fibres - 0.1 * lesion)))


def _step(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(0.5 + 0.5 * np.tanh(x))
