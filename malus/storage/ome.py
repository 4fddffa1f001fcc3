"""Maps as OME-TIFF: one channel per map or matrix element, named with its unit."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from malus.storage.style import AddFrame, MapStyle, element_name

_CREATOR = "Malus"
_CHANNEL = re.compile(r"(?P<name>.*?)(\[(?P<index>[0-9,]+|[RGB])\])?( \(.*\))?")
_CLASSIC_TIFF_BYTES = 2**31  # some readers take its offsets as signed


@contextmanager
def write_ome(
    path: Path,
    styles: Mapping[str, MapStyle],
    first: Mapping[str, NDArray[Any]],
    frames: int | None,
) -> Iterator[AddFrame]:
    names = [
        element_name(name, index, style.coloured) + (f" ({style.unit})" if style.unit else "")
        for name, style in styles.items()
        for index in np.ndindex(first[name].shape[:-2])
    ]
    height, width = size = next(iter(first.values())).shape[-2:]
    pages = (frames or 1) * len(names)
    # Raw frames stay integers, whose type tells a reader where they clip.
    dtype = np.result_type(*first.values())
    dtype = dtype if dtype in (np.uint8, np.uint16) else np.dtype(np.float32)
    xml = tifffile.OmeXml(Creator=_CREATOR)
    xml.addimage(
        dtype,
        (frames or 1, len(names), *size),
        (pages, 1, 1, height, width, 1),
        axes="TCYX",
        Channel={"Name": names},
    )
    description = xml.tostring(declaration=True).encode()
    big = pages * (height * width * dtype.itemsize + 256) > _CLASSIC_TIFF_BYTES
    with tifffile.TiffWriter(path, bigtiff=big, ome=False) as tiff:

        def add(maps: Mapping[str, NDArray[Any]]) -> None:
            for name in styles:
                for plane in maps[name].reshape(-1, *size):
                    # Only the first page of a contiguous series takes the description.
                    tiff.write(
                        plane.astype(dtype, copy=False),
                        contiguous=True,
                        photometric="minisblack",
                        description=description,
                        metadata=None,
                    )

        yield add


def own_maps(description: str) -> dict[str, tuple[int, ...]]:
    """The matrix shape of each map, in the order of the channels, if Malus wrote this OME-XML."""
    if f'Creator="{_CREATOR}"' not in description:
        return {}
    shapes = {}
    for channel in ElementTree.fromstring(description).findall(".//{*}Channel"):
        if match := _CHANNEL.fullmatch(channel.attrib["Name"]):
            index = match["index"].split(",") if match["index"] else []
            shapes[match["name"]] = tuple(int(i) + 1 if i.isdigit() else 3 for i in index)
    return shapes
