"""Telling a mosaic that was resized or compressed from a raw one. It would give wrong maps.

The polarizers repeat every 2 pixels, which puts a line at the end of the spectrum of the rows and
of the columns. Resizing moves that line. Halving removes it, and leaves a plain picture, which is
also what an ideal sensor makes of unpolarized light. Only the frame's size can tell those apart.
"""

import logging
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from malus.errors import FileError
from malus.storage.jpeg import was_jpeg
from malus.storage.pixels import ADVICE

log = logging.getLogger(__name__)

_SENSORS = ((2048, 2448), (2056, 2464), (3000, 4096), (3008, 4112))
"""Sony's, as cameras read them out."""
_SHORTEST_SIDE = 256
_BANDS = 4
_REACH = 32  # bins to either side that count as nearby
_STRONG, _ABSENT = 20, 6  # times the power of the spectrum nearby
_HARMONIC = 0.01  # resizing leaves lines this much weaker than the moved one
_FAINT = 0.03  # of the usual step from one pixel to the next
_MOVED_FROM, _IN_PLACE_FROM, _BAYER, _SAME = 0.1, 0.48, 0.25, 0.004  # cycles a pixel
_SMOOTHED = 0.6
_UNBALANCED = 0.02  # of a cell's sum; six real frames are at about 0.01
_CROP_SLACK = 0.04  # octaves
_DWARFS = 4  # times
_TILE, _TILES = 64, 10  # pixels a side, and tiles a side
_PATTERN, _DETAIL = 3, 3  # times the power of the spectrum at 0.31 to 0.42 cycles a pixel


def check_raw(name: str, pixels: NDArray[Any], *, first: bool) -> None:
    """Later frames have the size of the `first`, so only that is tried for a resize or a crop."""
    if was_jpeg(pixels, cropped=first):
        cause = "was a JPEG once: its pixels show that compression's 8x8 blocks"
    elif not (first and _can_be_judged(pixels, _SHORTEST_SIDE)):
        return
    elif _has_moved_pattern(pixels) or _has_repeated_pixels(pixels):
        cause = "looks resized: its pattern doesn't repeat every 2 pixels"
    elif _is_bayer_picture(pixels):
        cause = (
            "looks like a colour mosaic that was halved or binned, or an ordinary colour camera's "
            "frame: its 2x2 cells hold two equal greens, not four polarizers"
        )
    elif (sensor := _scaled_sensor(pixels.shape)) and _has_split_cells(pixels.shape, sensor):
        cause = (
            f"looks resized from {sensor[1]}x{sensor[0]} pixels: it has that sensor's proportions, "
            "and an odd side, which no camera gives"
        )
    elif not _is_plain_picture(pixels):
        return
    elif sensor:
        cause = (
            f"looks resized or binned from {sensor[1]}x{sensor[0]} pixels: it has that sensor's "
            "proportions, and no trace of its polarizers. A simulation of unpolarized light "
            "looks the same"
        )
    else:
        log.warning(
            "%s: shows no trace of a sensor's polarizers. Unless the light was wholly "
            "unpolarized, it is not a raw mosaic, and its maps mean nothing.",
            name,
        )
        return
    raise FileError(
        f"{name}: {cause}. {ADVICE} If it is raw, give --kind mosaic, or `kind: mosaic` under "
        "`source` in a config."
    )


def _can_be_judged(pixels: NDArray[Any], shortest_side: int) -> bool:
    if min(pixels.shape) < shortest_side or not np.isfinite(pixels).all():
        return False
    # A test chart has no noise to go by.
    return bool(np.mean(pixels[::7, 2:] == pixels[::7, :-2]) <= 0.8)


