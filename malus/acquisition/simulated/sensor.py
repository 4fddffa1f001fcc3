"""A simulated sensor: shot noise, read noise, a black level, clipping and a frame clock."""

import threading
import time
import zlib
from collections import Counter
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, model_validator

from malus.acquisition.source import Capture, SourceInfo
from malus.errors import DeviceError
from malus.settings import Settings

FULL_WELL_ELECTRONS = 10_000
READ_NOISE_ELECTRONS = 2.5
USUAL_EXPOSURE_US = 5000.0
"""At which a signal of 1 fills 90% of the range."""
VARIATIONS = 8
"""Noisy frames are made beforehand and repeat, so that simulating costs no more than a copy."""
MAX_EXPOSURE_US, MAX_GAIN_DB = 1e7, 48.0
_BUFFERED_FRAMES = 8
_MAX_VALUES = 1 << 26

Side = Annotated[int, Field(ge=2)]


class SensorSettings(Settings):
    width: Side
    height: Side
    fps: Annotated[float, Field(gt=0, le=10_000)]
    bits: Annotated[int, Field(ge=8, le=16)]
    exposure_us: Annotated[float, Field(ge=0, le=MAX_EXPOSURE_US)] = USUAL_EXPOSURE_US
    noise: bool = True
    seed: NonNegativeInt = 0

    @property
    def frames_per_measurement(self) -> int:
        return 1

    @model_validator(mode="after")
    def _small_enough(self) -> Self:
        if self.width * self.height > (limit := _MAX_VALUES // self.frames_per_measurement):
            raise ValueError(f"width times height may be at most {limit:,}")
        return self


class _Exposed(NamedTuple):
    """Frames, with what they were taken with, so that both are replaced in one step."""

    frames: list[NDArray[Any]]
    exposure_us: float
    gain_db: float
    read_noise: float


class SimulatedSensor:
    """A live `Source` of noisy frames of a steady signal, which runs from 0 to 1.

    `counts_per_signal` holds for the settings that it was opened with.
    """

    def __init__(self, settings: SensorSettings, signal: NDArray[Any], **info: Any) -> None:
        self._settings, self._full_scale = settings, 2**settings.bits - 1
        self.black_level = float(2 ** (settings.bits - 7))
        self.counts_per_signal = self._counts_per_signal(settings.exposure_us)
        dtype = np.dtype(np.uint8 if settings.bits == 8 else np.uint16)
        serial = f"{settings.width}x{settings.height}"
        self.info = SourceInfo(
            shape=signal.shape,
            dtype=dtype,
            # At another size it is another instrument, not a region of this one.
            details={"fps": settings.fps, "simulated": True, "serial": serial},
            **info,
        )
        self.lost: Counter[str] = Counter()
        self._signal, self._adjusting = np.asarray(signal, np.float32), threading.Lock()
        self._seed = settings.seed
        self._exposed = self._expose(settings.exposure_us, 0.0)
        self._start: float | None = None
        self._next = 0

    def adjust(self, *, exposure_us: float | None = None, gain_db: float | None = None) -> bool:
        """Change settings from the next frame that is read. Any thread may call this."""
        for name, value, most in (
            ("exposure_us", exposure_us, MAX_EXPOSURE_US),
            ("gain_db", gain_db, MAX_GAIN_DB),
        ):
            if value is not None and not 0 <= value <= most:
                raise DeviceError(f"{self.info.name}: {name} runs from 0 to {most:g}, not {value}")
        with self._adjusting:
            self._exposed = self._expose(
                self._exposed.exposure_us if exposure_us is None else float(exposure_us),
                self._exposed.gain_db if gain_db is None else float(gain_db),
            )
        return True

    def _show(self, signal: NDArray[Any]) -> None:
        """Look at something else, with noise of its own."""
        with self._adjusting:
            self._signal = np.asarray(signal, np.float32)
            self._seed = self._settings.seed + zlib.crc32(self._signal.tobytes())
            self._exposed = self._expose(self._exposed.exposure_us, self._exposed.gain_db)

    def _counts_per_signal(self, exposure_us: float) -> float:
        return float(0.9 * self._full_scale * exposure_us / USUAL_EXPOSURE_US)

    def _expose(self, exposure_us: float, gain_db: float) -> _Exposed:
        gain = 10 ** (gain_db / 20)
        counts_per_electron = gain * self._full_scale / FULL_WELL_ELECTRONS
        read_noise = READ_NOISE_ELECTRONS * counts_per_electron
        counts = self._signal * (gain * self._counts_per_signal(exposure_us))
        variance = counts * counts_per_electron + read_noise**2
        sigma, mean = np.sqrt(variance) * self._settings.noise, counts + (self.black_level + 0.5)
        # Shifted stretches of one table are independent at each pixel, and cost a single draw.
        random, step = np.random.default_rng(self._seed), 10_007
        table = random.standard_normal(counts.size + VARIATIONS * step, np.float32)
        frames, noisy = [], np.empty(counts.shape, np.float32)
        for start in range(0, VARIATIONS * step, step):
            np.multiply(sigma, table[start : start + counts.size].reshape(counts.shape), out=noisy)
            noisy += mean
            frames.append(noisy.clip(0, self._full_scale, out=noisy).astype(self.info.dtype))
        return _Exposed(frames, exposure_us, gain_db, read_noise)

    def read(self, into: NDArray[Any], timeout_s: float) -> Capture | None:
        now, fps = time.perf_counter(), self._settings.fps
        self._start = now + 1 / fps if self._start is None else self._start
        if (overrun := int((now - self._start) * fps) - self._next - _BUFFERED_FRAMES) > 0:
            overrun += -overrun % VARIATIONS  # Otherwise an average could hold one frame twice.
            self.lost["overrun"] += overrun
            self._next += overrun
        due = self._start + self._next / fps
        time.sleep(min(max(due - now, 0), timeout_s))
        if due - now > timeout_s:
            return None
        arrival_ns = time.time_ns() - round((time.perf_counter() - due) * 1e9)
        exposed = self._exposed
        np.copyto(into, exposed.frames[self._next % VARIATIONS])
        self._next += 1
        return Capture(
            frame_id=self._next - 1,
            arrival_ns=arrival_ns,
            camera_timestamp_ns=round((due - self._start) * 1e9),
            exposure_us=exposed.exposure_us,
            gain_db=exposed.gain_db,
            saturation=float(self._full_scale),
            black_level=self.black_level,
            dark_noise=(exposed.read_noise**2 * self._settings.noise + 1 / 12) ** 0.5,
        )

    def close(self) -> None:
        self._exposed = self._exposed._replace(frames=[])
