"""What a config holds: a source, its processing, the outputs and the stream."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PrivateAttr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from malus.acquisition.files import FileSettings
from malus.acquisition.genicam.settings import CameraSettings
from malus.acquisition.polarimeter.settings import PolarimeterSettings
from malus.acquisition.simulated.dofp import SimulatedDofpSettings
from malus.acquisition.simulated.mueller import SimulatedMuellerSettings
from malus.errors import InputError, StreamError, unknown
from malus.optics.mosaic import DEFAULT_METHOD, VERSION_1_DEFAULT_METHOD, Layout, parse_layout
from malus.optics.outputs import COLOUR, MUELLER
from malus.pipeline.document import Document, Key
from malus.pipeline.flags import merge, validate
from malus.processing.averaging import MAX_BINNING
from malus.processing.dofp import METHOD_NAMES
from malus.processing.maps import dofp_outputs, mueller_outputs
from malus.processing.models import is_network
from malus.settings import ConfigPath, Settings
from malus.storage.inputs import ReadOptions
from malus.stream import endpoints
from malus.stream.subscriber import DEFAULT_ENDPOINT

MAX_AVERAGE = 100_000

Options = TypeVar("Options", bound=ReadOptions)

_ONLY_FOR = {
    "method": ("mosaic",),
    "layout": ("mosaic",),
    "colour": ("mosaic",),
    "white": ("mosaic",),
    "sensor": ("mosaic",),
    "calibration": ("intensities",),
    "binning": ("intensities", "analysed", "mueller"),
    "tolerance": ("intensities", "mueller"),
    "cloude_filter": ("intensities", "mueller"),
    "dark": ("mosaic", "intensities", "analysed"),
    "saturation": ("mosaic", "intensities", "analysed"),
}
_FRAMES = {
    "mosaic": "DoFP mosaics",
    "intensities": "a Mueller polarimeter's intensities",
    "analysed": "frames through a turning polarizer",
    "mueller": "Mueller matrices",
}


class SettingError(InputError):
    """A setting that doesn't fit the source. `Config.blaming` adds its file and line."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(f"{key[-1]}: {problem}")
        self.key, self.problem = key, problem


