"""The `source` section of a config for a camera. Importing it doesn't load harvesters."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from malus.settings import ConfigPath, Settings

if TYPE_CHECKING:
    from malus.acquisition.genicam.camera import Camera


def _one_message(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("should be a positive number of microseconds, or auto") from None


class Region(Settings):
    """A part of the sensor, in pixels from its top left corner."""

    x: NonNegativeInt = 0
    y: NonNegativeInt = 0
    width: PositiveInt
    height: PositiveInt


class CameraSettings(Settings):
    """A GenICam camera. Its format, region, exposure and gain stay as they are unless given."""

    type: Literal["camera"] = "camera"
    producer: ConfigPath | None = None
    """A GenTL producer (.cti). By default, all those on GENICAM_GENTL64_PATH."""
    serial: str | None = None
    model: str | None = None
    """Any part of the model's name."""
    pixel_format: str | None = None
    region: Region | None = None
    exposure_us: Annotated[PositiveFloat | Literal["auto"], WrapValidator(_one_message)] | None = (
        None
    )
    gain_db: float | None = None
    fps: PositiveFloat | None = None
    """By default, the camera's limit on the rate is switched off."""
    trigger: str = "off"
    """off, software, or the camera's name for an input, such as Line0."""
    black_level: NonNegativeFloat | None = None
    """The raw value without light. By default, the camera's own offset is set to 0."""
    saturation: PositiveFloat | None = None
    """The raw value from which pixels clip, for a camera that clips below full scale."""
    features: dict[str, str | bool | int | float] = Field(default_factory=dict)
    """Any other features by their GenICam names, set in this order."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.trigger.lower() != "off" and (self.fps or self.exposure_us == "auto"):
            raise ValueError("`fps` and `exposure_us: auto` can't be used with a trigger")
        if self.saturation and self.saturation <= (self.black_level or 0):
            raise ValueError("`saturation` must be above `black_level`")
        return self

    def open(self, *, mosaic: bool = True) -> "Camera":
        """Start the camera. `mosaic=False` is for an ordinary mono camera, which may bin."""
        from malus.acquisition.genicam.camera import Camera

        return Camera(self, mosaic=mosaic)
