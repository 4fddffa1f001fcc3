"""Frames to time things on."""

import os
from pathlib import Path

import cv2
import numpy as np

import malus
from malus.acquisition.simulated.dofp import SimulatedDofpSettings
from malus.acquisition.simulated.mueller import SimulatedMuellerSettings
from malus.optics.mosaic import SONY
from malus.processing.sensor import ideal_angles

MAPS = ("diattenuation", "depolarization", "linear_retardance", "fast_axis", "admissible")
DATA = Path(os.environ.get("MALUS_DATA", Path(__file__).parents[2] / "shared" / "data"))


def _one_frame(source) -> np.ndarray:
    source.read(frame := np.empty(source.info.shape, source.info.dtype), 1)
    return frame


def mosaic() -> np.ndarray:
    """2448x2048 and 8 bits: a real frame, if the data are there."""
    if (path := DATA / "mosaics" / "mono_camera.png").is_file():
        return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    print(f"{path} is missing, so the frame is simulated")
    return _one_frame(SimulatedDofpSettings().open())


def colour_mosaic() -> np.ndarray:
    """2448x2048, 8 bits and RGGB."""
    return _one_frame(SimulatedDofpSettings(colour="RGGB").open())


def packed(words: np.ndarray) -> np.ndarray:
    """As Mono12p. An odd last column is left out."""
    pairs = words[:, :-1:2].astype("<u4") | words[:, 1::2].astype("<u4") << 12
    return pairs.view(np.uint8).reshape(len(words), -1, 4)[..., :3].reshape(len(words), -1)


def sensor(shape: tuple[int, int]) -> malus.SensorCalibration:
    ones = np.ones(shape)
    return malus.SensorCalibration(ones, ones, ones, ideal_angles(SONY, shape))


def triple(size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Noisy B with per-pixel A and W, all float32."""
    source = SimulatedMuellerSettings(height=size[0], width=size[1]).open()
    return _one_frame(source) - np.float32(source.black_level), *source.info.matrices