def _either(expected: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            # A check of our own, such as a path's, knows more than that the type was wrong.
            own = [each["ctx"]["error"] for each in error.errors() if each["type"] == "value_error"]
            problem = own[0] if own else f"should be {expected}, not {value!r:.60}"
            raise ValueError(problem) from None

    return WrapValidator(check)


def _method(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if value in METHOD_NAMES:
        return value
    if not is_network(value):
        raise ValueError(f"{unknown('method', value, METHOD_NAMES)}, or an .onnx file")
    return handler(Path(value))


def _names(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _levels(value: Any) -> Any:
    words = _names(value)
    return words[0] if isinstance(words, list) and len(words) == 1 else words


def _nan(value: Any) -> Any:
    """As Python, MATLAB and YAML each spell it."""
    return "nan" if str(value).lower() in ("nan", ".nan") else value


def _output(name: str) -> str:
    if name not in COLOUR | MUELLER:
        raise ValueError(unknown("output", name, COLOUR | MUELLER))
    return name


def _endpoint(text: str) -> str:
    try:
        endpoints.split(text)
    except StreamError as error:
        raise ValueError(str(error)) from None
    return text


Endpoint = Annotated[str, AfterValidator(_endpoint)]
OutputNames = Annotated[list[Annotated[str, AfterValidator(_output)]], BeforeValidator(_names)]
Device = Literal["auto", "cpu", "cuda"]


class TransformSettings(Settings):
    """The flip comes first."""

    flip: Annotated[
        Literal["left-right", "up-down"] | float | None,
        BeforeValidator(lambda value: None if value == "none" else value),
        _either("left-right, up-down, none or an angle"),
    ] = None
    rotate: float = 0.0
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    expand: bool = False


class ProcessingSettings(Settings):
    method: Annotated[ConfigPath | str, WrapValidator(_method)] = DEFAULT_METHOD
    layout: Annotated[Layout, BeforeValidator(parse_layout)] | None = None
    """At the sensor's top left corner. By default the camera maker's, else Sony's."""
    colour: Literal["RGGB", "GRBG", "GBRG", "BGGR", "mono"] | None = None
    """The Bayer order at the sensor's top left corner. By default the camera's, else mono."""
    white: Annotated[
        PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None,
        BeforeValidator(_levels),
        _either("a positive level, or three for red, green and blue"),
    ] = None
    """The intensity that is white in `rgb`. By default the saturation level."""
    sensor: ConfigPath | None = None
    calibration: ConfigPath | None = None
    dark: Annotated[
        float | ConfigPath | None, Field(union_mode="left_to_right"), _either("a level or a file")
    ] = None
    saturation: PositiveFloat | None = None
    min_signal: NonNegativeFloat | None = None
    """By default five times the dark noise where that is known, else 0."""
    average: Annotated[int, Field(ge=1, le=MAX_AVERAGE)] = 1
    binning: Annotated[int, Field(ge=1, le=MAX_BINNING)] = 1
    tolerance: NonNegativeFloat | None = None
    cloude_filter: bool = False
    transform: TransformSettings | None = None
    fill: Annotated[
        Literal["nan", "identity", "mirror"] | float,
        BeforeValidator(_nan),
        _either("a number, nan, identity or mirror"),
    ] = "nan"

    def check_kind(self, kind: str) -> None:
        """Refuse what would have no effect on this kind of frame."""
        defaults = ProcessingSettings(), ProcessingSettings(method=VERSION_1_DEFAULT_METHOD)
        for key, kinds in _ONLY_FOR.items():
            if kind not in kinds and all(getattr(self, key) != getattr(d, key) for d in defaults):
                raise SettingError(("processing", key), f"doesn't apply to {_FRAMES[kind]}")
        if self.fill in ("identity", "mirror") and self.transform is None:
            raise SettingError(("processing", "fill"), f"{self.fill} needs a transform")


class StreamSettings(Settings):
    endpoint: Endpoint = DEFAULT_ENDPOINT
    pub_endpoint: Endpoint | None = None
    allow_remote: bool = False
    control: bool = True
    """False refuses every control request, the owner's and those with a key too."""
    keys: ConfigPath | None = None
    """A directory from `malus keys`. Its keys let other users and other machines control."""
    control_endpoint: Endpoint | None = None
    wait_for_subscribers: NonNegativeInt = 0
    """How many have to connect before the first frame."""


class RecordingSettings(Settings):
    folder: ConfigPath = Field(default=Path("recordings"), validate_default=True)
    """For captures, and for recordings that are not given a name."""
    maps: OutputNames = Field(default_factory=list)
    """Outputs to store beside the raw frames."""


SourceSettings = Annotated[
    CameraSettings
    | PolarimeterSettings
    | FileSettings
    | SimulatedDofpSettings
    | SimulatedMuellerSettings,
    Field(discriminator="type"),
]


class Config(Settings):
    source: SourceSettings | None = None
    """`malus process` needs none."""
    processing: ProcessingSettings = ProcessingSettings()
    outputs: Annotated[OutputNames, Field(min_length=1)] | None = None
    device: Device = "auto"
    stream: StreamSettings = StreamSettings()
    recording: RecordingSettings = Field(default=cast(Any, {}), validate_default=True)
    """Validated, so that its default folder is beside the config."""
    _document: Document | None = PrivateAttr(None)
    _flagged: frozenset[str] = PrivateAttr(frozenset())

    def with_flags(self, **flags: Any) -> "Config":
        """With the values of command-line flags, in sections as in a file. None is not given."""
        given = self.model_dump(include=set(flags), exclude_unset=True)
        if "recording" in flags:  # Its default folder is beside the config.
            given["recording"] = self.recording.model_dump()
        flagged = merge(given, flags)
        checked = validate(Config, given)
        config = self.model_copy(update={name: getattr(checked, name) for name in flags})
        config._flagged = self._flagged | flagged
        return config

    def read_options(self, **flags: Any) -> ReadOptions:
        """How to read files: as the flags say, else as the file source does."""
        given = {}
        if isinstance(self.source, FileSettings):
            given = self.source.model_dump(
                include=set(ReadOptions.model_fields), exclude_unset=True
            )
        merge(given, flags)
        return self.as_calibrated(validate(ReadOptions, given))

    def as_calibrated(self, options: Options) -> Options:
        """With a calibration, files that don't say what they hold are intensities."""
        return options.assuming("intensities") if self.processing.calibration else options

    def check_for_files(self, *, have_dark: bool) -> None:
        """Files may or may not have the region and levels of the config's camera, so ask."""
        camera, settings = getattr(self.source, "camera", self.source), self.processing
        if not isinstance(camera, CameraSettings):
            return
        region = camera.region if camera is self.source else None
        corner = (region.x, region.y) if region else ()
        dark = have_dark or settings.dark is not None or settings.sensor
        lower = (camera.saturation or math.inf) < (settings.saturation or math.inf)
        coloured = settings.colour not in (None, "mono")
        for key, flag, in_doubt in (
            ("black_level", "dark", camera.black_level and not dark),
            ("saturation", "saturation", lower),
            ("region", "layout", any(n % 2 for n in corner) and not settings.sensor),
            ("region", "colour", any(n % 4 for n in corner) and coloured),
        ):
            if in_doubt and flag not in self._flagged:
                raise SettingError(
                    ("source", "camera", key),
                    f"is the camera's, and may not hold for files. Give the files' own --{flag}",
                )

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Give a SettingError the file and line of its key, if that is where it was set."""
        try:
            yield
        except SettingError as error:
            if self._document is None or error.key[-1] in self._flagged:
                raise
            raise self._document.error(error.key, error.problem) from error


def load_config(path: str | Path) -> Config:
    """Read and check a config, without touching any instrument."""
    document = Document(Path(path))
    config = document.parse(Config)
    config._document = document
    with config.blaming():
        _check_against_source(config)
    return config


def _check_against_source(config: Config) -> None:
    """As far as the source is known before it is opened. What files hold is not."""
    source, rows = config.source, 4
    if source is None or isinstance(source, FileSettings):
        return
    kind = "mosaic" if isinstance(source, CameraSettings | SimulatedDofpSettings) else "intensities"
    if isinstance(source, PolarimeterSettings):
        kind = kind if source.generator else "analysed"
        if nominal := source.nominal():
            rows = nominal[0].shape[1]
        elif source.sensor == "dofp" and not (source.analyser.states or source.analyser.optics):
            rows = 3
    if isinstance(source, CameraSettings) and source.trigger.lower() == "software":
        raise SettingError(("source", "trigger"), "only a polarimeter sends software triggers")
    config.processing.check_kind(kind)
    try:
        if kind == "intensities":
            mueller_outputs(config.outputs, rows=rows)
        else:
            dofp_outputs(config.outputs, colour=kind == "mosaic")  # A camera may be colour.
    except InputError as error:
        raise SettingError(("outputs",), str(error)) from error
