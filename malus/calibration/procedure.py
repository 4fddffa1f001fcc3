"""From measured steps to a validated calibration file and its report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from malus import __version__
from malus.calibration import history
from malus.calibration.checks import Check, Tolerances, run_checks
from malus.calibration.ecm import ecm
from malus.calibration.faults import CalibrationError
from malus.calibration.identity import dark_facts, fitted, misfits
from malus.calibration.samples import AIR, DARK, Sample
from malus.calibration.sensor import calibrate_sensor
from malus.calibration.steps import Step
from malus.errors import FileError, InputError, MalusError
from malus.optics.mosaic import SONY
from malus.processing.calibration import Calibration
from malus.processing.sensor import SensorCalibration
from malus.storage import hdf5, sensor
from malus.storage.atomic import atomic_write

Steps = Mapping[Sample, Step]
Either = Calibration | SensorCalibration

_ADVICE = (
    "Check the known samples, that angles run counter-clockwise in the image, that a retarder's "
    "is its fast axis, and that no two references were swapped"
)


class ValidationError(MalusError):
    """A known sample that was measured wrongly. `checks` has every reading."""

    def __init__(self, message: str, checks: Sequence[Check]) -> None:
        super().__init__(message)
        self.checks = checks


def check_destination(out: Path, overwrite: bool) -> None:
    """So that a mistake shows before anything is measured."""
    if out.suffix.lower() not in hdf5.ENDINGS:
        raise FileError(f"{out}: a calibration's name ends in .h5")
    if not out.parent.is_dir():
        raise FileError(f"{out}: there is no folder {out.parent}. Create it first.")
    for path in (out, report_of(out)):
        if path.exists() and not overwrite:
            raise FileError(f"{path}: exists already. Choose another name, or pass --overwrite.")


def report_of(out: Path, failed: bool = False) -> Path:
    """A failure has a name of its own, so as not to replace the report of a file still in use."""
    return out.with_suffix(".failed.html" if failed else ".html")


def check_alike(steps: Steps) -> None:
    """Refuse steps that weren't taken with one instrument at one setting."""
    lit = [(sample, step) for sample, step in steps.items() if sample != DARK or step.facts]
    for sample, step in lit[1:]:
        first, model = lit[0]
        found = misfits(model.facts, step.facts, tuple(dark_facts(model.facts)))
        if step.mean.shape != model.mean.shape:
            found.append(f"the shape was {model.mean.shape}, and is {step.mean.shape}")
        if found:
            raise InputError(f"between {first.name} and {sample.name}, {'; '.join(found[:3])}")


def fit_ecm(steps: Steps, tolerance: float) -> Calibration:
    steps = _prepared(steps)
    air = steps[AIR]
    references = [sample.reference(steps[sample].mean) for sample in _references(steps)]
    try:
        calibration = ecm(
            air.mean, references, dark=air.dark, saturation=air.saturation, tolerance=tolerance
        )
    except CalibrationError as error:
        how = "with --tolerance, to more than that share (1% is 0.01)"
        error.args = (f"{error} {how}" if "`tolerance`" in str(error) else str(error),)
        raise
    assert calibration.noise is not None
    calibration.noise *= air.frames**0.5  # It is applied to single measurements.
    calibration.metadata |= _metadata(steps, air) | {"tolerance": tolerance}
    return calibration


def fit_sensor(steps: Steps, layout: Any) -> SensorCalibration:
    steps = _prepared(steps)
    sweep = _references(steps)
    first = steps[sweep[0]]
    if first.dark is None:
        raise InputError("a sensor's calibration needs a dark: add a file named dark, or --dark")
    metadata = _metadata(steps, first)
    taken_with = metadata.pop("mosaic_layout", SONY)
    return calibrate_sensor(
        [steps[sample].mean for sample in sweep],
        [sample.angle for sample in sweep],
        first.dark,
        layout=layout or taken_with,
        saturation=first.saturation,
        metadata=metadata,
    )


