"""From a polarimeter's settings to the lines of YAML that should replace its states."""

import math
import textwrap
from collections.abc import Callable
from typing import Any

import yaml

from malus.acquisition.devices.base import DeviceSettings
from malus.acquisition.polarimeter.settings import PolarimeterSettings
from malus.calibration.lc.photometer import open_photometer
from malus.calibration.lc.sweep import Span
from malus.calibration.lc.tuning import Tuning, tune
from malus.errors import InputError

MARGIN = 1.25
"""On the settling time: cells slow down as they cool."""


def arms_of(settings: Any, within: tuple[float, float] | None) -> list[dict[str, Span]]:
    """The generator's and the analyser's cells, and what each may be given. Touches no device."""
    if not (
        isinstance(settings, PolarimeterSettings)
        and settings.generator
        and len(settings.generator.states) == len(settings.analyser.states) == 2
        and settings.sensor == "ordinary"
        and not settings.paired
        and not {device.type for device in settings.devices.values()} & {"elliptec", "prompt"}
    ):
        raise InputError(
            "`calibrate lc` needs a polarimeter with two driven cells in each arm, an ordinary "
            "sensor, and states that are not `paired`"
        )
    spans = {
        cell: _span(name, device, within)
        for name, device in settings.devices.items()
        for cell in device.channels
    }
    return [{c: spans[c] for c in arm.states} for arm in (settings.generator, settings.analyser)]


def _span(name: str, device: DeviceSettings, within: tuple[float, float] | None) -> Span:
    low, high = device.bounds()
    # A cell answers to the size of its voltage, not the sign.
    span = Span(*(within or (max(low, 0), high)))
    if not (within or math.isfinite(high)):
        raise InputError(f"device {name} states no limits: give the cells' with --range LOW HIGH")
    if not (low <= span.low < span.high <= high and math.isfinite(span.high - span.low)):
        raise InputError(
            f"can't sweep from {span.low:g} to {span.high:g}: the range has to rise, and lie "
            f"within device {name}'s limits, {low:g} and {high:g}"
        )
    if len(span.coarse()) < 8:
        raise InputError(f"{span.low:g} to {span.high:g} is too narrow a range to sweep")
    return span


def propose(
    settings: PolarimeterSettings, arms: list[dict[str, Span]], on_step: Callable[[], None]
) -> str:
    """Run the procedure on the instrument, with the result of `arms_of`."""
    guess_s = max(device.settle_ms for device in settings.devices.values()) / 1000
    with open_photometer(settings) as meter:
        return _as_yaml(settings, arms, tune(meter, arms[0], arms[1], guess_s, on_step))


def _as_yaml(settings: PolarimeterSettings, arms: list[dict[str, Span]], found: Tuning) -> str:
    def tidy(value: float) -> float:
        return int(value) if value.is_integer() else value

    states = {
        name: {"states": {cell: [tidy(value) for value in found.states[cell]] for cell in arm}}
        for name, arm in zip(("generator", "analyser"), arms, strict=True)
    }
    devices = {
        name: {"settle_ms": math.ceil(1000 * MARGIN * max(found.settling_s[c] for c in d.channels))}
        for name, d in settings.devices.items()
    }
    times = ", ".join(f"{cell!a} {1000 * s:.1f}" for cell, s in sorted(found.settling_s.items()))
    arms_text, devices_text = (
        yaml.safe_dump(part, default_flow_style=None, sort_keys=False, allow_unicode=True)
        for part in (states, {"devices": devices})
    )
    body = (
        f"# Predicted condition numbers: generator {found.condition_w:.2f}, analyser "
        f"{found.condition_a:.2f}. The best possible is 1.73.\n"
        f"# Air, measured in these states, was {found.misfit:.1%} off the prediction.\n"
        "# Replace both arms whole: their old `optics` don't describe these states.\n"
        "# Then run `malus calibrate ecm`.\n"
        f"{arms_text}"
        f"# Milliseconds to settle within {found.settled_deg:.1f} degrees: {times}.\n"
        f"# Change only `settle_ms` in each device. These have {MARGIN - 1:.0%} to spare.\n"
        f"{devices_text}"
    )
    return "source:\n" + textwrap.indent(body, "  ")
