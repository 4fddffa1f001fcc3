"""The shipped polarimeter configs, and Jones calculus to say what their cameras see."""

from pathlib import Path

import numpy as np
import yaml

CONFIGS = Path(__file__).parents[2] / "configs"
_PAULI = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]]])


def shipped(name):
    return yaml.safe_load((CONFIGS / f"polarimeter_{name}.yaml").read_text())


def _mueller(jones, angle):
    c, s = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    turn = np.array([[c, -s], [s, c]])
    jones = turn @ jones @ turn.T
    return np.einsum("iab,bc,jcd,ad->ij", _PAULI, jones, _PAULI, jones.conj()).real / 2


def polarizer(angle):
    return _mueller(np.diag([1, 0]), angle)


def retarder(retardance, angle):
    return _mueller(np.diag([np.exp(1j * np.radians(retardance)), 1]), angle)


SAMPLE = retarder(70, 25) @ _mueller(np.diag([1, 0.8]), 100) @ np.diag([1, 0.8, 0.8, 0.7])
