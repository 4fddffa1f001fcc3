"""The processing of a config, set up for one source: from raw frames to maps."""

import copy
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from malus.acquisition.source import Capture, SourceInfo
from malus.errors import InputError, unknown
from malus.kernels.memory import aligned_empty
from malus.kernels.replay import LaunchReplayer
from malus.optics.outputs import COLOUR, DOFP, MUELLER, THREE_ROWS, Output
from malus.pipeline.config import ProcessingSettings, SettingError, TransformSettings
from malus.pipeline.levels import FrameLevels, Levels
from malus.pipeline.measurements import measurement
from malus.processing.arrays import number
from malus.processing.averaging import Averager
from malus.processing.colour import full_scale
from malus.processing.colour_detection import looks_coloured
from malus.processing.levels import find_packing, largest_value
from malus.processing.maps import Maps, Result
from malus.processing.sensor import SensorCalibration
from malus.processing.transforms.geometry import Geometry
from malus.processing.transforms.results import linear_maps
from malus.processing.transforms.transform import AXES, Transform
from malus.storage.inputs import ReadOptions

_NOISE_MARGIN = 5
"""Dark noise alone exceeds five times its standard deviation at one pixel in a few million."""


class Applied(NamedTuple):
    """What went into one frame of maps."""

    dark: bool
    settings: dict[str, str | float | bool]


class Pose(NamedTuple):
    """The part of a transform that can change from one frame to the next."""

    rotate: float = 0.0
    flip: str | float = "none"

    @property
    def transform(self) -> Transform:
        flipped = Transform() if self.flip == "none" else Transform().flip(self.flip)
        return flipped.rotate(self.rotate)


