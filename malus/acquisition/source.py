"""What the pipeline asks of anything that delivers raw frames."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class SourceInfo:
    """What stays the same for as long as a source is open."""

    name: str
    """For people, such as a camera's model and serial number."""
    shape: tuple[int, ...]
    """Of one raw frame: (H, W) for an image, (na, ng, H, W) or (n, H, W) for a polarimeter."""
    dtype: np.dtype[Any]
    live: bool = True
    """A live source loses frames when the pipeline is busy; any other waits for it."""
    details: Mapping[str, str | float | bool] = field(default_factory=dict)
    """Whatever else is worth showing in `malus info`."""
    packing: str | None = None
    """One of "10p", "12p", "14p", "10packed" or "12packed"; `shape` is then that of the bytes."""
    origin: tuple[int, int] = (0, 0)
    """The sensor's (row, column) of the frame's first pixel. Frames are never mirrored."""
    layout: tuple[tuple[int, int], tuple[int, int]] | None = None
    """The polarizers' angles at the sensor's (0, 0), if the maker says they are not Sony's."""
    colour: str | None = None
    """The Bayer order of a colour sensor, such as "RGGB"."""
    kind: Literal["mosaic", "intensities", "analysed", "mueller"] = "mosaic"
    """A DoFP camera's frame, a polarimeter's B, frames behind an analyser, or a Mueller image."""
    matrices: tuple[NDArray[Any], NDArray[Any] | None] | None = None
    """A and W, as far as the source knows them. A config's calibration replaces them.

    For "analysed" frames, A is (n, 3) and W is None.
    """
    calibrated: bool = False
    """Whether `matrices` were measured, rather than taken from nominal optics."""
    dark: NDArray[Any] | None = None
    """Dark frames that came with the data."""


@dataclass(frozen=True)
class Capture:
    """What is known about one raw frame."""

    frame_id: int
    """The source's own count, which rises through lost frames too."""
    arrival_ns: int = field(default_factory=time.time_ns)
    camera_timestamp_ns: int | None = None
    exposure_us: float | None = None
    gain_db: float | None = None
    saturation: float | None = None
    """The raw value from which a pixel is clipped, if the source knows it."""
    black_level: float | None = None
    """The raw value of a pixel without light, if the source knows it."""
    dark_noise: float | None = None
    """The standard deviation of such a pixel, if the source knows it."""
    trigger_count: int | None = None
    """The camera's count of the triggers that it got, ignored ones too. It may wrap or restart."""
    line_status: int | None = None
    """The levels of the camera's input and output lines at this frame, one bit a line."""


class Source(Protocol):
    """An open source. One thread reads it; `close` comes after the last read."""

    @property
    def info(self) -> SourceInfo: ...

    @property
    def lost(self) -> Mapping[str, int]:
        """The frames lost so far inside the source, by cause."""

    def read(self, into: NDArray[Any], timeout_s: float) -> Capture | None:
        """Fill `into` with the next frame, or return None after about `timeout_s` without one.

        Raises EOFError after the last frame. Waits without holding the GIL.
        """

    def close(self) -> None: ...
