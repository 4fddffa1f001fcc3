"""`malus calibrate lc`."""

from typing import Annotated

import typer

from malus.cli.options import ConfigArgument
from malus.cli.terminal import progress
from malus.errors import InputError

RangeOption = Annotated[
    tuple[float, float] | None,
    typer.Option(
        "--range",
        metavar="LOW HIGH",
        help="Sweep only these values. By default, from 0 up to each device's limit.",
    ),
]


def lc(config: ConfigArgument, within: RangeOption = None) -> None:
    """Propose states for liquid-crystal cells, and time them. Clear the beam first."""
    from malus.acquisition.polarimeter.settings import PolarimeterSettings
    from malus.calibration.lc.proposal import arms_of, propose
    from malus.calibration.lc.tuning import STEPS
    from malus.pipeline.config import load_config

    source = load_config(config).source
    try:
        arms = arms_of(source, within)
    except InputError as error:
        raise InputError(f"{config}: {error}") from error
    assert isinstance(source, PolarimeterSettings)
    with progress("measuring", STEPS) as step:
        proposal = propose(source, arms, step)
    print(proposal, end="")