def conclude(
    fit: Callable[[], Either],
    page: Callable[..., str],
    steps: Steps,
    allowed: Tolerances,
    out: Path,
    overwrite: bool,
) -> list[Check]:
    """Fit, validate and report. Only a calibration that passes is saved."""

    def report(result: Any, failure: str | None, checks: Sequence[Check]) -> Path:
        path = report_of(out, failed=bool(failure))
        with atomic_write(path, overwrite or bool(failure)) as temporary:
            temporary.write_text(page(result, failure=failure, checks=checks), encoding="utf-8")
        return path

    result, checks = None, []
    try:
        result = fit()
        checks = _measure_known(result, steps, allowed)
        if failed := _failures(checks):
            raise ValidationError(f"validation failed. {failed}. {_ADVICE}", checks)
    except MalusError as error:
        path = report(result or getattr(error, "calibration", None), str(error), checks)
        error.args = (f"{error}.\nNo calibration was written. See {path}.",)
        raise
    result.metadata["validated"] = bool(checks)
    if checks:
        result.metadata["known"] = [sample.name for sample in steps if sample.known]
        result.metadata["validation"] = [str(check) for check in checks]
    if date := _date_of_known(steps):
        result.metadata["checked"] = date.isoformat()
    result.save(out, overwrite=overwrite)
    report(result, None, checks)
    report_of(out, failed=True).unlink(missing_ok=True)
    return checks


def load_either(path: Path) -> Either:
    is_sensor = hdf5.format_of(path) == sensor.FORMAT
    return SensorCalibration.load(path) if is_sensor else Calibration.load(path)


def fitted_from(path: Path, whole: Any, facts: Mapping[str, Any], shape: tuple[int, ...]) -> Either:
    try:
        part: Either = fitted(whole, facts, shape)
    except InputError as error:
        raise FileError(f"{path}: doesn't fit: {error}") from error
    return part


def check_again(path: Path, calibration: Either, steps: Steps, allowed: Tolerances) -> list[Check]:
    """Only measurements with a date go into the history. A recording's copy has none."""
    step = next(step for sample, step in steps.items() if sample.known)
    checks = _measure_known(
        fitted_from(path, calibration, step.facts, step.mean.shape), steps, allowed
    )
    failed = _failures(checks)
    if (date := _date_of_known(steps)) and hdf5.outer_file(path) == path:
        entry = history.Entry(
            calibration=calibration.hash, date=date, passed=not failed, readings=[*map(str, checks)]
        )
        history.add_entry(path, entry)
    if failed:
        raise ValidationError(
            f"{path} failed its check. {failed}. If the samples were right, calibrate again", checks
        )
    return checks


def _measure_known(calibration: Either, steps: Steps, allowed: Tolerances) -> list[Check]:
    known = [(sample, step) for sample, step in _prepared(steps).items() if sample.known]
    return [check for pair in known for check in run_checks(calibration, *pair, allowed)]


def _failures(checks: Sequence[Check]) -> str:
    return "; ".join(str(check) for check in checks if not check.passed)


def _references(steps: Steps) -> list[Sample]:
    """In an order that a folder keeps too: the first polarizer defines its angle."""
    samples = [sample for sample in steps if not sample.known and sample not in (DARK, AIR)]
    return sorted(samples, key=lambda s: (s.kind, s.arm == "analyser", s.angle, s.retardance))


def _prepared(steps: Steps) -> Steps:
    """With the dark step as each one's dark, and one saturation level for all."""
    lit = {sample: step for sample, step in steps.items() if sample != DARK}
    # A file's level is guessed from its brightest value, so the brightest file knows best.
    level = max(lit.values(), key=lambda s: (s.mean.max(), -(s.saturation or 0))).saturation
    shared: Any = {"dark": steps[DARK].mean} if DARK in steps else {}
    own = {sample: replace(step, saturation=level, **shared) for sample, step in lit.items()}
    return {**steps, **own}


def _date_of_known(steps: Steps) -> datetime | None:
    dates = [step.date for sample, step in steps.items() if sample.known]
    return min(filter(None, dates)) if dates and all(dates) else None


def _metadata(steps: Steps, first: Step) -> dict[str, Any]:
    facts = {"date": datetime.now(UTC).isoformat(timespec="seconds"), **first.facts}
    facts.pop("frame_noise", None)
    if DARK in steps and "frame_noise" in steps[DARK].facts:
        facts["dark_noise"] = steps[DARK].facts["frame_noise"]
    size = list(first.mean.shape[-2:])
    return facts | {"size": size, "frames": first.frames, "software": f"malus {__version__}"}