class Processor:
    """One thread calls `process`. `upload` brings an array to the device that computes.

    Any thread may call `set_transform` and `set_outputs`. They compile what they need first.
    """

    def __init__(
        self,
        settings: ProcessingSettings,
        outputs: Iterable[str] | None,
        info: SourceInfo,
        options: ReadOptions,
        upload: Callable[[Any], Any],
        replayed: bool = False,
        sensor: SensorCalibration | None = None,
    ) -> None:
        self._settings, self._info, self._upload = settings, info, upload
        self.average = settings.average
        self._measurement = measurement(settings, info, options, replayed, sensor)
        self.sensor = self._measurement.sensor
        self.levels = Levels(settings, info, options, upload, replayed, self._measurement.offsets)
        try:
            self.outputs = self._measurement.choose(outputs)
        except InputError as error:
            raise SettingError(("outputs",), str(error)) from error
        self.calibration = self._measurement.calibration
        self.calibrated = bool(settings.calibration or settings.sensor) or info.calibrated
        self.calibration_file = self._measurement.file
        self.size = self._measurement.size
        self._transform = transform = settings.transform or TransformSettings()
        self._pose = Pose(transform.rotate, "none" if transform.flip is None else transform.flip)
        moved = self._pose.transform
        self.size = Geometry(moved.angle, moved.mirrored, self.size, transform.expand).size
        self.movable = not transform.expand
        """Whether the angle and the flip can change, which with `expand` would change the size."""
        self._changing = threading.Lock()
        self._rehearsed: set[tuple[Any, ...]] = set()
        self.discarded = 0
        """Frames left out of an average because the camera's settings changed."""
        self._averager = Averager(settings.binning)
        self._averaged_with: tuple[float | None, ...] = ()
        self._linear: Maps | None = None
        self.colour = self._measurement.colour
        self._checked = False
        self._replayer = LaunchReplayer()

    @property
    def pending(self) -> int:
        """Frames in an average that is not yet complete."""
        return self._averager.frames

    @property
    def pose(self) -> Pose:
        return self._pose

    def choose_outputs(self, names: Iterable[str] | None) -> dict[str, Output]:
        """Return the outputs of these names, or for None the present ones."""
        return self.outputs if names is None else self._measurement.choose(names)

    def empty_maps(self, empty: Callable[..., Any], names: Iterable[str] | None = None) -> Maps:
        outputs = self.choose_outputs(names)
        return {name: empty((*o.planes, *self.size), o.dtype) for name, o in outputs.items()}

    @property
    def computable(self) -> list[str]:
        """The names that `set_outputs` takes."""
        if self._info.kind in ("mosaic", "analysed"):
            return list(COLOUR if self.colour else DOFP)
        return list(THREE_ROWS if self.calibration and self.calibration.rows == 3 else MUELLER)

    def set_transform(self, rotate: float | None = None, flip: str | float | None = None) -> None:
        """From the next frame on, as in `Applied.settings`. What isn't given stays."""
        if isinstance(flip, str) and flip not in (flips := ("none", *AXES)):
            raise InputError(f"{unknown('flip', flip[:100], flips)}, or an axis in degrees")
        with self._changing:
            pose = self._pose
            if rotate is not None:
                pose = pose._replace(rotate=number(rotate, "rotate"))
            if flip is not None:
                pose = pose._replace(flip=flip if isinstance(flip, str) else number(flip, "flip"))
            if pose != self._pose:
                if not self.movable:
                    raise InputError("a transform with `expand` can't change: its size would too")
                self._rehearse(pose, self.outputs)
                self._pose = pose

    def set_outputs(
        self, names: Iterable[str], switch: Callable[[dict[str, Output]], None]
    ) -> None:
        """`process` fills whichever maps it is given: `switch` must see that it gets these."""
        with self._changing:
            if list(outputs := self._measurement.choose(names)) != list(self.outputs):
                self._rehearse(self._pose, outputs)
                switch(outputs)
                self.outputs = outputs

    def warm_up(self, raw: Any, out: Maps, count: Any) -> None:
        """Compile every kernel that frames will need, so that none of them has to wait."""
        self._try_out(self._pose, raw, out, count)

    def check_mono(self, raw: Any, name: str) -> None:
        """Refuse a frame that is evidently colour, if nothing has said what the sensor is."""
        self._checked, info = True, self._info
        unstated = info.kind == "mosaic" and not (self.colour or self._settings.colour)
        if unstated and looks_coloured(raw, info.packing):
            raise InputError(
                f"{name}: looks like a colour sensor's mosaic: it repeats every 4 pixels. Give its "
                "Bayer order, such as --colour RGGB, or `colour: RGGB` under `processing` in a "
                "config. If it is not colour, give mono there."
            )

    def process(self, capture: Capture, raw: Any, out: Maps, count: Any) -> Applied | None:
        """Compute maps into `out`, or return None if the frame only went into an average."""
        if not self._checked:
            self.check_mono(raw, self._info.name)
        levels, settings, pose = self.levels.of(capture), self._settings, self._pose
        if (taken_with := (capture.exposure_us, capture.gain_db)) != self._averaged_with:
            self._averaged_with = taken_with
            self.discarded += self._averager.frames
            self._averager.reset()
        frame, keywords = self._accumulate(raw, levels)
        if 0 < self._averager.frames < settings.average:
            return None
        self._averager.reset()
        limits = self._thresholds(levels)
        derive = partial(self._derive, frame, keywords, limits["min_signal"], pose, out, count)
        if isinstance(frame, np.ndarray):
            derive()
        else:
            arrays = {name: value for name, value in keywords.items() if getattr(value, "ndim", 0)}
            numbers = keywords | dict.fromkeys(arrays)
            key = *numbers.items(), limits["min_signal"], pose, *out, count.data.ptr
            self._replayer.run_work(derive, key, [frame, *arrays.values(), *out.values()])
        return Applied(levels.dark_applied, {**limits, **pose._asdict(), "outputs": ",".join(out)})

    def thresholds(self, capture: Capture) -> dict[str, float]:
        """The `min_signal` of this frame's maps, and any `tolerance` and `fill`."""
        return self._thresholds(self.levels.of(capture))

    def _thresholds(self, levels: FrameLevels) -> dict[str, float]:
        settings, how = self._settings, self._measurement
        noise = levels.dark_noise / (settings.binning * settings.average**0.5)
        min_signal = settings.min_signal
        limits = {
            "min_signal": _NOISE_MARGIN * noise * how.noise_gain
            if min_signal is None
            else min_signal
        }
        if not isinstance(settings.fill, str):
            limits["fill"] = settings.fill
        return limits | {key: value for key, value in how.last_step.items() if key == "tolerance"}

    def _rehearse(self, pose: Pose, outputs: dict[str, Output]) -> None:
        """Compile on this thread, with buffers of its own, while `process` goes on."""
        moved = pose.transform
        # Each quarter turn has a kernel of its own, and all other angles share one.
        quarter = moved.angle if moved.angle % 90 == 0 else None
        if (key := (self._moves(pose), quarter, moved.mirrored, *outputs)) in self._rehearsed:
            return

        def blank(shape: tuple[int, ...], dtype: Any) -> Any:
            (array := aligned_empty(shape, dtype)).fill(0)
            return self._upload(array)

        twin = copy.copy(self)
        twin._averager, twin._linear = Averager(self._settings.binning), None
        out = self.empty_maps(blank, outputs)
        twin._try_out(pose, blank(self._info.shape, self._info.dtype), out, blank((1,), "int32"))
        self._rehearsed.add(key)

    def _try_out(self, pose: Pose, raw: Any, out: Maps, count: Any) -> None:
        for levels in self.levels.warm_up():
            for _ in range(min(self._settings.average, 2)):
                frame, keywords = self._accumulate(raw, levels)
            self._derive(frame, keywords, 0.0, pose, out, count)
            self._averager.reset()

    def _moves(self, pose: Pose) -> bool:
        return self._settings.transform is not None or pose != Pose()

    def _accumulate(self, raw: Any, levels: FrameLevels) -> tuple[Any, dict[str, Any]]:
        """The frame to measure, and the keywords that say how to read it."""
        keywords = {"dark": levels.dark, "saturation": levels.saturation}
        if self._info.packing:
            keywords["packing"] = self._info.packing
        picture = {"white": self._settings.white or self._white(levels)} if self.colour else {}
        if self._settings.average == self._settings.binning == 1:
            return raw, keywords | picture
        self._averager.add(raw, **keywords)
        return self._averager.mean, {"clipped": self._averager.clipped, **picture}

    def _white(self, levels: FrameLevels) -> float:
        """As `demosaic` would choose it, which can't tell the full scale from a mean."""
        largest = largest_value(self._info.dtype, find_packing(self._info.packing))
        return full_scale(levels.saturation or largest, levels.dark)

    def _staggered(self, names: Iterable[str]) -> Maps:
        """Maps for a transform to read. Rows a power of two apart would evict each other."""
        (height, width), maps = self._measurement.size, Result()
        pitch = width + 16 * (width % 256 == 0)
        for name, output in self._measurement.choose(names).items():
            array = aligned_empty((*output.planes, height, pitch), output.dtype)
            maps[name] = self._upload(array)[..., :width]
        return maps

    def _derive(
        self,
        frame: Any,
        keywords: dict[str, Any],
        min_signal: float,
        pose: Pose,
        out: Maps,
        count: Any,
    ) -> None:
        how, transform, fill = self._measurement, self._transform, self._settings.fill
        last_step = {**how.last_step, "min_signal": min_signal, "out": out}
        if not self._moves(pose):
            nan_fill = None if fill == "nan" else fill
            how.compute(frame, fill=nan_fill, count=count, **keywords, **last_step)
            return
        names = linear_maps(out, mueller=self._info.kind in ("intensities", "mueller"))
        if self._linear is None or tuple(self._linear) != names:
            self._linear = self._staggered(names)
        how.compute(frame, outputs=names, out=self._linear, count=count, **keywords)
        pose.transform.apply(
            self._linear,
            interpolation=transform.interpolation,
            fill=fill,
            expand=transform.expand,
            **last_step,
        )
