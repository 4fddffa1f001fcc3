"""A picture of one frame's maps, with colour bars and units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cmap import Colormap
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from malus.storage.style import MapStyle, element_name

# Lengths are in pixels of the sheet.
_DPI = 100
_SIDE = 520
_LEFT, _RIGHT, _ABOVE, _BELOW, _FOOTER = 30, 90, 36, 28, 30
_GAP = 4

_DIVERGING = "crameri:vik"
_NAN_COLOURS = ("magenta", "lime", "cyan", "red", "gray")


@dataclass(frozen=True)
class Panel:
    title: str
    values: NDArray[Any]
    """(rows, columns, H, W): one image, or a matrix of them on one scale.

    A picture has its three colours as columns.
    """
    style: MapStyle


def draw_sheet(maps: Mapping[str, NDArray[Any]], styles: Mapping[str, MapStyle]) -> Figure:
    panels = all_panels(maps, styles)
    size = panels[0].values.shape[-2:]
    height, width = (max(round(_SIDE * n / max(size)), _SIDE // 4) for n in size)
    cell_width, cell_height = _LEFT + width + _RIGHT, _ABOVE + height + _BELOW
    rows, columns, places = grid_of(panels)
    total = np.array([columns * cell_width, rows * cell_height + _FOOTER])
    figure = Figure(figsize=(total[0] / _DPI, total[1] / _DPI), dpi=_DPI)
    nan_colour = unused_colour([panel.style.colormap for panel in panels])
    for panel, (row, column) in zip(panels, places, strict=True):
        left = column * cell_width + _LEFT
        bottom = (rows - 1 - row) * cell_height + _BELOW + _FOOTER
        boxes = np.array([[left, bottom, width, height], [left + width + 10, bottom, 14, height]])
        axes, bar = (figure.add_axes(tuple(box / np.tile(total, 2))) for box in boxes)
        if panel.style.picture:
            axes.imshow(
                picture_of(panel, (height, width), nan_colour),
                interpolation="nearest",
                aspect="auto",
            )
            axes.set_title(_title(panel), parse_math=False)
            axes.set_axis_off()
            bar.remove()
        else:
            _draw(panel, axes, bar, (height, width), nan_colour)
    key = Patch(color=nan_colour, label=f"not measured (NaN); maps are {size[0]}x{size[1]} pixels")
    figure.legend(handles=[key], loc="lower left", frameon=False)
    return figure


def all_panels(maps: Mapping[str, NDArray[Any]], styles: Mapping[str, MapStyle]) -> list[Panel]:
    names = sorted(styles, key=lambda name: styles[name].picture)
    return [panel for name in names for panel in _panels_of(name, maps[name], styles[name])]


def grid_of(panels: list[Panel]) -> tuple[int, int, list[tuple[int, int]]]:
    """The rows, the columns, and each panel's place. Colours have a row each."""
    count, by_colour = len(panels), panels[0].style.coloured and len(panels) > 4
    rows = 3 if by_colour else math.isqrt(count)
    columns = math.ceil(count / rows)
    places = [(i % rows, i // rows) if by_colour else divmod(i, columns) for i in range(count)]
    return rows, columns, places


def picture_of(panel: Panel, size: tuple[int, int], nan_colour: Any) -> NDArray[np.uint8]:
    """(height, width, 3), in red, green and blue."""
    planes = [tile(panel.values[:, k : k + 1], size)[0] for k in range(3)]
    shown = np.stack(planes, axis=-1)
    shown[np.isnan(shown).any(-1)] = to_rgb(nan_colour)
    return np.asarray(np.rint(255 * shown.clip(0, 1)), np.uint8)


def _panels_of(name: str, values: NDArray[Any], style: MapStyle) -> list[Panel]:
    if style.picture:
        return [Panel(name, values[None], style)]
    if values.dtype == bool:
        style = MapStyle("", (0, 1), "gray", coloured=style.coloured)
    if style.coloured and not style.limits:  # On one scale, so that they can be compared.
        step = max(values.shape[-2:]) // 128 + 1
        style = replace(style, limits=_bulk(values[:, ::step, ::step]))
    if values.ndim < 4:
        indices = np.ndindex(values.shape[:-2])
        return [
            Panel(element_name(name, i, style.coloured), values[i][None, None], style)
            for i in indices
        ]
    reach = max(map(abs, style.limits or _bulk(values[0, 0])))
    colormap = style.colormap if Colormap(style.colormap).category == "diverging" else _DIVERGING
    return [Panel(name, values, replace(style, limits=(-reach, reach), colormap=colormap))]


def _draw(panel: Panel, axes: Any, bar: Any, size: tuple[int, int], nan_colour: str) -> None:
    values, style = panel.values, panel.style
    flag = values.dtype == bool
    shown, gaps = tile(values, size)
    low, high = scale_of(panel)
    colours = Colormap(style.colormap).to_mpl(2 if flag else 256).with_extremes(bad=nan_colour)
    if style.cyclic:
        shown = low + (shown - low) % (high - low)
    image = axes.imshow(
        shown,
        colours,
        vmin=low,
        vmax=high,
        interpolation="nearest",
        aspect="auto",
        alpha=1.0 - gaps,
    )
    axes.set_title(_title(panel), parse_math=False)
    rows, columns = values.shape[:2]
    if rows == 1:
        axes.set_axis_off()
    else:
        _number_elements(axes, rows, columns, size)
    below, above = bool((shown < low).any()), bool((shown > high).any())
    extend = ("neither", "min", "max", "both")[below + 2 * above]
    scale = axes.figure.colorbar(image, cax=bar, extend=extend, alpha=1)
    if flag:
        scale.set_ticks([0.25, 0.75], labels=["false", "true"])
    elif style.cyclic:
        scale.set_ticks(np.linspace(low, high, 5))


def _title(panel: Panel) -> str:
    # Single pixels can drop out of a smaller picture, so the title counts them all.
    flag = panel.values.dtype == bool
    share = np.mean(panel.values if flag else np.isnan(panel.values))
    note = f", {100 * share:.3g}% {'true' if flag else 'NaN'}" if flag or share else ""
    return panel.title + (f" ({panel.style.unit})" if panel.style.unit else "") + note


def _number_elements(axes: Any, rows: int, columns: int, size: tuple[int, int]) -> None:
    axes.set_yticks((np.arange(rows) + 0.5) * size[0] / rows, range(rows))
    axes.set_xticks((np.arange(columns) + 0.5) * size[1] / columns, range(columns))
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def tile(values: NDArray[Any], size: tuple[int, int]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The images side by side at `size`, and the gaps between them.

    Each pixel is picked, never averaged: the mean of 1 and 179 degrees is not 90.
    """

    def along(length: int, tiles: int, pixels: int) -> tuple[NDArray[Any], ...]:
        pitch = (length + _GAP) / tiles
        number, within = np.divmod(np.arange(length) + 0.5, pitch)
        pixel = (within / (pitch - _GAP) * pixels).astype(int)
        return number.astype(int), np.minimum(pixel, pixels - 1), pixel >= pixels

    row, y, between_rows = along(size[0], values.shape[0], values.shape[2])
    column, x, between_columns = along(size[1], values.shape[1], values.shape[3])
    shown = values[row[:, None], column, y[:, None], x].astype(np.float32)
    shown[np.isinf(shown)] = np.nan
    return shown, between_rows[:, None] | between_columns


def scale_of(panel: Panel) -> tuple[float, float]:
    if panel.style.limits:
        return panel.style.limits
    shown, gaps = tile(panel.values, (_SIDE, _SIDE))
    return _bulk(shown[~gaps])


def _bulk(values: NDArray[Any]) -> tuple[float, float]:
    """A range that a few hot pixels don't stretch."""
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, (0.5, 99.5)) if finite.size else (0, 0)
    return (float(low), float(high)) if low < high else (float(low) - 1, float(high) + 1)


def unused_colour(colormaps: list[str]) -> str:
    used = np.concatenate([Colormap(name).lut()[:, :3] for name in set(colormaps)])
    return max(_NAN_COLOURS, key=lambda name: np.linalg.norm(used - to_rgb(name), axis=1).min())
