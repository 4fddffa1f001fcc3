"""`calibrate_sensor`: each DoFP pixel's offset, gain, diattenuation and angle, from a sweep."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from malus.errors import InputError
from malus.optics.mosaic import SONY, Layout, check_layout
from malus.processing.arrays import Array, number, to_host
from malus.processing.averaging import blocks
from malus.processing.colour_detection import looks_coloured
from malus.processing.sensor import SensorCalibration, ideal_angles

MIN_ANGLES = 6
"""Three for a pixel's own response, and the rest to tell it from changes of the lamp."""
_MAX_MISFIT = 0.01
_MAX_BAD = 0.05

Image = NDArray[np.float32]


def calibrate_sensor(
    frames: Sequence[Array],
    angles: Sequence[float],
    dark: Array | float,
    *,
    layout: Any = SONY,
    saturation: float | None = None,
    absolute: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> SensorCalibration:
    """Calibrate a DoFP sensor from even light behind a turning polarizer.

    The lamp may drift and be partly polarized. The fit's findings are added to the metadata.

    Args:
        frames: One raw mosaic, best a mean of many, for each angle. They are read one at a time.
        angles: The polarizer's, in degrees, counter-clockwise as the image is displayed.
        dark: A level, a mean dark frame, or a stack of dark frames.
        saturation: The raw value from which pixels clip. By default an integer type's largest.
        absolute: Trust the polarizer's zero. By default the sensor's own mean axes define it.
    """
    if not isinstance(frames, Sized):
        raise InputError("frames must be a list or an array, as each is read several times")
    layout, design = check_layout(layout), _design(angles, len(frames))
    first = to_host(frames[0], "frames")
    if first.ndim != 2 or min(first.shape) < 2:
        raise InputError(f"each frame must be an (H, W) mosaic, not {first.shape}")
    if saturation is None:
        saturation = np.iinfo(first.dtype).max if first.dtype.kind in "ui" else np.inf
    elif saturation != np.inf:
        saturation = number(saturation, "saturation", at_least=0)
    offset = _offset(dark, first.shape)

    def light(index: int) -> Image:
        frame = to_host(frames[index], "frames")
        if frame.shape != first.shape:
            raise InputError(
                f"frame {index} has shape {frame.shape}, but frame 0 has {first.shape}"
            )
        return np.where(frame < saturation, frame.astype(np.float32) - offset, np.float32("nan"))

    usable = np.ones(first.shape, bool)
    for index in range(len(design)):
        usable &= np.isfinite(light(index))
    if usable.mean() < 1 - _MAX_BAD:
        raise InputError(
            f"{1 - usable.mean():.0%} of the pixels are saturated. Shorten the exposure"
        )
    means = [
        blocks(light(i), 2).mean((2, 3), float, where=blocks(usable, 2)) for i in range(len(design))
    ]
    lamp, zero = _fit_channels(np.reshape(means, (-1, 4)), design, layout)

    fit, inverse = np.zeros((3, *first.shape), np.float32), np.linalg.pinv(design) / lamp
    for index, column in enumerate(inverse.T.astype(np.float32)):
        fit += column[:, None, None] * light(index)
    squares = np.zeros(first.shape, np.float32)
    for index, row in enumerate(design.astype(np.float32)):
        squares += np.square(light(index) / np.float32(lamp[index]) - np.tensordot(row, fit, 1))

    with np.errstate(all="ignore"):
        p = (fit[1] + 1j * fit[2]) / fit[0] * np.complex64(1 if absolute else zero.conjugate())
        noise = np.sqrt(squares / (len(design) - 3)) / np.abs(fit[0])
        if looks_coloured(fit[0]):  # The lamp's colour is no fault of the sensor's.
            _even_out_colours(fit[0])
        ideal = np.exp(2j * np.radians(ideal_angles(layout, first.shape)))
        bad = ~usable | _faulty(fit[0], p / ideal / (zero if absolute else 1), noise, offset)
    if bad.mean() > _MAX_BAD:
        raise InputError(
            f"{bad.mean():.0%} of the pixels don't follow the polarizer. Check that even light "
            "fills the frame, that the polarizer covers it, and that the dark is this camera's"
        )
    findings = {
        "bad_pixels": int(bad.sum()),
        "polarizer_zero_deg": float(np.angle(zero, deg=True) / 2),
        "lamp_variation": float(np.std(lamp)),
        "gain_scatter": float(np.std(fit[0][~bad]) / np.mean(fit[0][~bad])),
        "angle_scatter_deg": float(np.std(np.angle((p / ideal)[~bad], deg=True)) / 2),
        "median_diattenuation": float(np.median(np.abs(p[~bad]))),
        "gain_uncertainty": float(np.sqrt(np.mean(noise[~bad] ** 2)) * np.linalg.norm(inverse[0])),
    }
    maps = (
        offset,
        fit[0] / fit[0][~bad].mean(dtype=float),
        np.abs(p),
        np.angle(p, deg=True) / 2 % 180,
    )
    return SensorCalibration(
        *(np.where(bad, np.float32("nan"), values) for values in maps),
        layout=layout,
        metadata={**(metadata or {}), **findings},
    )


def _design(angles: Sequence[float], frames: int) -> NDArray[np.float64]:
    twice = 2 * np.radians([number(angle, "an angle") for angle in angles])
    if len(twice) != frames:
        raise InputError(f"there are {frames} frames, but {len(twice)} angles")
    design = np.column_stack([np.ones(frames), np.cos(twice), np.sin(twice)])
    if len(np.unique(design.round(3) + 0.0, axis=0)) < MIN_ANGLES or np.linalg.cond(design) > 4:
        raise InputError(
            f"a sweep needs at least {MIN_ANGLES} different angles, spread over 180 degrees"
        )
    return design


def _offset(dark: Array | float, shape: tuple[int, ...]) -> Image:
    given = to_host(dark, "dark")
    if given.shape[-2:] not in ((), shape) or given.ndim > 3:
        raise InputError(f"dark has shape {given.shape}: give a level, or frames of {shape}")
    if np.isnan(given).mean() > _MAX_BAD:
        raise InputError("dark is NaN. Give a level, or frames taken with the lens covered")
    return np.broadcast_to(given.mean(0) if given.ndim == 3 else given, shape).astype(np.float32)


def _fit_channels(
    means: NDArray[Any], design: NDArray[Any], layout: Layout
) -> tuple[NDArray[Any], complex]:
    """The lamp's brightness in each frame, and the polarizer's zero as a unit p.

    The brightness is that for which all four channels follow Malus's law best.
    """
    if not (means.sum(axis=1) > 0).all():
        raise InputError("a frame is no brighter than the dark. Check the lamp and the dark")
    shares = means / means.sum(axis=1, keepdims=True)
    if np.ptp(shares, axis=0).min() < 0.2:
        raise InputError(
            "the frames hardly change with the angle: is it a DoFP camera behind a polarizer?"
        )
    rest = np.eye(len(design)) - design @ np.linalg.pinv(design)
    scale = np.linalg.svd(np.vstack([rest * channel for channel in shares.T]), full_matrices=False)[
        2
    ][-1]
    steady = shares * (scale / scale.mean())[:, None]
    if (misfit := np.abs(rest @ steady).max(axis=1) * 2).max() > _MAX_MISFIT or (
        scale * scale[0] <= 0
    ).any():
        raise InputError(
            f"the sweep departs from Malus's law by {misfit.max():.1%}, most in frame "
            f"{misfit.argmax()}. Check the angles and their order, the dark, and that gamma is off"
        )
    mean, cos, sin = np.linalg.pinv(design) @ steady
    if (np.hypot(cos, sin) / mean).mean() > 1.003:
        raise InputError("crossed pixels are darker than the dark. Record it with these settings")
    found, ideal = np.exp(1j * np.arctan2(sin, cos)), np.exp(2j * np.radians(np.ravel(layout)))
    zero = complex(np.mean(found / ideal))
    if abs(zero) < 0.95:
        advice = "Set the layout"
        if abs(np.mean(found * ideal)) > 0.95:
            advice = "Either the polarizer turned clockwise, as displayed, or the layout is wrong"
        peaks = np.round(np.angle(found, deg=True) / 2 % 180).tolist()
        raise InputError(
            f"the channels peak at {peaks} degrees, which doesn't fit the layout "
            f"{np.ravel(layout).tolist()}. {advice}"
        )
    lamp = means.sum(axis=1) / scale
    return lamp / lamp.mean(), zero / abs(zero)


def _even_out_colours(response: Image) -> None:
    rows, columns = np.ogrid[: response.shape[0], : response.shape[1]]
    cells, typical = rows // 2 % 2 * 2 + columns // 2 % 2, np.nanmedian(response)
    for cell in range(4):
        response[cells == cell] *= typical / np.nanmedian(response[cells == cell])


def _faulty(response: Image, p_to_ideal: NDArray[Any], noise: Image, offset: Image) -> Any:
    """Dead, hot, blinking or nonlinear pixels, and those whose polarizer is damaged."""
    response = np.nan_to_num(response)
    typical = np.median(response)
    sound = np.abs(response / cv2.medianBlur(response, 5) - 1) < 0.3
    sound &= (response > 0.3 * typical) & (np.abs(p_to_ideal - 1) < 0.5)
    sound &= noise < max(5 * float(np.nanmedian(noise)), 1e-3)
    return ~(sound & (np.abs(offset - np.nanmedian(offset)) < 0.2 * typical))
