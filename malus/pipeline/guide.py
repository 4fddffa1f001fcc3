"""Takes a person, or a simulated hand, through the steps of a calibration at a live instrument."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any, Protocol

import numpy as np

from malus.acquisition.exposure import IGNORED, TARGET
from malus.acquisition.simulated.references import as_inserted
from malus.calibration.identity import identity
from malus.calibration.samples import DARK, Sample
from malus.calibration.steps import Step
from malus.errors import DeviceError
from malus.pipeline.averaged import Averaged, average, open_steady
from malus.pipeline.config import Config
from malus.pipeline.measurements import layout_of

_MOST_CLIPPED = 0.01
_DARKEST_FIRST, _DARKEST = 0.2, 0.03
"""Shares of the range. The first sample is the brightest, so it shows whether the exposure fits."""


class Operator(Protocol):
    def say(self, text: str) -> None: ...

    def ready(self, instruction: str) -> bool:
        """Wait until it has been followed. False asks for the step before."""

    def progress(self, what: str, total: int) -> AbstractContextManager[Callable[[], None]]: ...


class Guide:
    """It never changes the exposure, so that a dark holds for the config as it is."""

    def __init__(self, config: Config, source: Any, operator: Operator, frames: int) -> None:
        self.info, self._config, self._source = source.info, config, source
        self._operator, self._frames = operator, frames
        self._simulated = hasattr(source, "insert")

    def take(
        self, samples: Sequence[Sample], keep: Callable[[Sample, Step], None], first: Sample
    ) -> None:
        """Measure each sample until it is well exposed. `first` begins the whole run."""
        say, index = self._operator.say, 0
        if not self._simulated and samples:
            say("Angles run counter-clockwise from horizontal, as the image is displayed.")
        while index < len(samples):
            sample = samples[index]
            if not self._insert(sample, f"[{index + 1}/{len(samples)}] {sample.instruction}."):
                index = max(index - 1, 0)
                continue
            with self._operator.progress(sample.name, self._frames) as advance:
                found = average(self._config, self._source, self._frames, advance)
            problem, peak = _judge(found, sample, _DARKEST_FIRST if sample == first else _DARKEST)
            if problem and self._simulated:
                raise DeviceError(f"{sample.name}: {problem}")
            say(f"{sample.name}: {problem or f'peak at {peak:.0%} of the range'}")
            if not problem:
                keep(sample, self._step(found))
                index += 1

    def _insert(self, sample: Sample, instruction: str) -> bool:
        if not self._simulated:
            if ready := self._operator.ready(instruction):
                self._source.adjust()  # Frames that are waiting show the sample before.
            return ready
        self._operator.say(instruction)
        # A sensor's sweep is one polarizer on a good mount; references are each set by eye.
        error_deg = 0 if self.info.kind == "mosaic" else 0.5 if sample.known else 3
        self._source.insert(
            as_inserted(sample.kind, sample.angle, sample.total_retardance, error_deg)
        )
        return True

    def _step(self, found: Averaged) -> Step:
        info = self.info
        facts = identity(info) | found.conditions | {"frame_noise": found.noise}
        facts["date"] = datetime.now(UTC).isoformat(timespec="seconds")
        if info.kind == "mosaic":
            facts["mosaic_layout"] = layout_of(self._config.processing, info)
        if hasattr(self._source, "temperatures_c"):
            facts |= {f"temperature_c.{k}": v for k, v in self._source.temperatures_c().items()}
        return Step.of(found.averager, found.saturation, facts)


@contextmanager
def guiding(config: Config, operator: Operator, frames: int) -> Iterator[Guide]:
    with open_steady(config, "a calibration") as source:
        yield Guide(config, source, operator, frames)


def _judge(found: Averaged, sample: Sample, darkest: float) -> tuple[str | None, float]:
    """What is wrong with its exposure, if anything, and the share of the range that it fills."""
    peak, flags = float(np.quantile(found.brightest, 1 - IGNORED)), found.averager.clipped
    if sample == DARK:
        seen = found.light_seen()
        return seen and f"the camera {seen}. Block it", peak
    if (clipped := flags.reshape(-1, *flags.shape[-2:]).any(0).mean()) > _MOST_CLIPPED:
        advice = "Dim the lamp, or stop and shorten `exposure_us`"
        return f"{clipped:.0%} of the pixels are saturated. {advice}", peak
    if peak < darkest:
        advice = "Is the beam blocked?"
        if peak >= _DARKEST:
            advice = f"Use {TARGET / peak:.1f} times the light, or stop and so raise `exposure_us`"
        return f"the peak is at only {peak:.0%} of the range. {advice}", peak
    return None, peak
