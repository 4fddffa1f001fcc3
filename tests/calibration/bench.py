"""Simulated polarimeters from Jones calculus. Nothing here comes from the product's physics."""

import numpy as np

import malus

PAULI = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, 1j], [-1j, 0]]])

CLASSIC = [("polarizer", 0), ("polarizer", 90), ("retarder", 30)]
SIX = [*CLASSIC, ("polarizer", 45), ("polarizer", 135), ("retarder", 75)]
BARE = [("polarizer", 0), ("polarizer", 60), ("polarizer", 120), ("retarder", 30), ("retarder", 75)]


def mueller(jones):
    return np.einsum("iab,bc,jcd,ad->ij", PAULI, jones, PAULI, jones.conj()).real / 2


def element(angle, retardance=0.0, leak=1.0, transmittance=1.0):
    """`leak` is the intensity that the second axis passes; the first is the fast one."""
    c, s = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    turn = np.array([[c, -s], [s, c]])
    own = np.diag([1, np.sqrt(leak) * np.exp(1j * np.radians(retardance))])
    return transmittance * mueller(turn @ own @ turn.T)


def stokes(azimuth, ellipticity):
    """Of a fully polarized state, from its Jones vector. Radians."""
    c, s, a, b = np.cos(azimuth), np.sin(azimuth), np.cos(ellipticity), 1j * np.sin(ellipticity)
    field = np.array([c * a - s * b, s * a + c * b])
    return np.einsum("a...,iab,b...->i...", field.conj(), PAULI, field).real


SAMPLES = [
    element(17, 63, 0.7, 0.8) @ element(121, 28),
    element(70, 140),
    element(155, 0, 0.2),
    np.diag([1, 0.6, 0.5, 0.3]) @ element(40, 35),
]


class Bench:
    """An instrument whose states wander by about `variation` over the field, as do light and gain.

    `analyser` is a number of states, "bare" (a DoFP cell) or "switched" (one behind a retarder).
    """

    def __init__(self, seed, size=(48, 64), analyser=4, ng=4, variation=0.1, scatter=0.0):
        self.rng, self.size = np.random.default_rng(seed), size
        self.y, self.x = np.meshgrid(*(np.linspace(-1, 1, n) for n in size), indexing="ij")
        self.W = self._states(ng, variation).swapaxes(0, 1)
        self.W /= self.W[0].mean(0)
        if isinstance(analyser, int):
            A = self._states(analyser, variation)
        else:
            angles = np.radians([0, 45, 90, 135])[:, None, None]
            A = stokes(angles + scatter * self.rng.normal(size=(4, *size)), 0.0).swapaxes(0, 1)
            A[:, 1:] *= 0.99
            A *= 1 + scatter * self.rng.normal(size=(4, 1, *size))
            if analyser == "switched":
                A = np.concatenate([A, np.einsum("aiyx,ij->ajyx", A, element(10, 88))])
        light = (1 - 0.25 * (self.x**2 + self.y**2)) * (1 + 0.03 * self.rng.normal(size=size))
        self.A = 1000 * A * light / light.mean()

    def _wave(self):
        kx, ky, phase = self.rng.uniform(-3, 3, 3)
        return np.sin(kx * self.x + ky * self.y + phase)

    def _states(self, n, variation):
        """Spread over the sphere from a random start, never quite evenly."""
        states, start = [], self.rng.uniform(0, np.pi)
        for k in range(n):
            if n == 4:
                azimuth, height = start + k * np.pi / 4, 0.577 * (-1) ** k
            else:
                azimuth, height = start + 1.2 * k, 1 - (2 * k + 1) / n
            angles = np.array([azimuth, np.arcsin(height) / 2]) + self.rng.normal(0, 0.05, 2)
            state = stokes(*(angle + variation / 2 * self._wave() for angle in angles))
            state[1:] *= 0.97
            states.append(state * (self.rng.uniform(0.9, 1.1) + variation / 4 * self._wave()))
        return np.array(states)

    def measure(self, M, snr=None, shot=False):
        """Air's mean over the field, about 1000, has the signal-to-noise ratio `snr`."""
        B = np.einsum("aiyx,igyx->agyx", self.A, np.tensordot(M, self.W, 1))
        if snr:
            deviation = np.sqrt(np.abs(B) * 1000) if shot else 1000
            B += self.rng.standard_normal(B.shape) * deviation / snr
        return B

    def run(self, design=CLASSIC, snr=None, shot=False, off=5.0, leak=0.0, mirror=None):
        """Air and references. Entries of `design` are (kind, angle[, arm[, retardance]])."""
        mirror = np.eye(4) if mirror is None else mirror
        references, self.truth = [], []
        for index, (kind, nominal, *rest) in enumerate(design):
            arm, retardance = (*rest, *("generator", 90)[len(rest) :])
            angle = nominal + (index > 0) * self.rng.uniform(-off, off)
            passed, phase = self.rng.uniform(0.8, 0.98), retardance + self.rng.uniform(-off, off)
            M = element(angle, phase, leak if kind == "polarizer" else 0.98, passed)
            M = {"generator": mirror @ M, "analyser": M @ mirror, "both": M @ mirror @ M}[arm]
            B = self.measure(M, snr, shot)
            self.truth.append((angle, phase, M[0, 0]))
            if kind == "polarizer":
                references.append(malus.Polarizer(B, nominal, arm=arm))
            else:
                references.append(malus.Retarder(B, nominal, retardance, arm=arm))
        return self.measure(mirror, snr, shot), references

    def errors(self, calibration):
        """The RMS error of normalised M on other samples, at each pixel. Plain float64 algebra."""
        A, W = (
            np.moveaxis(m, (0, 1), (2, 3)).astype(float) for m in (calibration.A, calibration.W)
        )
        known = np.isfinite(A).all((2, 3)) & np.isfinite(W).all((2, 3))
        A, W = A[known], W[known]
        left = np.linalg.solve(A.mT @ A, A.mT @ np.moveaxis(self.A, (0, 1), (2, 3))[known])
        right = np.linalg.solve(W @ W.mT, W @ np.moveaxis(self.W, (0, 1), (3, 2))[known]).mT
        squares = 0
        for M in SAMPLES:
            found = left @ M @ right
            squares += np.square(found / found[:, :1, :1] - M[: A.shape[-1]] / M[0, 0]).mean((1, 2))
        result = np.full(self.size, np.nan)
        result[known] = np.sqrt(squares / len(SAMPLES))
        return result

    def error(self, calibration):
        return rms(self.errors(calibration))


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))
