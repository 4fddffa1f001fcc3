"""A calibration's report as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from malus.calibration import figures
from malus.calibration.checks import Check
from malus.calibration.figures import Map, class_map, on_sphere, picked, scaled_map
from malus.calibration.references import Floats
from malus.calibration.report import EcmCalibration, Pixel, Report
from malus.processing.sensor import SensorCalibration, ideal_angles

_SOUND = "#dfe5ea"
_STATUS = {
    Pixel.CALIBRATED: ("calibrated", _SOUND),
    Pixel.DARK: ("dark or dead", "#1c2530"),
    Pixel.SATURATED: ("saturated", "#e69f00"),
    Pixel.OUTSIDE_APERTURE: ("outside the aperture", "#56b4e9"),
    Pixel.MISFIT: ("doesn't fit", "#c62828"),
}
_SENSOR_FINDINGS = {
    "gain_scatter": ("Gain scatter", "{:.2%}", "over the good pixels"),
    "gain_uncertainty": ("Gain uncertainty", "{:.3%}", "of one pixel, from noise"),
    "angle_scatter_deg": ("Angle scatter", "{:.2f}°", "about the layout's angles"),
    "median_diattenuation": ("Diattenuation", "{:.4f}", "median; 1 is ideal"),
    "lamp_variation": ("Lamp variation", "{:.2%}", "taken out by the fit"),
}


def ecm_page(
    calibration: EcmCalibration | None, *, failure: str | None, checks: Sequence[Check]
) -> str:
    """Of what `ecm` returned or its error carried. `failure` says why it is not to be used."""
    title = "Eigenvalue calibration"
    if calibration is None:
        return _render(title, failure, checks, fitted=False)
    report = calibration.report
    A, W = (picked(m if m.ndim == 4 else m[..., None, None]) for m in (report.A, report.W))
    arms = {"Generator": W.swapaxes(0, 1), "Analyser": A}
    return _render(
        title,
        failure,
        checks,
        hash=calibration.hash,
        size=calibration.size,
        numbers=_ecm_numbers(report, calibration.noise),
        maps=_ecm_maps(report, A, W) if report.status.size > 1 else [],
        spheres={name: on_sphere(m.reshape(*m.shape[:2], -1)) for name, m in arms.items()},
        references=report.references,
        mirror=report.mirror,
        metadata=_without(calibration.metadata, report.scalars()),
    )


def sensor_page(
    sensor: SensorCalibration | None, *, failure: str | None, checks: Sequence[Check]
) -> str:
    """Of what `calibrate_sensor` returned. `failure` says why it is not to be used."""
    title = "Sensor calibration"
    if sensor is None:
        return _render(title, failure, checks, fitted=False)
    numbers = [
        ("Bad pixels", f"{sensor.bad.sum():,}", f"{_text(100 * sensor.bad.mean(), 2)}% of all")
    ]
    for key, (name, style, note) in _SENSOR_FINDINGS.items():
        if key in sensor.metadata:
            numbers.append((name, style.format(sensor.metadata[key]), note))
    ideal = picked(ideal_angles(sensor.layout, sensor.shape))
    angle, diattenuation = picked(sensor.angle), picked(sensor.diattenuation)
    p = diattenuation * np.exp(2j * np.radians(angle))
    channels = [
        state
        for channel in np.unique(ideal)
        for own in [p[ideal == channel]]
        for state in on_sphere(np.array([[np.ones(own.shape), own.real, own.imag]]))
    ]
    maps = [
        class_map("Pixels", sensor.bad, {"calibrated": _SOUND, "bad": "#c62828"}),
        scaled_map("Gain", "Over its mean. Uneven light shows here too.", picked(sensor.gain)),
        scaled_map("Offset", "In counts.", picked(sensor.offset)),
        scaled_map(
            "Angle error",
            "In degrees from the layout's angle.",
            (angle - ideal + 90) % 180 - 90,
            signed=True,
        ),
        scaled_map("Diattenuation", "1 for an ideal polarizer.", diattenuation),
    ]
    return _render(
        title,
        failure,
        checks,
        hash=sensor.hash,
        size=sensor.shape,
        numbers=numbers,
        maps=maps,
        spheres={"Micro-polarizers": channels},
        metadata={"layout": sensor.layout}
        | _without(sensor.metadata, {"bad_pixels": None, **_SENSOR_FINDINGS}),
    )


def _ecm_numbers(report: Report, noise: float | None) -> list[tuple[str, str, str]]:
    ratio, expected = report.eigenvalue_ratio, report.expected_ratio
    conditions = f"{report.condition_w:.2f}, {report.condition_a:.2f}"
    return [
        ("Pixels calibrated", f"{report.calibrated_fraction:.1%}", "the rest measure NaN"),
        ("Signal-to-noise ratio", _text(report.snr, 3), "of air, at one pixel"),
        ("Noise of M", _text(noise, 2), "normalised, exposed like air"),
        ("Condition of W, A", conditions, "1.73 is the best for all of M"),
        ("Eigenvalue ratio", _text(ratio, 2), f"noise alone gives {_text(expected, 2)}"),
        ("Misfit", f"{report.misfit:.2%}", "of air, beyond the noise"),
    ]


def _ecm_maps(report: Report, A: Floats, W: Floats) -> list[Map]:
    noise = f"In % of air. Noise alone gives about {_text(100 / report.snr, 2)}."
    kept = "0 where A and W were smoothed fully, 1 where a pixel kept its own."
    air = np.einsum("iyx,iyx->yx", A.mean(axis=0), W.mean(axis=1)[: A.shape[1]])
    return [
        class_map("Pixels", report.status, dict(_STATUS[pixel] for pixel in Pixel)),
        scaled_map("Residual", noise, 100 * picked(report.residual)),
        scaled_map("Brightness of air", "In counts, the mean over the states.", air),
        scaled_map("Condition of W", "The generator's. Lower is less noisy.", _condition(W)),
        scaled_map("Condition of A", "The analyser's. Lower is less noisy.", _condition(A)),
        scaled_map("Detail kept", kept, picked(report.detail), least=1),
    ]


def _condition(matrices: Floats) -> Floats:
    stack = np.moveaxis(matrices, (0, 1), (2, 3))
    known = np.isfinite(stack).all(axis=(2, 3))
    result = np.full(known.shape, np.nan)
    if known.any():
        result[known] = np.linalg.cond(stack[known])
    return result


def _without(metadata: Mapping[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in shown}


def _text(value: Any, digits: int = 6) -> str:
    if isinstance(value, float | np.floating):
        return f"{float(f'{value:.{digits}g}') + 0:g}" if math.isfinite(value) else "none"
    return "none" if value is None else str(value)


def _render(
    title: str, failure: str | None, checks: Sequence[Check], fitted: bool = True, **parts: Any
) -> str:
    missed = sum(not check.passed for check in checks)
    if failure is not None or missed or not fitted:
        verdict = "Failed"
    else:
        verdict = "Passed" if checks else "Not validated"
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = _text
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        verdict=verdict,
        failure=failure,
        checks=checks,
        missed=missed,
        fitted=fitted,
        figures=figures,
        **parts,
    )
