"""What reaches the screen, read back from its pixels."""

import numpy as np
import pytest
from cmap import Colormap
from PySide6.QtCore import QPoint, QPointF
from scipy import ndimage

import malus
from malus.viewer import legend
from tests.viewer.support import (
    choose,
    drag,
    hover,
    is_checked_grey,
    is_striped_red,
    panel,
    patch,
    press,
    rows,
    saved,
    screen,
    scroll,
    spot,
    type_in,
    until,
)  # fmt: skip

ANGLES = (0, 30, 60, 90, 120, 165)
SIZE = (400, 600)


def cell(number, margin=0):
    row, column = divmod(number, 3)
    x, y = 200 * column, 200 * row
    return x + margin, y + margin, x + 200 - margin, y + 200 - margin


def uniform(**values):
    return {name: np.full(SIZE, value, np.float32) for name, value in values.items()}


@pytest.fixture
def polarizers(tmp_path):
    """Six polarizers, through Malus's law and Sony's cell."""
    angles = np.kron(np.reshape(ANGLES, (2, 3)), np.ones((200, 200)))
    analysers = np.tile([[90, 45], [135, 0]], (200, 300))
    return saved(tmp_path, **malus.demosaic(100 * np.cos(np.radians(angles - analysers)) ** 2))


def hue_of(colours):
    return colours / colours.max(-1, keepdims=True)


def apart(a, b):
    return abs((a - b + 90) % 180 - 90)


def test_ticks_lie_along_the_known_angles(view, polarizers):
    window = view(polarizers)
    window.board.arrange(["s0"])
    for number, angle in enumerate(ANGLES):
        pixels = patch(window, "s0", *cell(number, 10))
        labels, count = ndimage.label(pixels[..., 0] - pixels[..., 2] > 60, np.ones((3, 3)))
        assert count > 50
        spread = np.zeros((2, 2))
        for tick in range(1, count + 1):
            down, right = np.nonzero(labels == tick)
            spread += np.cov(right, -down, ddof=0) if len(down) > 8 else 0
        x, y = np.linalg.eigh(spread)[1][:, 1]
        assert apart(np.degrees(np.arctan2(y, x)), angle) < 3
    press(window, "T")
    assert np.ptp(patch(window, "s0", *cell(0, 10)), axis=2).max() == 0


@pytest.mark.parametrize("key", ["aop", "composite"])
def test_the_wheel_has_each_angle_s_colour_in_that_direction(view, polarizers, key):
    window = view(polarizers)
    legend, pixels = panel(window, key).legend, screen(window)
    centre = QPointF(legend.mapTo(window, QPoint())) + legend.wheel.center()
    round_it = np.arange(360)
    rim = (0.9 * legend.wheel.width() / 2) * np.exp(1j * np.radians(round_it))
    wheel = pixels[(centre.y() - rim.imag).astype(int), (centre.x() + rim.real).astype(int)]
    for number, angle in enumerate(ANGLES):
        colour = np.median(patch(window, key, *cell(number, 60)), axis=(0, 1))
        distance = np.linalg.norm(hue_of(wheel) - hue_of(colour), axis=1)
        for half in np.split(distance, 2):
            assert apart(half.argmin(), angle) <= 4


def test_a_smaller_picture_never_averages_angles(view, tmp_path):
    maps = {"aop": np.random.default_rng(0).choice(np.float32([1, 179]), (2000, 3000))}
    pixels = patch(view(saved(tmp_path, **maps)), "aop", 50, 50, 1400, 900)
    truth = 255 * Colormap("colorcet:CET_C6")(np.array([1.5, 179.5]) / 180)[:, :3]
    colours = np.unique(pixels.reshape(-1, 3), axis=0)
    assert len(colours) == 2
    assert np.abs(colours[:, None] - truth).max(2).min(1).max() <= 3


