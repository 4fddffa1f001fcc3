"""The `source` section of a config for a polarimeter. Importing it loads no driver."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, field_validator, model_validator

from malus.acquisition.devices.base import Schedule, State
from malus.acquisition.devices.bench import AnyDevice
from malus.acquisition.genicam import formats
from malus.acquisition.genicam.settings import CameraSettings
from malus.acquisition.polarimeter.arms import Arm
from malus.errors import InputError, unknown
from malus.optics import elements
from malus.optics.inversion import left_inverse, pair_system
from malus.optics.mosaic import ANGLES, Layout, check_layout
from malus.processing.calibration import MAX_FRAMES
from malus.settings import Settings

if TYPE_CHECKING:
    from malus.acquisition.polarimeter.instrument import Polarimeter

PAUSE = 0.5
"""The periods by which the last state of a clocked cycle lasts longer, without a marker line."""


class Stepped(Settings):
    """Set a state, wait until it has settled, trigger one frame."""

    type: Literal["stepped"] = "stepped"
    frame_timeout_ms: PositiveFloat = 1000
    """How long after the end of its exposure a frame is given up."""


class Clocked(Settings):
    """One device's clock switches the states and triggers the camera."""

    type: Literal["clocked"] = "clocked"
    period_ms: PositiveFloat
    """How long each state lasts."""
    marker_bit: Annotated[int, Field(ge=0, lt=64)] | None = None
    """The bit of the camera's line status that is set during the first state."""

    @property
    def pause(self) -> float:
        return PAUSE if self.marker_bit is None else 0


