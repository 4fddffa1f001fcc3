"""`malus train` and `malus evaluate`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from malus.cli.options import Device, OverwriteOption
from malus.cli.terminal import on_stop, printable, progress
from malus.errors import InputError

Scenes = Annotated[
    Path,
    typer.Argument(
        help="A folder of scenes: subfolders with 0.png, 45.png, 90.png and 135.png, "
        "or NPZ files with i0, i45, i90 and i135."
    ),
]
LayoutOption = Annotated[
    str, typer.Option("--layout", metavar="ANGLES", help="The sensor's 2x2 cell, by rows.")
]
_SONY = "90,45,135,0"


class NetworkName(StrEnum):
    LEARNED = "learned"
    FORKNET = "forknet"
    PUBLISHED = "forknet-published"


def train(
    scenes: Scenes,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    network: Annotated[
        NetworkName | None,
        typer.Option(help="By default that of --from, else learned. The last is for comparison."),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", help="Fine-tune this model: learned, forknet or an .onnx file."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Each takes 16 patches.")] = 10_000,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of every random draw.")] = 0,
    layout: LayoutOption = _SONY,
    device: Annotated[Device, typer.Option(help="Where to train.")] = Device.AUTO,
    overwrite: OverwriteOption = False,
) -> None:
    """Train a demosaicking network on four-angle scenes. Repeat the command to resume it."""
    try:
        from malus.learn.training import Plan, Training
    except ModuleNotFoundError as error:
        raise InputError(
            f"training needs {error.name}. Install Malus with its train extra"
        ) from error
    from malus.optics.mosaic import parse_layout
    from malus.processing.models import Model, model_path

    name = network or (Model(model_path(start)).network if start else NetworkName.LEARNED)
    plan = Plan(str(name), steps, seed, parse_layout(layout), start)
    training = Training(scenes, output, plan, _say, device, overwrite)
    stopped: list[object] = []
    on_stop(lambda *signal: stopped.append(signal))  # Only between steps is there a state to save.
    with progress("training", steps - training.step) as advance:
        while training.step < steps and not stopped:
            training.advance()
            advance()
    if stopped:
        training.save()
        sys.exit(f"Stopped at step {training.step}. Repeat the command to go on.")
    training.finish()


def evaluate(
    scenes: Scenes,
    model: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also score this .onnx. May repeat.")
    ] = None,
    layout: LayoutOption = _SONY,
) -> None:
    """Print the quality and the time of every demosaicking method on four-angle scenes."""
    from importlib.util import find_spec

    from malus.learn import evaluation
    from malus.learn.scenes import find_scenes
    from malus.optics.mosaic import parse_layout
    from malus.processing.dofp import METHOD_NAMES
    from malus.processing.models import SHIPPED, Model

    paths, left_out = find_scenes(scenes), () if find_spec("onnxruntime") else SHIPPED
    methods: dict[str, str | Model] = {name: name for name in METHOD_NAMES if name not in left_out}
    methods |= {printable(str(path)): Model(path) for path in model or ()}
    with progress("scenes", len(paths)) as advance:
        results = evaluation.evaluate(paths, methods, advance, parse_layout(layout))
    width = max(map(len, results))
    print(f"{'method':{width}}  S0 dB  DoLP dB  AoP deg  ms per MP")
    for name, ((s0, dolp, aop), time) in results.items():
        print(f"{name:{width}} {s0:6.2f} {dolp:8.2f} {aop:8.2f} {time:10.1f}")
    if left_out:
        _say(f"To score {' and '.join(left_out)} too, install Malus with its learned extra.")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