def test_weak_angles_fade_and_have_no_ticks(view, tmp_path):
    maps = uniform(s0=100, dolp=0.5, aop=-90)
    maps["dolp"][:, :200] = 0.01
    window = view(saved(tmp_path, **maps))
    assert patch(window, "aop", *cell(0, 20)).max() < 45
    cyan = 255 * Colormap("colorcet:CET_C6")([0.5])[0, :3]
    assert np.abs(patch(window, "aop", *cell(2, 20)) - cyan).max() <= 5
    assert (
        np.ptp(patch(window, "s0", *cell(0, 20))) == 0 < np.ptp(patch(window, "s0", *cell(2, 20)))
    )
    drag(panel(window, "aop").canvas, spot(panel(window, "aop"), 300, 200))
    type_in(window.levels.fade, "0.005")
    assert np.abs(patch(window, "aop", *cell(0, 20)) - cyan).max() <= 5


def test_a_half_wave_plate_s_axis_fades(view, tmp_path):
    maps = uniform(linear_retardance=90, fast_axis=90)
    maps["linear_retardance"][:, :200] = 179.5
    window = view(saved(tmp_path, **maps))
    assert patch(window, "fast_axis", *cell(0, 20)).max() < 45
    assert patch(window, "fast_axis", *cell(2, 20)).max() > 200


def test_saturated_and_undefined_pixels_are_marked(view, tmp_path):
    mosaic = np.tile(np.uint8([[50, 100], [100, 150]]), (200, 300))
    mosaic[:200, :200], mosaic[:200, 400:] = 255, 0
    window = view(saved(tmp_path, **malus.demosaic(mosaic, ("s0", "dolp", "aop", "saturated"))))
    for key in ("s0", "dolp", "aop", "composite"):
        assert is_striped_red(patch(window, key, *cell(0, 20)))
        assert is_checked_grey(patch(window, key, *cell(2, 20))) == (key != "s0")
    assert "NaN" in panel(window, "dolp").note.text()


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, -3e38, 1e-42, 0])
def test_any_float_can_be_shown(view, tmp_path, value):
    maps = uniform(s0=value, s1=value, dolp=value, aop=value)
    window = view(saved(tmp_path, **maps))
    window.board.add_panel()
    press(window, "N")
    until(lambda: "aop" in rows(window.regions.table))
    assert is_checked_grey(patch(window, "dolp", *cell(0, 20))) == (not np.isfinite(value))


def test_the_matrix_is_a_grid_on_one_diverging_scale(view, tmp_path):
    matrix = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
    window = view(saved(tmp_path, mueller_normalized=np.tile(matrix[..., None, None], (60, 80))))
    pixels, shown = screen(window), panel(window, "mueller_normalized")
    places = [shown.canvas.mapTo(window, spot(shown, 60, 50, tile)) for tile in range(16)]
    in_reading_order = sorted((at.y(), at.x()) for at in places)
    assert len({y for y, _ in in_reading_order}) == 4
    truth = 255 * Colormap("crameri:vik")((matrix.ravel() + 1) / 2)[:, :3]
    assert np.abs(np.array([pixels[at] for at in in_reading_order]) - truth).max() <= 4
    type_in(window.levels.high, "0.2")
    assert shown.look.levels == (-0.2, 0.2)


def test_levels_set_the_greys_until_they_are_automatic_again(view, tmp_path):
    window = view(saved(tmp_path, **uniform(s0=100)))
    assert patch(window, "s0", *cell(0, 20)).min() == 255
    type_in(window.levels.high, "250")
    type_in(window.levels.low, "50")
    assert np.abs(patch(window, "s0", *cell(0, 20)) - 64).max() <= 1
    type_in(window.levels.low, "900")
    assert panel(window, "s0").look.levels == (50, 250)
    window.levels.range.setRegion((0, 200))
    assert np.abs(patch(window, "s0", *cell(0, 20)) - 128).max() <= 1
    assert not window.levels.automatic.isChecked()
    press(window, "A")
    assert patch(window, "s0", *cell(0, 20)).min() == 255


