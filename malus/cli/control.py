"""`malus control` and `malus keys`."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from malus.cli.options import MetaOption, notes_of
from malus.errors import FileError

app = typer.Typer(no_args_is_help=True)


@app.callback()
def _connect(
    context: typer.Context,
    endpoint: Annotated[
        str, typer.Option("--endpoint", metavar="ENDPOINT", help="Where the pipeline serves.")
    ] = "tcp://127.0.0.1:5555",
    key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="From `malus keys`, for another user or machine."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Give up after this much silence.")
    ] = 5.0,
) -> None:
    """Query or change a running pipeline. Answers are printed as JSON."""
    from malus.stream.control import Control

    context.obj = Control(endpoint, key, timeout)


@app.command()
def describe(context: typer.Context) -> None:
    """Show its source, outputs and controls."""
    stream = context.obj.describe()
    _print(stream | {"planes": {name: asdict(plane) for name, plane in stream["planes"].items()}})


@app.command()
def statistics(context: typer.Context) -> None:
    """Show its rate, latency, losses and recording."""
    _print(context.obj.statistics())


@app.command()
def adjust(
    context: typer.Context,
    exposure_us: Annotated[float | None, typer.Option(help="In microseconds.")] = None,
    gain_db: Annotated[float | None, typer.Option(help="In decibels.")] = None,
) -> None:
    """Set the camera's exposure, gain or both."""
    context.obj.adjust(exposure_us=exposure_us, gain_db=gain_db)


@app.command()
def outputs(
    context: typer.Context,
    names: Annotated[list[str], typer.Argument(metavar="NAMES", help="Such as s0,dolp,aop.")],
) -> None:
    """Compute these maps in place of the present ones."""
    context.obj.set_outputs(_split(",".join(names)))


@app.command()
def transform(
    context: typer.Context,
    rotate: Annotated[
        float | None, typer.Option(metavar="DEGREES", help="Counter-clockwise as displayed.")
    ] = None,
    flip: Annotated[
        str | None,
        typer.Option(metavar="HOW", help="none, left-right, up-down or an axis in degrees."),
    ] = None,
) -> None:
    """Set the angle, the flip or both. The flip comes first."""
    axis: str | float | None = flip
    with suppress(ValueError):
        axis = flip and float(flip)
    context.obj.set_transform(rotate=rotate, flip=axis)


@app.command()
def start_recording(
    context: typer.Context,
    maps: Annotated[str, typer.Option(metavar="NAMES", help="Outputs to store as well.")] = "",
) -> None:
    """Record raw frames to a new file in the pipeline's folder."""
    _print({"path": context.obj.start_recording(_split(maps))})


@app.command()
def stop_recording(context: typer.Context) -> None:
    """Finish the recording. Fails if it lost anything."""
    _print(summary := context.obj.stop_recording())
    if summary["lost"] or summary["error"]:
        raise FileError(f"{summary['path']!r}: the recording is incomplete")


@app.command()
def capture(
    context: typer.Context,
    name: Annotated[str, typer.Option(metavar="ID", help="The specimen's label.")],
    average: Annotated[int, typer.Option(metavar="N", help="How many frames to average.")] = 1,
    meta: MetaOption = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long to wait for frames.")
    ] = None,
) -> None:
    """Save one averaged, labelled measurement in the pipeline's folder."""
    _print(context.obj.capture(name, average, notes_of(meta), timeout))


def keys(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="For stream.keys.")],
    client: Annotated[str, typer.Option(metavar="NAME", help="Whom the key is for.")] = "client",
) -> None:
    """Make a key that lets another user, or another machine, control a pipeline."""
    from malus.stream.keys import make_keys

    path = make_keys(folder, client)
    print(f"Set stream.keys to {folder.resolve()} in the pipeline's config.")
    print(f"Move {path} to the client, and give it to `malus control --key`.")
    print(f"To shut that client out, delete {path.with_suffix('.public')}.")


def _split(names: str) -> list[str]:
    return names.replace(",", " ").split()


def _print(answer: Any) -> None:
    print(json.dumps(answer, indent=2, default=str))
