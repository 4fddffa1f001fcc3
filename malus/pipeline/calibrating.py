"""`malus calibrate ecm`, `sensor` and `check`: at the instrument of a config, or on a folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from malus.acquisition.source import SourceInfo
from malus.calibration import procedure, samples
from malus.calibration.checks import Check, Tolerances
from malus.calibration.faults import check_design
from malus.calibration.identity import identity
from malus.calibration.procedure import Steps
from malus.calibration.references import Model
from malus.calibration.samples import AIR, DARK, Sample
from malus.calibration.saved import find_samples, read_steps
from malus.calibration.steps import Step
from malus.errors import FileError, InputError, unknown
from malus.pipeline.config import Config, SettingError
from malus.pipeline.guide import Guide, Operator, guiding
from malus.processing.levels import find_packing, unpacked_shape
from malus.processing.sensor import SensorCalibration
from malus.storage.inputs import ReadOptions

RESUME_WITHIN = timedelta(hours=8)
_FINISHED = "finished"
"""The file that marks a folder of steps as one that gave a calibration."""


@dataclass(frozen=True)
class Job:
    """Samples are given as NAME or, with a folder, also as NAME=FILE."""

    config: Config
    """Of the instrument; with a folder, it only carries `dark`, `saturation` and `layout`."""
    operator: Operator
    folder: Path | None = None
    references: Sequence[str] = ()
    known: Sequence[str] = ()
    unvalidated: bool = False
    allowed: Tolerances = field(default_factory=Tolerances)
    frames: int = 8
    retake: Sequence[str] = ()
    options: ReadOptions = field(default_factory=ReadOptions)


def run_ecm(job: Job, out: Path, tolerance: float, overwrite: bool = False) -> list[Check]:
    from malus.calibration.page import ecm_page

    return _run(
        job, True, partial(procedure.fit_ecm, tolerance=tolerance), ecm_page, out, overwrite
    )


def run_sensor(job: Job, out: Path, overwrite: bool = False) -> list[Check]:
    from malus.calibration.page import sensor_page

    # At an instrument the layout is that of the sensor's corner, and the steps have the region's.
    fit = partial(procedure.fit_sensor, layout=job.folder and job.config.processing.layout)
    return _run(job, False, fit, sensor_page, out, overwrite)


def run_check(job: Job, path: Path | None = None) -> list[Check]:
    """By default of the config's calibration, with the samples that validated it."""
    path = path or job.config.processing.calibration or job.config.processing.sensor
    if path is None:
        raise InputError(
            "there is no calibration to check: name one in the config or --calibration"
        )
    calibration = procedure.load_either(path)
    mueller = not isinstance(calibration, SensorCalibration)
    if job.folder:
        paths = _chosen(job, find_samples(job.folder, job.options.wavelength), known=True)
        samples.check_telling([*paths], (), mueller)
        steps = _read(job, paths, mueller)
    else:
        before = [samples.parse(name) for name in calibration.metadata.get("known", ())]
        usual = samples.usual_known(samples.CLASSIC if mueller else ())
        known, steps = _planned(job.known, known=True) or before or usual, {}
        samples.check_telling(known, (), mueller)
        with guiding(job.config, job.operator, job.frames) as guide:
            info = guide.info
            shape = unpacked_shape(info.shape, info.dtype, find_packing(info.packing))
            procedure.fitted_from(path, calibration, identity(info), shape)
            guide.take([*known, DARK], steps.__setitem__, known[0])
        procedure.check_alike(steps)
    return procedure.check_again(path, calibration, steps, job.allowed)


def steps_of(out: Path) -> Path:
    return out.with_suffix(".steps")


def _run(
    job: Job, mueller: bool, fit: Callable[[Steps], Any], page: Any, out: Path, overwrite: bool
) -> list[Check]:
    procedure.check_destination(out, overwrite)
    if job.folder:
        steps = _from_folder(job, job.folder, mueller)
    else:
        with guiding(job.config, job.operator, job.frames) as guide:
            steps = _guided(job, guide, _plan(job, guide.info, mueller), steps_of(out), overwrite)
        job.operator.say(f"To measure a step in {steps_of(out)} again, add --retake NAME.")
    checks = procedure.conclude(partial(fit, steps), page, steps, job.allowed, out, overwrite)
    if not job.folder:
        (steps_of(out) / _FINISHED).touch()
    return checks


def _named(text: str, known: bool) -> tuple[Sample, Path | None]:
    name, _, path = text.partition("=")
    sample = samples.parse("known_" * known + name.removeprefix("known_"))
    if sample in (DARK, AIR):
        raise InputError(f"{name} is not a reference: a folder has it as a file of that name")
    return sample, Path(path) if path else None


def _planned(texts: Sequence[str], known: bool) -> list[Sample]:
    named = dict(_named(text, known) for text in texts)
    if any(named.values()):
        raise InputError("NAME=FILE is for a folder. At an instrument, give only the name")
    return [*named]


def _check_plan(job: Job, references: list[Sample], known: list[Sample], mueller: bool) -> None:
    if not mueller and any(sample.kind != "polarizer" for sample in references):
        raise InputError("a sensor's references are polarizers. Is this for `calibrate ecm`?")
    if not (known or job.unvalidated):
        wanted = " and ".join(sample.name for sample in samples.usual_known(references))
        raise InputError(
            f"{job.folder} has no known sample, so a wrong sign would go unseen. Add files such "
            f"as {wanted}, give --known NAME=FILE, or pass --unvalidated"
        )
    if known:
        samples.check_telling(known, references, mueller)