def _scaled_sensor(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The sensor whose proportions these are. Small frames have them too often by chance."""
    short, long = sorted(shape)
    if (short, long) in _SENSORS or 4 * long < _SENSORS[0][1]:
        return None
    return next((s for s in _SENSORS if abs(short - long * s[0] / s[1]) < 1), None)


def _has_split_cells(shape: tuple[int, ...], sensor: tuple[int, int]) -> bool:
    """Crops of about the whole, a half or a quarter are common. Resizing to those shows anyway."""
    halvings = float(np.log2(sensor[1] / max(shape)))
    return any(side % 2 for side in shape) and abs(halvings - round(halvings)) > _CROP_SLACK


def _is_bayer_picture(pixels: NDArray[Any]) -> bool:
    """Crossed polarizers add up to S0, so in any layout the diagonals' sums or differences agree.

    Under Bayer filters neither do: the greens are equal, and red and blue are not.
    """
    tiles = _tiles(pixels)
    tiles = tiles[tiles.max(axis=(1, 2)) < pixels.max()]  # Clipping upsets the sums.
    if len(tiles) < _TILES:
        return False
    taper = np.hanning(_TILE).reshape(-1, 2)
    cells = (tiles * np.outer(taper, taper)).reshape(len(tiles), *taper.shape, *taper.shape)
    (a, b), (c, d) = cells.sum(axis=(1, 3)).transpose(1, 2, 0)
    shares = np.abs([a + d - b - c, 2 * (a - d), 2 * (b - c)]) / (np.abs(a + b + c + d) + 1e-20)
    imbalance, *differences = _middle(shares)
    greens, others = sorted(differences)
    # A real sensor's imbalance grows with the light's polarization, but stays a small part of it.
    unbalanced = imbalance > max(_UNBALANCED, others / _DWARFS)
    return bool(unbalanced and min(imbalance, others) > _DWARFS * greens)


def _is_plain_picture(pixels: NDArray[Any]) -> bool:
    """It has a scene's detail, which noise and even light lack, and no polarizers' pattern."""
    pattern, detail = _pattern_and_detail(pixels)
    return pattern < _PATTERN and detail > _DETAIL


def _has_repeated_pixels(pixels: NDArray[Any]) -> bool:
    """Enlarging with no interpolation repeats rows and columns, and the pattern lies beneath."""
    rows, columns = (
        np.append(True, (lines[1:, ::16] != lines[:-1, ::16]).any(axis=1))
        for lines in (pixels, pixels.T)
    )
    # Clipped or black margins repeat too, but in one run.
    if min(np.count_nonzero(np.diff(new)) for new in (rows, columns)) < _TILE // 2:
        return False
    beneath = pixels[rows][:, columns]
    return _can_be_judged(beneath, _TILE) and _pattern_and_detail(beneath)[0] > _STRONG


def _pattern_and_detail(pixels: NDArray[Any]) -> tuple[float, float]:
    """The most power where a sensor's filters put it, and the least at 0.1 cycles a pixel.

    It comes from tiles, since polarization that turns across the frame cancels in the whole.
    """
    tiles = _tiles(pixels)
    tiles /= np.abs(tiles).max() or 1
    tiles -= tiles.mean(axis=(1, 2), keepdims=True)
    taper = np.hanning(_TILE)
    power = np.abs(np.fft.rfft(np.array([taper @ tiles, tiles @ taper]) * taper)) ** 2 + 1e-20
    # The typical tile, and the mean one, in which a single polarized object shows.
    spectra = np.array([np.exp(np.log(power).mean(axis=1)), power.mean(axis=1)])
    spectra /= _middle(spectra[..., 20:27])[..., None]
    colours = spectra[..., _TILE // 4] / spectra[..., _TILE // 4 - 3]
    pattern = max(spectra[..., 28:].max(), colours.max())
    return float(pattern), float(_middle(spectra[0, :, 4:9]).min())


def _tiles(pixels: NDArray[Any]) -> NDArray[np.float64]:
    """Squares from all over the frame, each starting at a cell's corner."""
    windows = sliding_window_view(pixels, (_TILE, _TILE))[::2, ::2]
    tops, lefts = (np.linspace(0, count - 1, _TILES).astype(int) for count in windows.shape[:2])
    return np.array(windows[tops[:, None], lefts].reshape(-1, _TILE, _TILE), float)


def _middle(values: NDArray[Any]) -> NDArray[Any]:
    """The median along the last axis. NumPy's own loads `numpy.ma`, which takes longer."""
    return np.sort(values)[..., values.shape[-1] // 2]


def _has_moved_pattern(pixels: NDArray[Any]) -> bool:
    expected = np.nan
    if sensor := _scaled_sensor(pixels.shape):
        cycles = sensor[1] / 2 / max(pixels.shape)
        expected = abs(cycles - round(cycles))
    across, down = _moved_lines(pixels, expected), _moved_lines(pixels.T, expected)
    both = across[(np.abs(across[:, None] - down) < _SAME).any(axis=1)]
    # Doubling puts the line where a colour sensor has one, so that takes a second sign.
    if not (abs(expected - _BAYER) < _SAME or _lacks_fine_noise(pixels)):
        both = both[np.abs(both - _BAYER) > 3 * _SAME]
    # A chequered scene gives a row of equal lines, which starts lower.
    return bool(both.size and both.min() > _MOVED_FROM)


def _lacks_fine_noise(pixels: NDArray[Any]) -> bool:
    """A sensor's noise differs between neighbours as much as between pixels further apart."""
    if pixels.dtype.kind == "f":  # They may never have had any.
        return False
    top, left = (length // 2 - _SHORTEST_SIDE // 2 for length in pixels.shape)
    middle = pixels[top : top + _SHORTEST_SIDE, left : left + _SHORTEST_SIDE].astype(float)
    plain = middle[4:] - middle[:-4]  # Without the pattern of either kind of sensor.
    near, far = (
        np.abs(plain[n:, n:] - plain[n:, :-n] - plain[:-n, n:] + plain[:-n, :-n]).mean()
        for n in (1, 2)
    )
    return bool(near < _SMOOTHED * far)


def _moved_lines(pixels: NDArray[Any], expected: float) -> NDArray[Any]:
    """The frequencies of the rows' strong lines, if none is where the polarizers put it.

    One at the `expected` frequency counts even so: resizing can fold a harmonic into that place.
    """
    # Averaging rows keeps the polarizers' stripes, and cancels most patterns of the scene.
    bands = np.array_split(pixels, _BANDS)
    slopes = np.diff([np.einsum("y,yx->x", np.hanning(len(band)), band) for band in bands])
    power = np.mean(np.abs(np.fft.rfft(slopes * np.hanning(slopes.shape[1]))) ** 2, axis=0)
    frequency = np.fft.rfftfreq(slopes.shape[1])
    nearby = _middle(sliding_window_view(np.pad(power, _REACH, "reflect"), 2 * _REACH + 1))
    strong = power > _STRONG * nearby
    # What averaging left of a chequered scene stands out too, where there is little noise.
    amplitude = np.sqrt(power) * 8 / (len(bands[0]) * slopes.shape[1])
    strong &= amplitude > _FAINT * np.diff(pixels[::31].astype(float)).std()
    in_place = power[(frequency > _IN_PLACE_FROM) & (power >= _ABSENT * nearby)]
    if in_place.size:
        foretold = (np.abs(frequency - expected) < _SAME) & (frequency < _IN_PLACE_FROM)
        strong &= foretold | (_HARMONIC * power > in_place.max())
        strong &= np.abs(frequency - _BAYER) > 3 * _SAME
    high = frequency > _MOVED_FROM
    strong &= high | (2 * power > power[strong & high].max(initial=0))
    return np.extract(strong, frequency)
