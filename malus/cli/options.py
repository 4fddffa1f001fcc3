"""Flags that several commands share, and how they join a config."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from malus.errors import InputError


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")]
CalibrationOption = Annotated[
    str | None, typer.Option(metavar="PATH", help="A and W: .h5, .json, .npz, .mat or a folder.")
]
SensorOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="A DoFP sensor's calibration.")
]
DarkOption = Annotated[
    str | None, typer.Option(metavar="LEVEL|PATH", help="What to subtract from the frames.")
]
DeviceOption = Annotated[
    Device | None, typer.Option(help="Where to compute. auto takes a GPU if there is one.")
]
OutputsOption = Annotated[
    str | None, typer.Option(metavar="NAMES", help="The maps to compute, such as s0,dolp,aop.")
]
MetaOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A note to store. May repeat.")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]


def notes_of(meta: list[str] | None) -> dict[str, str]:
    notes = dict(pair.split("=", 1) for pair in meta or () if "=" in pair)
    if len(notes) != len(meta or ()):
        raise InputError("--meta: write each as KEY=VALUE, and each key once")
    return notes
