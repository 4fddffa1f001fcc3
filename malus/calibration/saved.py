"""A calibration's measurements from a folder: Malus's steps, named files, or a lab's `.cod` set."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from malus.calibration.identity import dark_facts
from malus.calibration.samples import AIR, CLASSIC, DARK, Sample, parse
from malus.calibration.steps import Step
from malus.errors import FileError, InputError
from malus.processing.averaging import Averager
from malus.storage import dark, hdf5, lab, recording
from malus.storage.inputs import ReadOptions, open_inputs, read_dark
from malus.storage.listing import visible
from malus.storage.stored import reading

_LAB_ROLES = dict(zip(("P0", "P90", "L30"), CLASSIC, strict=True))
_BEGINNINGS = ("polarizer", "retarder", "known_")


def find_samples(folder: Path, wavelength: int | None) -> dict[Sample, Path]:
    """Each file or subfolder that is named for a sample."""
    found: dict[Sample, Path] = {}
    with reading(folder):
        entries = visible(folder.iterdir())
    air = lab.find(folder, "B0", wavelength) or lab.find(folder / "calibration", "B0", wavelength)
    if air:
        found[AIR] = air
        for role, sample in _LAB_ROLES.items():
            if not (path := lab.beside(air, role)):
                raise FileError(f"{air.parent}: has {air.name}, but no _{role}.cod. Add it.")
            found[sample] = path
    for path in entries:
        name = (path.name if path.is_dir() else path.stem).lower()
        # A misspelt name is refused, since leaving its file out would go unnoticed.
        if name in ("dark", "air") or name.startswith(_BEGINNINGS):
            try:
                sample = parse(name)
            except InputError as error:
                raise FileError(f"{path}: {error}") from error
            if sample in found:
                raise FileError(f"{path}: is the same sample as {found[sample]}. Remove one.")
            found[sample] = path
    return found


def read_steps(
    paths: Mapping[Sample, Path], options: ReadOptions, saturation: float | None
) -> dict[Sample, Step]:
    """The mean of each file's frames."""
    steps = {}
    for sample, path in paths.items():
        form = _format(path)
        if form == recording.FORMAT:
            raise FileError(f"{path}: is a recording. Save its frames with `malus export --raw`.")
        if sample == DARK and form in (None, dark.FORMAT):
            continue
        if form is None:
            steps[sample], options = _foreign(path, options, saturation)
        else:
            step = Step.load(path)
            level = min(filter(None, (step.saturation, saturation)), default=None)
            steps[sample] = replace(step, saturation=level)
    if DARK in paths and DARK not in steps:  # Last, as the others settle how it is stored.
        steps[DARK] = _dark(paths[DARK], options, next(iter(steps.values())))
    return steps


def _format(path: Path) -> str | None:
    return hdf5.format_of(path) if path.suffix.lower() in hdf5.ENDINGS else None


def _dark(path: Path, options: ReadOptions, lit: Step) -> Step:
    if _format(path) is None:
        return Step(read_dark(path, options), 1, None)
    recorded = dark.read_dark_file(path)
    if lit.facts.get("camera") and (found := recorded.misfits(dark_facts(lit.facts))):
        raise FileError(f"{path}: doesn't fit the steps: {'; '.join(found)}.")
    return Step(recorded.mean, recorded.frames, None, {**lit.facts, "frame_noise": recorded.noise})


def _foreign(
    path: Path, options: ReadOptions, saturation: float | None
) -> tuple[Step, ReadOptions]:
    inputs, averager = open_inputs([path], options), Averager()
    levels = []
    for item in inputs:
        levels.append(saturation or item.saturation)
        averager.add(item.data, saturation=levels[-1])
    settled = inputs.options
    facts = {"wavelength_nm": float(settled.wavelength)} if settled.wavelength else {}
    step = Step.of(averager, min(filter(None, levels), default=None), facts)
    return replace(step, dark=item.dark), settled
