"""`malus calibrate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from malus.cli.calibrate_lc import lc
from malus.cli.options import ConfigArgument, OverwriteOption
from malus.cli.terminal import progress
from malus.errors import DeviceError, FileError, InputError

if TYPE_CHECKING:
    from malus.calibration.checks import Check
    from malus.pipeline.calibrating import Job

app = typer.Typer(help="Calibrate an instrument.", no_args_is_help=True, rich_markup_mode=None)
app.command()(lc)


def _text(metavar: str, description: str, name: str | None = None) -> Any:
    return typer.Option(*filter(None, [name]), metavar=metavar, help=description)


Source = Annotated[
    Path,
    typer.Argument(
        metavar="CONFIG|FOLDER", help="A config, to be guided at its instrument, or saved files."
    ),
]
Out = Annotated[Path, typer.Option("--out", "-o", help="The file to write.")]
References = Annotated[
    list[str] | None,
    _text("NAME[=FILE]", "Such as polarizer_0 or retarder_30_90. Repeat it.", "--reference"),
]
Known = Annotated[
    list[str] | None, _text("NAME[=FILE]", "A known sample, such as polarizer_65. Repeat it.")
]
Unvalidated = Annotated[
    bool, typer.Option("--unvalidated", help="Do without known samples. A sign may be wrong.")
]
Frames = Annotated[int, typer.Option(min=2, max=100_000, help="How many to average at each step.")]
Retake = Annotated[list[str] | None, _text("NAME|all", "Measure a saved step again. Repeat it.")]
Angle = Annotated[str | None, _text("DEG", "For a known sample's axis. By default 3.")]
Retardance = Annotated[str | None, _text("DEG", "For a known retardance. By default 5.")]
Residual = Annotated[
    str | None, _text("X", "For the RMS miss of an ideal sample. By default 0.02.")
]
Dark = Annotated[str | None, _text("LEVEL|PATH", "Files: their dark, if not in the folder.")]
Saturation = Annotated[str | None, _text("LEVEL", "Files: the value from which pixels clip.")]
Layout = Annotated[str | None, _text("ANGLES", "Files: the 2x2 cell. Sony's is 90,45,135,0.")]
Axes = Annotated[str | None, _text("LETTERS", "Files: as for `malus process`.")]
Size = Annotated[str | None, _text("HxW", "Files: the size of a .cod file.")]
States = Annotated[str | None, _text("AxG", "Files: analyser x generator states.")]
Order = Annotated[str | None, _text("ARM", "Files: the arm that changes fastest.")]
Variable = Annotated[str | None, _text("NAME", "Files: the array of a .npz or .mat file.")]
Wavelength = Annotated[str | None, _text("NM", "Files: their wavelength.")]


@app.command()
def dark(
    config: ConfigArgument,
    out: Out = Path("dark.h5"),
    frames: Annotated[int, typer.Option(min=2, help="How many frames to average.")] = 64,
    overwrite: OverwriteOption = False,
) -> None:
    """Record a dark frame with the config's exposure and gain. Cover the lens first."""
    from malus.pipeline.config import load_config
    from malus.pipeline.darks import record_dark

    with progress("recording", frames) as step:
        recorded = record_dark(load_config(config), out, frames, overwrite=overwrite, on_frame=step)
    print(f"{out}: level {recorded.mean.mean():.2f}, noise {recorded.noise:.2f} counts")
    print("To use it, name it as `dark` under `processing`.")


@app.command()
def ecm(
    context: typer.Context,
    source: Source,
    out: Out = Path("calibration.h5"),
    references: References = None,
    known: Known = None,
    unvalidated: Unvalidated = False,
    frames: Frames = 8,
    retake: Retake = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The misfit to accept, as a share of the mean of air.")
    ] = 0.002,
    angle_tolerance: Angle = None,
    retardance_tolerance: Retardance = None,
    residual_tolerance: Residual = None,
    dark: Dark = None,
    saturation: Saturation = None,
    axes: Axes = None,
    size: Size = None,
    states: States = None,
    order: Order = None,
    variable: Variable = None,
    wavelength: Wavelength = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Calibrate a Mueller polarimeter from air and references, and validate it."""
    from malus.pipeline.calibrating import run_ecm

    _announce(out, run_ecm(_job(source, context.params), out, tolerance, overwrite), "calibration")


@app.command()
def sensor(
    context: typer.Context,
    source: Source,
    out: Out = Path("sensor.h5"),
    references: References = None,
    known: Known = None,
    unvalidated: Unvalidated = False,
    frames: Frames = 64,
    retake: Retake = None,
    angle_tolerance: Angle = None,
    residual_tolerance: Residual = None,
    dark: Dark = None,
    saturation: Saturation = None,
    layout: Layout = None,
    variable: Variable = None,
    wavelength: Wavelength = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Calibrate a DoFP camera's pixels from even light behind a turning polarizer."""
    from malus.pipeline.calibrating import run_sensor

    _announce(out, run_sensor(_job(source, context.params), out, overwrite), "sensor")


@app.command()
def check(
    context: typer.Context,
    source: Source,
    calibration: Annotated[
        Path | None, _text("FILE", "The calibration, of either kind. By default the config's.")
    ] = None,
    known: Known = None,
    frames: Frames = 8,
    angle_tolerance: Angle = None,
    retardance_tolerance: Retardance = None,
    residual_tolerance: Residual = None,
    dark: Dark = None,
    saturation: Saturation = None,
    axes: Axes = None,
    size: Size = None,
    states: States = None,
    order: Order = None,
    variable: Variable = None,
    wavelength: Wavelength = None,
) -> None:
    """Measure known samples, to see whether a calibration still holds."""
    from malus.pipeline.calibrating import run_check

    print(*run_check(_job(source, context.params), calibration), "The check passed.", sep="\n")


class _Terminal:
    progress = staticmethod(progress)

    def say(self, text: str) -> None:
        print(text, flush=True)

    def ready(self, instruction: str) -> bool:
        try:
            answer = input(f"{instruction} Press Enter, or b and Enter to go back. ")
        except EOFError:
            raise DeviceError("the terminal's input has ended. Run this again to go on") from None
        return answer.strip().lower() != "b"


def _job(source: Path, flags: dict[str, Any]) -> "Job":
    from malus.calibration.checks import Tolerances
    from malus.pipeline.calibrating import Job
    from malus.pipeline.config import Config, load_config
    from malus.pipeline.flags import validate
    from malus.storage.inputs import ReadOptions

    def given(*names: str) -> dict[str, Any]:
        return {name: flags[name] for name in names if flags.get(name) is not None}

    levels, reading = given("dark", "saturation", "layout"), given(*ReadOptions.model_fields)
    if source.is_dir():
        config = Config().with_flags(processing=levels)
    elif not source.exists():
        raise FileError(f"{source}: there is no such config or folder.")
    elif unused := [*levels, *reading]:
        raise InputError(f"--{unused[0]} is for a folder of files, not for a config")
    else:
        config = load_config(source)
    return Job(
        config,
        _Terminal(),
        source if source.is_dir() else None,
        allowed=validate(Tolerances, given(*Tolerances.model_fields)),
        options=validate(ReadOptions, reading),
        **given("references", "known", "unvalidated", "frames", "retake"),
    )


def _announce(out: Path, checks: Sequence["Check"], key: str) -> None:
    from malus.calibration.procedure import report_of

    verdict = "validated" if checks else "NOT VALIDATED, so a sign may be wrong"
    print(*checks, f"{out}: {verdict}. The report is {report_of(out)}.", sep="\n")
    print(f"To use it, name it as `{key}` under `processing`.")