class PolarimeterSettings(Settings):
    type: Literal["polarimeter"] = "polarimeter"
    camera: CameraSettings = CameraSettings()
    sensor: Literal["ordinary", "dofp"] = "ordinary"
    """A DoFP sensor makes four analyser states of each one, at half the resolution."""
    layout: Layout | None = None
    """A DoFP sensor's angles at its (0, 0), if they are not those that the driver assumes."""
    wavelength_nm: PositiveFloat | None = None
    devices: dict[str, AnyDevice] = Field(min_length=1)
    generator: Arm | None = None
    """Without one, the frames give the scene's linear Stokes parameters."""
    analyser: Arm = Arm()
    paired: bool = False
    """Take generator state k with analyser state k only, rather than with every one."""
    sequencing: Annotated[Stepped | Clocked, Field(discriminator="type")] = Stepped()
    sliding: bool = False
    """Give a B after every frame, made of the latest frame in each state."""

    @field_validator("layout")
    @classmethod
    def _each_angle_once(cls, layout: Layout | None) -> Layout | None:
        return layout and check_layout(layout)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_camera()
        self._check_channels()
        self._check_cycle()
        self._check_optics()
        self._check_clock()
        return self

    def open(self) -> "Polarimeter":
        from malus.acquisition.polarimeter.opening import open_polarimeter

        return open_polarimeter(self)

    @property
    def exposure_us(self) -> float | None:
        return None if self.camera.exposure_us == "auto" else self.camera.exposure_us

    @property
    def shape(self) -> tuple[int, ...]:
        """Of B at one pixel: (na, ng), or (n,) for pairs or without a generator."""
        rows = self.analyser.count * (4 if self.sensor == "dofp" else 1)
        return (rows, self.generator.count) if self.generator and not self.paired else (rows,)

    def order(self) -> list[tuple[int, int]]:
        """The analyser's and the generator's state for each frame of a cycle."""
        analyser = range(self.analyser.count)
        if self.paired:
            return [(k, k) for k in analyser]
        return [(a, g) for g in range((self.generator or Arm()).count) for a in analyser]

    def cycle(self) -> list[State]:
        """The channels' values for each frame of a cycle."""
        generator = self.generator or Arm()
        return [{**generator.state(g), **self.analyser.state(a)} for a, g in self.order()]

    def schedule(self, clocked: Clocked) -> Schedule:
        [device] = self.devices.values()
        period_ms = clocked.period_ms
        return Schedule(self.cycle(), period_ms, device.settle_ms, clocked.pause * period_ms)

    def nominal(self) -> tuple[NDArray[Any], NDArray[Any] | None] | None:
        """A and W from the ideal optics, or None without any. W is None without a generator.

        A has three columns if no state of the analyser sees circular polarization.
        """
        if self.generator and not self.generator.optics:
            return None
        dofp = self.sensor == "dofp"
        pixels = elements.polarizer(ANGLES)[0].T if dofp else np.eye(4)[:1]
        A = np.einsum("pi,ijs->spj", pixels, self.analyser.mueller()).reshape(-1, 4)
        if np.allclose(A[:, 3], 0):
            A = A[:, :3]
        if not self.generator:
            return A, None
        W = 2 * self.generator.mueller()[:, 0]  # A polarizer halves the lamp; W's gauge is 1.
        return A, np.repeat(W, len(pixels), axis=1) if self.paired else W

    def _check_camera(self) -> None:
        camera, trigger = self.camera, self.camera.trigger.lower()
        if camera.fps or camera.exposure_us == "auto":
            raise ValueError("a polarimeter's camera can't have `fps` or `exposure_us: auto`")
        if isinstance(self.sequencing, Clocked) == (trigger in ("off", "software")):
            raise ValueError(
                "the camera's `trigger` is an input such as Line0 for clocked sequencing, and is "
                "left out for stepped"
            )
        if (stored := formats.parse(camera.pixel_format or "")) and stored.packing:
            raise ValueError(
                f"{stored.name} is packed. Choose a `pixel_format` that ends in a number."
            )
        if self.layout and self.sensor != "dofp":
            raise ValueError("`layout` is for `sensor: dofp`")

    def _check_channels(self) -> None:
        arms = [arm for arm in (self.generator, self.analyser) if arm]
        offered = Counter(name for device in self.devices.values() for name in device.channels)
        used = Counter(name for arm in arms for name in arm.states)
        for name in used.keys() - offered.keys():
            raise ValueError(f"`states`: {unknown('channel', name, offered)}")
        for name in offered:
            if (offered[name], used[name]) != (1, 1):
                raise ValueError(
                    f"the channel {name} must belong to one device, and be under the `states` "
                    "of one arm"
                )
        if sum(device.type == "prompt" for device in self.devices.values()) > 1:
            raise ValueError("give one prompt all the channels that are set by hand")

    def _check_cycle(self) -> None:
        if self.paired and not (self.generator and self.generator.count == self.analyser.count):
            raise ValueError("`paired` needs a generator and an analyser with as many states each")
        if (frames := np.prod(self.shape)) > MAX_FRAMES:
            raise ValueError(f"B would hold {frames} images: the limit is {MAX_FRAMES}")
        for state in self.cycle():
            for device in self.devices.values():
                device.check({name: state[name] for name in device.channels})

    def _check_optics(self) -> None:
        bare = self.sensor == "dofp" and not self.analyser.states
        described = bool(self.generator.optics) if self.generator else True
        if not bare and described != bool(self.analyser.optics):
            raise ValueError(
                "give `optics` for both the generator and the analyser, or for neither"
                if self.generator
                else "without a generator, the analyser needs its `optics`"
            )
        if (nominal := self.nominal()) is None:
            return
        A, W = nominal
        if W is None and A.shape[1] == 4:
            raise ValueError("without a generator, the analyser must see only linear polarization")
        systems = {"analyser's states": A}
        if W is not None:
            grid = systems | {"generator's states": W.T}
            systems = {"pairs of states": pair_system(A, W)} if self.paired else grid
        for what, system in systems.items():
            if np.isnan(left_inverse(system)).any():
                raise ValueError(
                    f"the {what} are too few or too alike to measure with. Check `optics`."
                )

    def _check_clock(self) -> None:
        if not isinstance(self.sequencing, Clocked):
            return
        if len(self.devices) > 1:
            raise ValueError("clocked sequencing needs one device that drives every channel")
        [(name, device)] = self.devices.items()
        try:
            device.check_schedule(self.schedule(self.sequencing))
        except ValueError as error:
            raise ValueError(f"device {name}: {error}") from None
        self.check_exposure(self.exposure_us)

    def check_exposure(self, exposure_us: float | None) -> None:
        """Refuse an exposure that would run on into the next state."""
        if not isinstance(self.sequencing, Clocked):
            return
        [device] = self.devices.values()
        if exposure_us is None:
            raise InputError("clocked sequencing needs the camera's `exposure_us`")
        if device.settle_ms + exposure_us / 1000 > self.sequencing.period_ms:
            raise InputError(
                f"{device.settle_ms:g} ms of settling and {exposure_us / 1000:g} ms of exposure "
                f"don't fit in `period_ms`, {self.sequencing.period_ms:g}"
            )
