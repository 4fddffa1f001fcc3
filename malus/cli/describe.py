"""`malus devices` and `malus info`."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from malus.cli.terminal import printable


def devices(
    producer: Annotated[
        list[Path] | None,
        typer.Option(metavar="CTI", help="A GenTL producer. By default, all that are installed."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the cameras, or say what is missing if there are none."""
    from malus.acquisition.genicam.discovery import find_cameras, no_camera_advice

    cameras = find_cameras(producer or ())
    if as_json:
        print(json.dumps([asdict(camera) for camera in cameras], indent=2))
    for camera in () if as_json else cameras:
        print(f"{camera.vendor} {camera.model}")
        shown = ("serial", "interface", "status", "producer")
        _show({key: getattr(camera, key) for key in shown}, indent="  ")
    if not cameras:
        print(no_camera_advice(producer or ()), file=sys.stderr if as_json else sys.stdout)


def info(
    target: Annotated[
        str | None, typer.Argument(metavar="[FILE|ENDPOINT]", help="Such as tcp://127.0.0.1:5555.")
    ] = None,
) -> None:
    """Describe a file, a running stream or, with no argument, this installation."""
    from malus.pipeline import descriptions

    if target is None:
        _show(descriptions.of_installation())
    else:
        _show(
            descriptions.of_stream(target)
            if "://" in target
            else descriptions.of_file(Path(target))
        )


def _show(facts: Mapping[str, Any], indent: str = "") -> None:
    width = max(map(len, facts), default=0)
    for key, value in facts.items():
        print(printable(f"{indent}{key + ':':{width + 1}} {value}"))