def _plan(job: Job, info: SourceInfo, mueller: bool) -> list[Sample]:
    with job.config.blaming():
        if mueller and (info.kind != "intensities" or len(info.shape) != 4):
            raise SettingError(
                ("source",),
                "ecm takes a polarimeter with a grid of generator and analyser states. For a DoFP "
                "camera use `calibrate sensor`, and for pairs `malus.fit_rotating_retarders`",
            )
        if not mueller and info.kind != "mosaic":
            raise SettingError(("source",), "a sensor's calibration takes a DoFP camera")
    rows = info.matrices[0].shape[1] if info.matrices else 4
    linear = rows == 3 or info.details.get("analyser_states") == "{}"
    usual = (samples.LINEAR_ANALYSER if linear else samples.CLASSIC) if mueller else samples.SWEEP
    references = _planned(job.references, known=False) or [*usual]
    known = _planned(job.known, known=True)
    known = known or ([] if job.unvalidated else samples.usual_known(references))
    _check_plan(job, references, known, mueller)
    if mueller:  # Before a person has measured them all.
        model = Model([sample.reference(None) for sample in references])
        check_design(model, model.nominal, 3 if linear else 4)
    return [*[AIR] * mueller, *references, *known, DARK]


def _guided(job: Job, guide: Guide, plan: list[Sample], folder: Path, overwrite: bool) -> Steps:
    """Each step is saved at once, and those of an unfinished run are kept."""
    paths = {sample: folder / f"{sample.name}.h5" for sample in plan}
    names = [*(sample.name for sample in plan), "all"]
    for name in job.retake:
        if name not in names:
            raise InputError(f"--retake: {unknown('step', name, names)}")
    finished = (folder / _FINISHED).exists()
    if finished and not overwrite:
        raise FileError(f"{folder}: holds a finished run. Choose another name, or --overwrite.")
    afresh = "all" in job.retake or (finished and not job.retake)
    wanted = [s for s in plan if afresh or s.name in job.retake or not paths[s].exists()]
    steps = {sample: Step.load(paths[sample]) for sample in plan if sample not in wanted}
    for sample, step in steps.items():
        assert step.date
        if datetime.now(UTC) - step.date > RESUME_WITHIN:
            raise FileError(
                f"{paths[sample]}: is from {step.date:%Y-%m-%d %H:%M} UTC, too old to go on from. "
                "Pass --retake all, or give the folder in place of the config to fit it as it is."
            )
    if steps:
        job.operator.say(f"Keeping {', '.join(sample.name for sample in steps)} from {folder}.")
    try:
        folder.mkdir(exist_ok=True)
        # Steps of another plan would be taken up when the folder is fitted again.
        for sample, path in find_samples(folder, None).items():
            if path.suffix == ".h5" and (afresh or sample in wanted):
                path.unlink()
        (folder / _FINISHED).unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"{folder}: can't hold the steps: {error.strerror}.") from error

    def keep(sample: Sample, step: Step) -> None:
        try:
            procedure.check_alike(steps | {sample: step})
        except InputError as error:
            raise InputError(f"{error}. Restore that, or pass --retake all") from error
        step.save(paths[sample])
        steps[sample] = step

    guide.take(wanted, keep, plan[0])
    return {sample: steps[sample] for sample in plan}


def _from_folder(job: Job, folder: Path, mueller: bool) -> Steps:
    if job.retake:
        raise InputError("--retake is for a config: a folder has no instrument to measure with")
    found = find_samples(folder, job.options.wavelength)
    references, known = (_chosen(job, found, known=known) for known in (False, True))
    if not references or (mueller and AIR not in found):
        wanted = "air, polarizer_0, polarizer_90 and retarder_30, or a _B0.cod and its references"
        raise FileError(
            f"{folder}: has no {'air' if references else 'references'}. It needs files named like "
            f"{wanted if mueller else 'dark, polarizer_0, polarizer_15 and so on'}."
        )
    _check_plan(job, [*references], [*known], mueller)
    return _read(job, ({AIR: found[AIR]} if mueller else {}) | references | known, mueller)


def _chosen(job: Job, found: dict[Sample, Path], known: bool) -> dict[Sample, Path]:
    """The known samples or the references: those that are named, else all in the folder."""
    chosen = {}
    for sample, given in (_named(text, known) for text in (job.known if known else job.references)):
        if not (path := given or found.get(sample)):
            raise FileError(f"{job.folder}: has no {sample.name}. Give it as NAME=FILE.")
        chosen[sample] = path
    return chosen or {s: p for s, p in found.items() if s.known == known and s not in (DARK, AIR)}


def _read(job: Job, paths: dict[Sample, Path], mueller: bool) -> dict[Sample, Step]:
    assert job.folder
    settings = job.config.processing
    dark = settings.dark
    if dark is None:
        dark = find_samples(job.folder, job.options.wavelength).get(DARK)
    options = job.options.of_kind("intensities" if mueller else "mosaic")
    files = paths | ({DARK: dark} if isinstance(dark, Path) else {})
    steps = read_steps(files, options, settings.saturation)
    if isinstance(dark, float):
        steps[DARK] = Step(np.array(dark), 1, None)
    procedure.check_alike(steps)
    return steps
