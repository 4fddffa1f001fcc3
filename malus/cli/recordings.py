"""`malus capture` and `malus export`."""

from pathlib import Path
from typing import Annotated

import typer

from malus.cli.options import (
    ConfigArgument,
    DeviceOption,
    MetaOption,
    OutputsOption,
    OverwriteOption,
    notes_of,
)
from malus.cli.process import DestinationsOption, FramesOption, importing, report
from malus.cli.terminal import progress
from malus.errors import FileError, InputError


def capture(
    config: ConfigArgument,
    name: Annotated[str, typer.Option(metavar="ID", help="The specimen's label.")],
    average: Annotated[int, typer.Option(metavar="N", help="How many frames to average.")] = 1,
    meta: MetaOption = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="By default, it waits two minutes for each frame."),
    ] = None,
    outputs: OutputsOption = None,
    device: DeviceOption = None,
) -> None:
    """Save one averaged, labelled measurement, as the next file in the config's folder."""
    from malus.pipeline import specimen
    from malus.pipeline.config import load_config

    settings = load_config(config).with_flags(outputs=outputs, device=device)
    with progress("capturing", average) as step:
        saved = specimen.capture(settings, name, average, notes_of(meta), timeout, step=step)
    print(f"{saved.path}: {name}, {saved.frames} frame{'s' * (saved.frames != 1)}")


def export(
    recording: Annotated[Path, typer.Argument(metavar="RECORDING")],
    out: DestinationsOption,
    outputs: OutputsOption = None,
    raw: Annotated[bool, typer.Option("--raw", help="Raw frames in place of maps.")] = False,
    frames: FramesOption = ":",
    fps: Annotated[
        float | None, typer.Option(min=0.01, max=1000, help="Of a film. By default, as recorded.")
    ] = None,
    device: DeviceOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a recording's maps, as they were live, or its raw frames in another format."""
    with importing():
        from malus.pipeline.batch import process_files
        from malus.pipeline.config import Config
        from malus.pipeline.jobs import Plan
        from malus.pipeline.sources import find_recordings

    if len(paths := find_recordings([recording])) != 1:
        raise FileError(f"{recording}: is not one recording. `malus process` takes other inputs.")
    if raw and outputs:
        raise InputError("give --raw or --outputs, not both")
    config = Config().with_flags(outputs=outputs, device=device)
    plan = Plan(config, paths, config.read_options())
    done = process_files(
        plan, out, overwrite=overwrite, frames=frames, raw=raw, fps=fps, progress=progress
    )
    report(out, done)
