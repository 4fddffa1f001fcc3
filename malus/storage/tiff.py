"""TIFF images and stacks, read a page at a time."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC

from malus.errors import FileError
from malus.storage.ome import own_maps
from malus.storage.pixels import ADVICE, to_grey
from malus.storage.stored import Key, StoredArray, check_pixels, in_one_piece, mapped

_LOSSLESS = {
    COMPRESSION[name]
    for name in ("NONE", "LZW", "PACKBITS", "DEFLATE", "ADOBE_DEFLATE", "LZMA", "ZSTD", "PNG")
}
_GREY = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.CFA}


def open_tiff(path: Path) -> list[StoredArray]:
    """The stack of pages or, in a file of maps that Malus wrote, each map."""
    # Left to itself, tifffile follows OME and Micro-Manager metadata into other files.
    with _strictly(), tifffile.TiffFile(path, is_ome=False, is_mmstack=False) as tiff:
        first = tiff.pages.first
        _check_page(path, first)
        count = len(tiff.pages)  # walks the whole chain, and so finds a cut
        size, dtype = (first.imagelength, first.imagewidth), np.dtype(first.dtype)
        if count > 1 and tiff.pages.get(1).aspage().is_shaped:
            # Pages that were appended one by one would each be a series, in quadratic time.
            tiff.is_shaped = False  # type: ignore[attr-defined]
        series = tiff.series[0]
        promised = (tiff.imagej_metadata or {}).get("images", 1)
        if series.kind != "imagej" and promised > count:  # Newer versions only warn of it.
            raise ValueError(f"it has {count} of its {promised} images")
        if _is_saved_array(series):
            fetch = in_one_piece(path, series.shape, dtype, lambda: tifffile.imread(path))
            return [StoredArray(path, series.shape, dtype, fetch)]
        axes = series.axes.partition("Y")[0].replace("S", "")
        stack = tuple(length for length in series.shape[: len(axes)] if length > 1)
        last_axes = "tyx" if axes == "T" and stack else "yx"
        if series.is_truncated and series.dataoffset and first.shape == size:
            # ImageJ lists only the first page of a stack that is over 4 GB.
            stored_type = dtype.newbyteorder(tiff.byteorder)
            fetch = mapped(path, series.dataoffset, stack + size, stored_type)
            return [StoredArray(path, stack + size, dtype, fetch, last_axes=last_axes)]
        if math.prod(stack) == count:
            pages = np.arange(count).reshape(stack)
        else:
            full = [i for i in range(count) if not tiff.pages.get(i).aspage().is_reduced]
            pages, last_axes = np.squeeze(full), "yx"

    def array(pages: NDArray[Any], variable: str | None, last_axes: str) -> StoredArray:
        def fetch(key: Key) -> NDArray[Any]:
            wanted = np.asarray(pages[key[: pages.ndim]])
            planes = _read_pages(path, tiff, wanted.ravel().tolist())
            within = (slice(None),) * wanted.ndim + key[pages.ndim :]
            return planes.reshape(wanted.shape + size)[within]

        return StoredArray(path, pages.shape + size, dtype, fetch, variable, last_axes)

    if not (maps := own_maps(first.description)):
        return [array(pages, None, last_axes)]
    counts = [math.prod(shape) for shape in maps.values()]
    parts = np.split(pages.reshape(-1, sum(counts)), np.cumsum(counts)[:-1], axis=1)
    return [
        array(part.reshape(-1, *shape), name, "tagyx" if len(shape) == 2 else "yx")
        for (name, shape), part in zip(maps.items(), parts, strict=True)
    ]


def _is_saved_array(series: tifffile.TiffPageSeries) -> bool:
    """Saving an array, tifffile takes an axis of 4 for RGBA, and (H, W, 16) for H narrow pages."""
    if series.kind != "shaped" or series.ndim < 3:
        return False
    if "S" in series.axes:
        return series.ndim > 3 and series.keyframe.samplesperpixel == 4
    return series.shape[-1] == 16 and min(series.shape[-3:-1]) > 16


def _read_pages(path: Path, tiff: tifffile.TiffFile, indices: list[int]) -> NDArray[Any]:
    # The same TiffFile is opened again because it knows where its pages are.
    tiff.filehandle.open()
    with _strictly(), tiff:
        first = tiff.pages.first
        planes = np.empty((len(indices), first.imagelength, first.imagewidth), first.dtype)
        for plane, index in zip(planes, indices, strict=True):
            page = tiff.pages.get(index).aspage()
            _check_page(path, page)
            if (page.shape, page.dtype) != (first.shape, first.dtype):
                raise FileError(
                    f"{path}: page {index} is {page.shape} {page.dtype}, but page 0 is "
                    f"{first.shape} {first.dtype}. Save a stack of equal images."
                )
            plane[...] = _decode(path, page)
    return planes


def _decode(path: Path, page: tifffile.TiffPage) -> NDArray[Any]:
    if 0 in page.databytecounts:
        raise ValueError("part of a page was never written")
    pixels = page.asarray()
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        # The standard has 16-bit entries, but some programs write 8-bit ones.
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return to_grey(path, palette[pixels])
    if "S" in page.axes:
        return to_grey(path, np.moveaxis(pixels, page.axes.index("S"), -1))
    return pixels


def _check_page(path: Path, page: tifffile.TiffPage) -> None:
    check_pixels(path, page.imagelength, page.imagewidth)
    check_pixels(path, page.tilelength * page.tiledepth, page.tilewidth)
    if page.compression not in _LOSSLESS:
        name = getattr(page.compression, "name", page.compression)
        raise FileError(f"{path}: has {name} compression, which may change raw values. {ADVICE}")
    grey = page.photometric in _GREY and page.samplesperpixel <= 2
    colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
    if not (grey or colour) or page.samplesperpixel > 4 or page.imagedepth > 1:
        name = getattr(page.photometric, "name", page.photometric)
        raise FileError(
            f"{path}: its pixels are {name} with {page.samplesperpixel} samples each. "
            "Save one grey image per page, with black as zero."
        )


@contextmanager
def _strictly() -> Iterator[None]:
    """tifffile logs damage and goes on with fewer pages. Raise it instead, and print nothing."""
    errors = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
    if errors:
        raise ValueError(errors[0])
