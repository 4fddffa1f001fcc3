"""Simulated brain tissue with a tumour, and a polarimeter that measures it.

A specimen is given by formulas in its own coordinates, so it can be turned without resampling.
"""

import numpy as np

import malus
from malus.optics import elements

CLASSES = ("background", "grey matter", "white matter", "tumour")
SIZE = 48

# Four states at the corners of a tetrahedron, in both arms; W is in photons.
_STATES = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
A = 0.5 * _STATES / [1, *[3**0.5] * 3]
W = 20_000 * A.T
_CALIBRATION = malus.Calibration(A, W)


def specimen(number: int, angle: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Mueller matrices (4, 4, H, W) and classes (H, W) of a specimen turned by `angle` degrees."""
    random = np.random.default_rng(number)
    uniform = random.uniform
    angle += uniform(-10, 10)  # Specimens are mounted alike, but by hand.
    side = np.linspace(-1, 1, SIZE)
    z = (side - 1j * side[:, None]) * np.exp(-1j * np.radians(angle))
    x, y = z.real, z.imag

    def texture(fineness: float) -> np.ndarray:
        """A smooth random field, of unit variance."""
        waves = fineness * random.normal(size=(2, 18, 1, 1))
        return np.cos(waves[0] * x + waves[1] * y + uniform(0, 2 * np.pi, (18, 1, 1))).sum(0) / 3

    # A curved tract of white matter crosses the grey matter, and a tumour grows in it.
    offset, bend, along = uniform(-0.2, 0.2), uniform(-0.5, 0.5), uniform(-0.45, 0.45)
    centre = along + 1j * (offset + bend * along**2 + uniform(-0.15, 0.15))
    classes = np.ones(z.shape, np.uint8)
    classes[abs(y - offset - bend * x**2) < uniform(0.25, 0.4) + 0.04 * texture(3)] = 2
    classes[abs(z - centre) < uniform(0.2, 0.35) + 0.04 * texture(5)] = 3
    classes[abs(z) > 0.9 + 0.04 * texture(3)] = 0

    def by_class(*values: float) -> np.ndarray:
        """Varied between specimens and within each, so that no threshold tells the classes."""
        return (values * uniform(0.8, 1.2, 4))[classes] * np.exp(0.15 * texture(6))

    # Fibres follow the tract, leave it at right angles in grey matter, and are tangled in a tumour.
    fibres = np.degrees(np.arctan(2 * bend * x)) + 90 * (classes == 1) + angle
    fibres += by_class(0, 15, 6, 45) * texture(8)
    retardance, kept = by_class(0, 12, 30, 18), by_class(0.7, 0.4, 0.3, 0.35).clip(max=1)
    M = elements.product(
        elements.depolarizer(kept, kept),
        elements.retarder(retardance, fibres + 90),
        elements.diattenuator(retardance / 600, fibres),
    )
    return M * by_class(0.15, 0.4, 0.6, 0.5), classes


def photograph(M: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The 16 raw frames, with shot noise."""
    return random.poisson(elements.product(A, M, W)).astype(np.uint16)


def measured(numbers: range, angles: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Measured Mueller images (N, 4, 4, H, W) and classes of each specimen at each angle."""
    random = np.random.default_rng(numbers.start)
    truths, classes = zip(*(specimen(n, angle) for n in numbers for angle in angles), strict=True)
    images = [_CALIBRATION.measure(photograph(M, random), "mueller")["mueller"] for M in truths]
    return np.array(images), np.array(classes)