def test_zoom_and_pan_are_linked_and_the_probe_reads_the_pixel_that_is_drawn(view, tmp_path):
    maps = uniform(s0=0, dolp=0.25, aop=10)
    maps["s0"][:] = np.arange(600) + 1000 * np.arange(400)[:, None]
    maps["dolp"][123, 456] = 1
    window = view(saved(tmp_path, **maps))
    first, second = window.board.panels[:2]
    for _ in range(6):
        scroll(first.canvas, spot(first, 456.5, 123.5), 2)
    before = spot(second, 456, 123)
    drag(first.canvas, start := spot(first, 456, 123), start + QPoint(-40, 20))
    assert (spot(second, 456, 123) - before - QPoint(-40, 20)).manhattanLength() <= 2
    assert spot(second, 457, 123).x() - spot(second, 456, 123).x() > 10
    assert len({spot(each, 456, 123).toTuple() for each in window.board.panels}) == 1
    panel(window, "dolp").look.set_levels(0, 1)
    assert (patch(window, "dolp", 456.15, 123.15, 456.9, 123.9)[..., 0] > 240).all()
    assert (patch(window, "dolp", 457.15, 123.15, 457.9, 123.9)[..., 0] < 100).all()
    hover(second.canvas, spot(second, 456.8, 123.8))
    assert rows(window.probe.table) == {"s0": ["123456.0"], "dolp": ["1.0000"], "aop": ["10.00°"]}
    drag(first.canvas, spot(first, 455.5, 122.5))
    hover(second.canvas, spot(second, 457.5, 124.5))
    assert window.probe.heading.text() == "Pixel: x 455, y 122, pinned"
    for _ in range(60):
        press(window, "+")
    assert window.board.visible.height() >= 4
    press(window, "0")
    assert all(each.tiles[0].viewRect().contains(599.9, 399.9) for each in window.board.panels)


def test_panels_are_changed_added_removed_and_enlarged(view, polarizers):
    window = view(polarizers)
    assert window.board.keys == ["s0", "dolp", "aop", "composite"]
    choose(window, "dolp", "AoP")
    press(window, "Ctrl+N")
    assert window.board.keys == ["s0", "aop", "aop", "composite", "dolp"]
    press(window, "E")
    assert window.board.keys == ["dolp"]
    press(window, "E", "Ctrl+W")
    assert window.board.keys == ["s0", "aop", "aop", "composite"]
    press(window, "2")
    assert window.board.keys == ["composite"]


def test_faint_values_keep_their_digits(view, tmp_path):
    window = view(saved(tmp_path, **uniform(s0=2.875e-6, s1=np.inf, s2=-3e38)))
    assert rows(window.probe.table) == {"s0": ["2.875e-06"], "s1": ["inf"], "s2": ["-3e+38"]}
    assert window.levels.high.value() == 3e-6


@pytest.mark.parametrize("levels", [(0, 50_000), (46_000, 46_010), (0.9990, 0.9995)])
def test_a_colour_bar_s_labels_are_the_values_that_they_mark(levels):
    marks = legend._marks(*levels, 400, False)
    assert len(marks) > 4
    for value, text in marks.items():
        assert "e" not in text
        assert float(text) == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize("zoom", [0.5, 1, 3.3, 20])
def test_the_probe_reads_the_grey_under_the_pointer_at_any_zoom(view, tmp_path, zoom):
    random = np.random.default_rng(0)
    window = view(saved(tmp_path, s0=random.integers(0, 256, (1201, 1607)).astype(np.float32)))
    shown = panel(window, "s0")
    shown.look.set_levels(0, 256)
    window.board.zoom(zoom)
    window.board.pixel = None  # Its marker would be in the way.
    pixels = screen(window)
    for offset in random.integers(-100, 100, (15, 2)).tolist():
        hover(shown.canvas, at := shown.canvas.rect().center() + QPoint(*offset))
        x, y = shown.canvas.mapTo(window, at).toTuple()
        assert float(rows(window.probe.table)["s0"][0]) == pytest.approx(pixels[y, x, 0], abs=1)
