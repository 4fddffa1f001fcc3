"""`malus demo` and `malus run`."""

import math
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from malus.cli.options import (
    CalibrationOption,
    ConfigArgument,
    DarkOption,
    DeviceOption,
    OutputsOption,
    OverwriteOption,
    SensorOption,
)
from malus.cli.terminal import on_stop, status_line
from malus.cli.view import companion

if TYPE_CHECKING:
    from malus.pipeline.config import Config
    from malus.pipeline.live import Statistics


class Instrument(StrEnum):
    DOFP = "dofp"
    MUELLER = "mueller"


Bind = Annotated[
    str | None,
    typer.Option(metavar="ENDPOINT", help="Where to serve. By default tcp://127.0.0.1:5555."),
]
Seconds = Annotated[float | None, typer.Option(metavar="N", min=0, help="Stop after this long.")]
Record = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Record raw frames to this .h5, from the first.")
]
RecordMaps = Annotated[
    str | None, typer.Option(metavar="NAMES", help="Outputs to store in recordings as well.")
]
Headless = Annotated[bool, typer.Option("--headless", help="Don't open the viewer.")]


def demo(
    instrument: Annotated[Instrument, typer.Argument(help="What to simulate.")] = Instrument.DOFP,
    headless: Headless = False,
    bind: Bind = None,
    seconds: Seconds = None,
    outputs: OutputsOption = None,
    device: DeviceOption = None,
    record: Record = None,
    record_maps: RecordMaps = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Stream maps from a simulated instrument, with no config.

    dofp is a 2448x2048 camera at 75 frames a second; mueller is a 388x516 polarimeter at 100.
    """
    from malus.pipeline.config import Config

    config = Config.model_validate({"source": {"type": f"simulated_{instrument}"}})
    flags = _flags(outputs, device, bind, record_maps)
    _serve(config.with_flags(**flags), seconds, record, overwrite, headless)


def run(
    config: ConfigArgument,
    calibration: CalibrationOption = None,
    sensor: SensorOption = None,
    dark: DarkOption = None,
    headless: Headless = False,
    bind: Bind = None,
    seconds: Seconds = None,
    outputs: OutputsOption = None,
    device: DeviceOption = None,
    record: Record = None,
    record_maps: RecordMaps = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Run the live pipeline of a config, until Ctrl-C or the end of its files."""
    from malus.pipeline.config import load_config

    flags = _flags(outputs, device, bind, record_maps)
    flags["processing"] = {"calibration": calibration, "sensor": sensor, "dark": dark}
    _serve(load_config(config).with_flags(**flags), seconds, record, overwrite, headless)


def _flags(outputs: object, device: object, bind: object, maps: object) -> dict[str, object]:
    sections = {"stream": {"endpoint": bind}, "recording": {"maps": maps}}
    return {"outputs": outputs, "device": device, **sections}


def _serve(
    config: "Config", seconds: float | None, record: Path | None, overwrite: bool, headless: bool
) -> None:
    from malus.pipeline.live import Pipeline

    try:
        pipeline = Pipeline(config, record, overwrite)
    except KeyboardInterrupt:
        return
    with companion(pipeline.publisher.endpoint) as attend, pipeline, status_line() as show:
        end = time.monotonic() + (math.inf if seconds is None else seconds)

        def stop(*_: object) -> None:
            nonlocal end
            end = 0
            pipeline.hurry()

        on_stop(stop)
        processor, (height, width) = pipeline.processor, pipeline.processor.size
        notes = ", uncalibrated" if processor.calibration and not processor.calibrated else ""
        print(f"{pipeline.source.info.name}: {width}x{height} on {pipeline.engine.name}{notes}")
        print(
            f"serving {', '.join(processor.outputs)} on {pipeline.publisher.endpoint}", flush=True
        )
        while (left := end - time.monotonic()) > 0 and not pipeline.wait(min(left, 0.2)):
            now, wanted = pipeline.statistics(), config.stream.wait_for_subscribers
            show(_status(now, wanted))
            # The viewer must not be taken for a subscriber that the run is waiting for.
            if not headless and (now.acquired or not wanted):
                attend()
    pipeline.wait(0)
    final = pipeline.statistics()
    print(f"{final.acquired} frames acquired, {final.published} published, {_drops(final)}")
    for recorded in pipeline.recordings():
        print(f"{recorded.path}: {recorded.frames} frames recorded")
    for recorded in pipeline.recordings():
        recorded.check()


def _status(now: "Statistics", subscribers_wanted: int) -> str:
    from malus.pipeline.drift import in_words

    if now.acquired == 0:
        return f"waiting for {'subscribers' if now.subscribers < subscribers_wanted else 'a frame'}"
    return (
        f"{now.fps:.1f} fps | latency {now.latency_ms:.1f} ms | {now.published} frames | "
        f"{_drops(now)} | {now.subscribers} subscriber{'s' * (now.subscribers != 1)}"
        f"{' | '.join([_recorded(now), *in_words(now.drift)])}"
    )


def _recorded(now: "Statistics") -> str:
    if now.recording is None:
        return ""
    failed = ", FAILED" if now.recording.error else ""
    return f" | {now.recording.frames} recorded, {sum(now.recording.lost.values())} lost{failed}"


def _drops(now: "Statistics") -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in now.dropped.items())
    return f"{sum(now.dropped.values())} dropped" + (f" ({causes})" if causes else "")
