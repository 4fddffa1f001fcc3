"""How near a method's maps come to those of a scene's four full images."""

from typing import Any, NamedTuple

import numpy as np

from malus.learn.scenes import Scene
from malus.optics.stokes import stokes
from malus.processing.angles import angle_difference
from malus.processing.maps import Maps

_BORDER, _POLARIZED = 8, 0.1


class Scores(NamedTuple):
    s0_db: float
    """PSNR, with a peak of 2."""
    dolp_db: float
    """PSNR, with a peak of 1."""
    aop_deg: float
    """The mean error where the true DoLP exceeds 0.1. NaN if that is nowhere."""

    def __str__(self) -> str:
        return f"S0 {self.s0_db:.2f} dB, DoLP {self.dolp_db:.2f} dB, AoP {self.aop_deg:.2f} deg"


def maps_of(images: Scene) -> Maps:
    s0, s1, s2 = stokes(list(images.astype(np.float64)))
    dolp = np.divide(np.hypot(s1, s2), s0, out=np.zeros_like(s0), where=s0 > 0)
    return {"s0": s0, "dolp": dolp.clip(0, 1), "aop": np.degrees(np.arctan2(s2, s1)) / 2}


def score(maps: Maps, truth: Maps) -> Scores:
    """Without the border, and with NaN counted as 0."""
    found, true = (
        {name: np.nan_to_num(m[name][_BORDER:-_BORDER, _BORDER:-_BORDER]) for name in truth}
        for m in (maps, truth)
    )

    def psnr(name: str, peak: float) -> float:
        with np.errstate(divide="ignore"):
            return float(10 * np.log10(peak**2 / np.mean((found[name] - true[name]) ** 2)))

    errors = np.abs(angle_difference(found["aop"], true["aop"]))[true["dolp"] > _POLARIZED]
    return Scores(psnr("s0", 2), psnr("dolp", 1), _mean(errors))


def mean_scores(scores: list[Scores]) -> Scores:
    return Scores(*(_mean(column[~np.isnan(column)]) for column in np.array(scores).T))


def _mean(values: Any) -> float:
    return float(values.mean(dtype=np.float64)) if values.size else np.nan
