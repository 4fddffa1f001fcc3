"""Processes files into files, and takes up an interrupted job where it stopped."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from malus.errors import FileError, InputError
from malus.optics.outputs import PICTURE
from malus.pipeline.jobs import Job, Plan, RawJob, Result
from malus.pipeline.setup import files_of
from malus.processing.maps import Maps
from malus.storage.maps import MapStyle, check_destination, copy_maps, write_maps
from malus.storage.spool import open_spool

Progress = Callable[[str, int], AbstractContextManager[Callable[[], None]]]
"""Takes a label and a number of steps, and gives a function to call after each."""


@dataclass(frozen=True)
class Summary:
    frames: int
    size: tuple[int, ...]
    outputs: list[str]
    saturated: int | None
    """None for raw frames, which are only copied, and for Mueller matrices, which don't tell."""
    device: str
    notes: list[str]


def process_files(
    plan: Plan,
    destinations: Sequence[Path],
    *,
    overwrite: bool = False,
    frames: str = ":",
    raw: bool = False,
    fps: float | None = None,
    scheduler: str | None = None,
    progress: Progress = lambda *_: nullcontext(lambda: None),
) -> Summary:
    """Write the maps of the inputs, or the `raw` frames of a recording, to each destination.

    `frames` is a slice of the frames of maps, such as 10:50. A failure leaves no partial file.
    """
    destinations = list(dict.fromkeys(destinations))
    with plan.config.blaming():
        job: Job = RawJob(plan.inputs[0]) if raw else plan.open()
        chosen = _choose(frames, job.frames)
        stored = len(chosen) if len(chosen) > 1 else None
        inputs = [*job.files, *files_of(plan.config.processing)]
        for path in destinations:
            if path.exists() and any(map(path.samefile, inputs)):
                raise FileError(
                    f"{path}: is an input, and is never overwritten. Choose another name."
                )
            check_destination(path, stored, overwrite)
        styles = {
            n: MapStyle(o.unit, o.limits, o.colormap, o.cyclic, o.coloured, n == PICTURE)
            for n, o in job.outputs.items()
        }
        fps, notes = fps or (job.fps and job.fps / chosen.step), list(job.notes)

        def compute(left: range, add: Callable[[Maps, int], None]) -> int:
            results: Any = _on_cluster(scheduler, plan, job, left) if scheduler else job.run(left)
            total = 0
            with closing(results), progress("processing", len(left)) as step:
                for maps, saturated in results:
                    add(maps, saturated)
                    total += saturated
                    step()
            return total

        first, *others = destinations
        if first.suffix.lower() == ".mp4" and not others:
            # Its maps would take hundreds of times the room of the film.
            with write_maps(first, styles, frames=stored, overwrite=overwrite, fps=fps) as film:
                saturated = compute(chosen, lambda maps, _: film.add(maps))
        else:
            with open_spool(first, plan.fingerprint(job, chosen), job.like, stored) as spool:
                notes += [f"resumed after {spool.done} frames"] * bool(spool.done)
                saturated = spool.saturated + compute(chosen[spool.done :], spool.add)
                with progress("writing", len(destinations) * len(chosen) * len(styles)) as step:
                    copy_maps(destinations, styles, spool, overwrite=overwrite, fps=fps, step=step)
    size = next(iter(job.like.values())).shape[-2:]
    device = f"the cluster at {scheduler}" if scheduler else job.engine.name
    counted = None if raw or job.kind == "mueller" else saturated
    return Summary(len(chosen), size, list(job.outputs), counted, device, notes)


def _choose(text: str, count: int) -> range:
    if not re.fullmatch(r"(?=.)(-?[0-9]{1,18})?(:(-?[0-9]{1,18})?(:[1-9][0-9]{0,17})?)?", text):
        raise InputError("--frames: give N, START:STOP or START:STOP:STEP, counting from 0")
    ends = [int(end) if end else None for end in text.split(":")]
    if len(ends) == 1:
        ends.append(int(text) + 1 or None)
    if not (chosen := range(count)[slice(*ends)]):
        raise InputError(f"--frames: {text} is none of the frames, which are 0 to {count - 1}")
    return chosen


def _on_cluster(address: str, plan: Plan, job: Job, frames: range) -> Iterator[Result]:
    try:
        from malus.pipeline.cluster import run_on_cluster
    except ImportError as error:
        raise InputError("--scheduler needs Dask: pip install 'malus[cluster]'") from error
    return run_on_cluster(address, plan, job, frames)
