"""What a pixel format's name says about its bytes. Codes can't tell: makers reuse each other's."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from malus.errors import DeviceError

# Sentech's names with X, Y or C after the colour are other layouts, and don't match.
_NAME = re.compile(
    r"(?P<before>Polarized?|Pol1)?(?P<filter>Mono|Bayer(?P<order>RG|GR|GB|BG))?(?P<after>Polarized)?"
    r"(?P<depth>8|16|1[024]p?|1[02]Packed)"
)
_BAYER = {"RG": "RGGB", "GR": "GRBG", "GB": "GBRG", "BG": "BGGR"}


@dataclass(frozen=True)
class PixelFormat:
    """A format with one value for each pixel of the sensor."""

    name: str
    bits: int
    packing: str | None
    colour: str | None
    polarized: bool
    """Whether the name says so. Many polarization cameras use plain names."""

    @property
    def stored_bits(self) -> int:
        if self.packing is None:
            return 8 * self.dtype.itemsize
        return 12 if self.packing.endswith("packed") else self.bits

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.packing or self.bits == 8 else np.uint16)

    def shape(self, height: int, width: int) -> tuple[int, int]:
        """Of the array that holds a frame."""
        group = 8 // math.gcd(8, self.stored_bits)
        if width % group:
            raise DeviceError(
                f"{self.name} packs pixels in groups of {group}, so rows can't be {width} wide. "
                f"Set a `region` whose width is a multiple of {group}."
            )
        return height, width * self.stored_bits // (8 * self.dtype.itemsize)

    def saturation(self, converter_bits: int | None) -> int:
        """The highest value. A converter with fewer bits fills the upper ones."""
        # No sensor here has 16 bits. Assuming too few gives up 0.1% of the range; too many would
        # let every clipped pixel pass.
        filled = min(self.bits, converter_bits or (10 if self.bits == 16 else self.bits))
        return (1 << self.bits) - (1 << (self.bits - filled))


def parse(name: str) -> PixelFormat | None:
    """None for any other kind of format, such as RGB, or angles that the camera has computed."""
    match = _NAME.fullmatch(name)
    if not match or not (match["before"] or match["filter"] or match["after"]):
        return None
    depth = match["depth"].lower()
    return PixelFormat(
        name=name,
        bits=int(depth[:2]),
        packing=None if depth.isdigit() else depth,
        colour=_BAYER.get(match["order"]),
        polarized=bool(match["before"] or match["after"]),
    )


def usable(offered: Iterable[str], mosaic: bool) -> list[PixelFormat]:
    """Those of a camera's formats that hold its sensor's own values, smallest first."""
    formats = [each for each in map(parse, offered) if each]
    if not mosaic:
        formats = [each for each in formats if not each.colour]
    elif len({each.colour for each in formats if each.colour}) == 1:
        # A colour sensor has one Bayer order, and its Mono formats are interpolated.
        formats = [each for each in formats if each.colour]
    formats = [each for each in formats if each.polarized] or formats
    return sorted(formats, key=lambda each: (bool(each.colour), each.stored_bits, -each.bits))


def require(name: str, formats: list[PixelFormat]) -> PixelFormat:
    """The format of that name among the `usable` ones."""
    for each in formats:
        if each.name == name:
            return each
    names = ", ".join(each.name for each in formats)
    advice = (
        f"Set `pixel_format` to one of: {names}" if formats else "The camera offers none that does."
    )
    raise DeviceError(f"pixel format {name} doesn't give this camera's raw pixels. {advice}")
