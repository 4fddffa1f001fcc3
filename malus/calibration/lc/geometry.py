"""States on the Poincaré sphere from intensities alone, and the best four among them.

With air in the beam, the light is mean + contrast * (a . w), for unit vectors a and w. That leaves
them unknown by a common rotation or reflection, which no condition number depends on.
"""

import itertools
from typing import NamedTuple

import numpy as np

from malus.calibration.references import Floats

_STARTS, _ROUNDS = 200, 6


def onto_sphere(points: Floats) -> Floats | None:
    """Undo the stretch and shift that made (n, d) points from points of a unit sphere or circle.

    None if the surface that fits them best is no ellipsoid.
    """
    centred = points - points.mean(axis=0)
    squares = np.einsum("ni,nj->nij", centred, centred).reshape(len(points), -1)
    terms = np.linalg.lstsq(np.hstack([centred, squares]), np.ones(len(points)))[0]
    d = points.shape[1]
    values, vectors = np.linalg.eigh(terms[d:].reshape(d, d))
    if values[0] <= 0:
        return None
    shift = terms[:d] @ vectors / (2 * np.sqrt(values))
    return np.asarray((centred @ vectors * np.sqrt(values) + shift) / np.sqrt(1 + shift @ shift))


class Optics(NamedTuple):
    """The light in analyser state i and generator state j is mean + contrast * (a[i] . w[j])."""

    a: Floats
    w: Floats
    mean: float
    contrast: float

    def light(self, analyser: Floats, generator: Floats) -> Floats:
        return np.asarray(self.mean + self.contrast * self.a[analyser] @ self.w[generator].T)


def factorise(left: Floats, right: Floats) -> Optics | None:
    """From the light in every pair of states, as the product `left @ right.T`."""
    (qa, ra), (qw, rw) = (np.linalg.qr(m - m.mean(axis=0)) for m in (left, right))
    u, _, vt = np.linalg.svd(ra @ rw.T)
    spheres = [onto_sphere(m * np.sqrt(len(m))) for m in (qa @ u[:, :3], qw @ vt[:3].T)]
    if spheres[0] is None or spheres[1] is None:
        return None
    a, w = (m / np.linalg.norm(m, axis=1, keepdims=True) for m in (spheres[0], spheres[1]))
    to_a, to_w = (
        np.linalg.lstsq(np.insert(vectors, 0, 1, axis=1), m)[0]
        for vectors, m in ((a, left), (w, right))
    )
    between = to_a @ to_w.T
    u, contrasts, vt = np.linalg.svd(between[1:, 1:])
    return Optics(a @ u, w @ vt.T, float(between[0, 0]), float(contrasts.mean()))


def condition(states: Floats) -> Floats:
    """Of the matrix with these (..., 4, 3) states, each led by a 1."""
    return np.asarray(np.linalg.cond(np.insert(states, 0, 1, axis=-1)))


def best_four(states: Floats, cost: Floats) -> Floats:
    """The indices of four states with a low sum of their condition number and mean cost.

    From many starts, each corner in turn moves to where the tetrahedron is largest.
    """
    chosen = np.random.default_rng(0).integers(len(states), size=(_STARTS, 4))
    for _, corner in itertools.product(range(_ROUNDS), range(4)):
        first, second, third = states[np.delete(chosen, corner, axis=1).T]
        normal = np.cross(second - first, third - first)
        heights = normal @ states.T - np.sum(normal * first, axis=1, keepdims=True)
        chosen[:, corner] = np.abs(heights).argmax(axis=1)
    return np.sort(chosen[np.argmin(condition(states[chosen]) + cost[chosen].mean(axis=1))])
