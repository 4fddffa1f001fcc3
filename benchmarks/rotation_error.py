"""The azimuth error of three ways to rotate a Mueller image, against a specimen that was turned.

This is Table I of "Physically Consistent Image Augmentation for Deep Learning in Mueller Matrix
Polarimetry" in simulation: 18 measurements 10 degrees apart, compared where the linear retardance
is in its top quarter. The truth comes from the tests' Jones calculus, not from a transform.
"""

import numpy as np

import malus
from tests.support import oracle, specimen

NOISE = 0.01
"""Of each element of M, in every measurement."""


def azimuth_errors(size: tuple[int, int]) -> dict[str, float]:
    random = np.random.default_rng(0)

    def measured(angle: float) -> np.ndarray:
        return specimen.mueller(size, angle) + NOISE * random.normal(size=(4, 4, *size))

    def azimuth(M: np.ndarray) -> np.ndarray:
        return malus.decompose(M, "slow_axis")["slow_axis"]

    first, errors = measured(0), []
    for angle in range(10, 180, 10):
        truth = oracle.decompose(measured(angle))
        found = {
            "spatial only": azimuth(malus.rotate(first, angle, kind="plain")),
            "angle offset": malus.rotate(azimuth(first), angle, kind="plain") + angle,
            "polar-aware": azimuth(malus.rotate(first, angle)),
        }
        strong = truth["linear_retardance"] > np.percentile(truth["linear_retardance"], 75)
        errors.append(
            [np.nanmean(oracle.wrapped(f - truth["slow_axis"])[strong]) for f in found.values()]
        )
    return dict(zip(found, np.mean(errors, axis=0), strict=True))


if __name__ == "__main__":
    for name, error in azimuth_errors((388, 516)).items():
        print(f"{name:14} {error:6.2f} degrees")
