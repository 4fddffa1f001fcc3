"""Maps as an MP4 film, side by side with colour bars. It is for looking at, not for measuring."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from cmap import Colormap
from matplotlib.colors import to_rgb
from numpy.typing import NDArray

from malus.storage.sheet import (
    Panel,
    all_panels,
    grid_of,
    picture_of,
    scale_of,
    tile,
    unused_colour,
)
from malus.storage.style import AddFrame, MapStyle

# Lengths are in pixels of the film, and even, as its codec needs.
_SHORTEST_SIDE, _LONGEST_SIDE, _LONGEST_ROW = 320, 1280, 3840
_TITLE, _BAR, _FOOT = 28, 12, 44
_WHITE = (255, 255, 255)
_INCOMPLETE = "the film came out incomplete. Is the disk full?"


@contextmanager
def write_movie(
    path: Path, styles: Mapping[str, MapStyle], first: Mapping[str, NDArray[Any]], fps: float
) -> Iterator[AddFrame]:
    """A map with no fixed range keeps the range of its first frame."""
    models = all_panels(first, styles)
    rows, columns, places = grid_of(models)
    shape = models[0].values.shape[-2:]
    side = min(max(*shape, _SHORTEST_SIDE), _LONGEST_SIDE, _LONGEST_ROW // columns)
    height, width = (max(round(side * n / max(shape) / 2) * 2, 64) for n in shape)
    cell = _TITLE + height + _FOOT
    canvas = np.zeros((rows * cell, columns * width, 3), np.uint8)
    nan_colour = to_rgb(unused_colour([panel.style.colormap for panel in models]))
    painters = []
    for panel, (row, column) in zip(models, places, strict=True):
        area = canvas[row * cell :, column * width :][:cell, :width]
        painters.append(_Painter(panel, area, nan_colour))
    # MPEG-4 holds a rate as a fraction of 16-bit numbers.
    fps = min(round(fps), 1000) if fps > 60 else max(round(fps, 2), 0.01)
    film = cv2.VideoWriter(
        str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), fps, canvas.shape[1::-1]
    )
    if not film.isOpened():
        raise OSError("OpenCV can't encode MP4 here")
    added = 0

    def add(maps: Mapping[str, NDArray[Any]]) -> None:
        nonlocal added
        for painter, panel in zip(painters, all_panels(maps, styles), strict=True):
            painter.paint(panel)
        if film.write(canvas) is False:  # OpenCV 4 gives None, and is checked below.
            raise OSError(_INCOMPLETE)
        added += 1

    try:
        yield add
    finally:
        film.release()
    check = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
    found = check.get(cv2.CAP_PROP_FRAME_COUNT)
    check.release()
    if found != added:
        raise OSError(_INCOMPLETE)


class _Painter:
    def __init__(self, panel: Panel, area: NDArray[np.uint8], nan_colour: Any) -> None:
        style, self._picture = panel.style, area[_TITLE:-_FOOT]
        self._cyclic, (self._low, self._high) = style.cyclic, scale_of(panel)
        colours = Colormap(style.colormap)(np.linspace(0, 1, 254))[:, :3]
        table = np.vstack([colours, nan_colour, (0, 0, 0)])[:, ::-1]
        self._table = np.rint(255 * table).astype(np.uint8)
        width = area.shape[1]
        bar, self._nan_colour = area[-_FOOT + 4 :][:_BAR, 8:-8], nan_colour
        title = panel.title + (f" ({style.unit})" if style.unit else "")
        high, font = f"{self._high:.4g}", cv2.FONT_HERSHEY_SIMPLEX
        right = width - 8 - cv2.getTextSize(high, font, 0.5, 1)[0][0]
        labels = [(title, (8, _TITLE - 8))]
        if not style.picture:
            bar[:] = self._table[np.linspace(0, 253, width - 16).astype(int)]
            labels += [(f"{self._low:.4g}", (8, len(area) - 10)), (high, (right, len(area) - 10))]
        for text, place in labels:
            cv2.putText(area, text, place, font, 0.5, _WHITE, 1, cv2.LINE_AA)

    def paint(self, panel: Panel) -> None:
        size = self._picture.shape[0], self._picture.shape[1]
        if panel.style.picture:
            self._picture[:] = picture_of(panel, size, self._nan_colour)[..., ::-1]
            return
        values, gaps = tile(panel.values, size)
        share = (values - self._low) / (self._high - self._low)
        share = share % 1 if self._cyclic else share.clip(0, 1)
        codes = np.nan_to_num(share * 253 + 0.5, nan=254).astype(np.uint8)
        codes[gaps] = 255
        self._picture[:] = self._table.take(codes, 0)
