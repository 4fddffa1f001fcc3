"""`malus process`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from malus.cli.options import (
    CalibrationOption,
    DarkOption,
    DeviceOption,
    OutputsOption,
    OverwriteOption,
    SensorOption,
)
from malus.cli.terminal import printable, progress

if TYPE_CHECKING:
    from malus.pipeline.batch import Summary

DestinationsOption = Annotated[
    list[Path],
    typer.Option(
        "--out",
        "-o",
        metavar="OUT",
        help=".npz, .mat, .ome.tif, .mp4, or .png for a picture. Repeat it for several.",
    ),
]
FramesOption = Annotated[
    str, typer.Option(metavar="SLICE", help="Which frames of maps, from 0: 7, 10:50 or ::5.")
]


def _text(metavar: str, description: str) -> Any:
    """A flag that the config's own models check, as they do the key of the same name."""
    return typer.Option(metavar=metavar, help=description)


@contextmanager
def importing() -> Iterator[None]:
    """Modules last as long as the command. Searching them for garbage would only slow it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def process(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Files, recordings, folders or patterns."),
    ],
    out: DestinationsOption,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML config. Flags override it.")
    ] = None,
    outputs: OutputsOption = None,
    method: Annotated[
        str | None,
        _text(
            "NAME", "ratio, difference, bilinear, bicubic, superpixel, learned, forknet, FILE.onnx."
        ),
    ] = None,
    layout: Annotated[
        str | None, _text("ANGLES", "The 2x2 cell by rows. Sony's is 90,45,135,0.")
    ] = None,
    colour: Annotated[
        str | None, _text("ORDER", "A colour sensor's RGGB, GRBG, GBRG or BGGR; or mono.")
    ] = None,
    white: Annotated[
        str | None, _text("LEVEL|R,G,B", "The intensity that is white in the rgb picture.")
    ] = None,
    sensor: SensorOption = None,
    calibration: CalibrationOption = None,
    dark: DarkOption = None,
    saturation: Annotated[
        str | None, _text("LEVEL", "The raw value from which pixels are clipped.")
    ] = None,
    min_signal: Annotated[str | None, _text("LEVEL", "Darker pixels have no polarization.")] = None,
    average: Annotated[
        str | None, _text("N", "Average the intensities of N frames at a time.")
    ] = None,
    binning: Annotated[str | None, _text("N", "Average a polarimeter's pixels N by N.")] = None,
    tolerance: Annotated[
        str | None, _text("X", "How negative an admissible eigenvalue may be.")
    ] = None,
    cloude_filter: Annotated[
        bool, typer.Option("--cloude-filter", help="Compute the maps from admissible matrices.")
    ] = False,
    flip: Annotated[
        str | None, _text("AXIS", "left-right, up-down, none, or an axis in degrees.")
    ] = None,
    rotate: Annotated[
        str | None, _text("DEGREES", "Turn counter-clockwise, after any flip.")
    ] = None,
    interpolation: Annotated[str | None, _text("NAME", "nearest, bilinear or bicubic.")] = None,
    expand: Annotated[
        bool, typer.Option("--expand", help="Keep the corners when turning.")
    ] = False,
    fill: Annotated[
        str | None, _text("WITH", "A number for NaN; or identity or mirror when turning.")
    ] = None,
    kind: Annotated[
        str | None, _text("KIND", "What the files hold: mosaic, intensities or mueller.")
    ] = None,
    axes: Annotated[
        str | None,
        _text(
            "LETTERS",
            "The stored axes, such as yxag: y rows, x columns, "
            "a analyser, g generator, n all states, t frames.",
        ),
    ] = None,
    size: Annotated[str | None, _text("HxW", "The size of a .cod file.")] = None,
    states: Annotated[str | None, _text("AxG|N", "Analyser x generator states, or pairs.")] = None,
    order: Annotated[
        str | None, _text("ARM", "analyser or generator: which changes fastest.")
    ] = None,
    variable: Annotated[
        str | None, _text("NAME", "The array to read from a .npz or .mat file.")
    ] = None,
    wavelength: Annotated[str | None, _text("NM", "For a lab folder that has several.")] = None,
    frames: FramesOption = ":",
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Compute on this Dask cluster.")
    ] = None,
    device: DeviceOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Turn files into maps.

    An image is a raw mono mosaic in Sony's layout, unless a flag or the config says otherwise, and
    gives s0, dolp and aop. With --colour, each is (3, H, W), and rgb is added.
    With several frames, each array gets a first axis for them.
    A recording has its own settings, which a config or a flag overrides. After an interruption,
    the same command goes on from where it stopped.
    """
    with importing():
        from malus.pipeline.batch import process_files
        from malus.pipeline.config import Config, load_config
        from malus.pipeline.jobs import Plan

    transform = {
        "flip": flip,
        "rotate": rotate,
        "interpolation": interpolation,
        "expand": expand or None,
    }
    processing = {
        "method": method, "layout": layout, "calibration": calibration, "dark": dark,
        "saturation": saturation, "min_signal": min_signal, "average": average, "binning": binning,
        "tolerance": tolerance, "cloude_filter": cloude_filter or None, "transform": transform,
        "fill": fill, "sensor": sensor, "colour": colour, "white": white,
    }  # fmt: skip
    settings = load_config(config) if config else Config()
    settings = settings.with_flags(outputs=outputs, device=device, processing=processing)
    options = settings.read_options(
        kind=kind,
        axes=axes,
        size=size,
        states=states,
        order=order,
        variable=variable,
        wavelength=wavelength,
    )
    plan = Plan(settings, inputs, options)
    done = process_files(
        plan, out, overwrite=overwrite, frames=frames, scheduler=scheduler, progress=progress
    )
    report(out, done)


def report(out: list[Path], done: "Summary") -> None:
    for note in done.notes:
        print(printable(note))
    print(
        f"{', '.join(map(str, out))}: {', '.join(done.outputs)} of {done.frames} "
        f"frame{'s' * (done.frames != 1)}, {done.size[1]}x{done.size[0]}, on {done.device}"
        + ("" if done.saturated is None else f"; {done.saturated:,} pixels saturated")
    )
