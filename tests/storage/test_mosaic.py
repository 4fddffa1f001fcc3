import cv2
import numpy as np
import pytest

from malus.acquisition.files import FileSettings
from malus.acquisition.simulated.dofp import SimulatedDofpSettings
from malus.errors import FileError
from malus.storage.images import read_image
from malus.storage.inputs import ReadOptions, open_inputs
from malus.storage.mosaic import check_raw

Y, X = np.indices((600, 800))
POLARIZERS = np.radians([[90, 45], [135, 0]])[Y % 2, X % 2]


def mosaic(s0=100, dolp=0.3, aop=0.1, noise=2):
    light = s0 * (1 + dolp * np.cos(2 * (aop - POLARIZERS)))
    return np.random.default_rng(0).normal(light, noise).round().astype(np.uint8)


def verdict(pixels):
    try:
        check_raw("a", pixels, first=True)
    except FileError as error:
        return "jpeg" if "was a JPEG" in str(error) else "resized"
    return "raw"


def jpeg(pixels, quality):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


def landscape(shape=X.shape):
    """Detail of every size, and most of it large, as in a photograph."""
    random = np.random.default_rng(1)
    layers = (random.normal(0, n**0.7, np.array(shape) // n + 1) for n in (2, 4, 8, 16, 32))
    return (100 + sum(cv2.resize(layer, shape[::-1]) * 2 for layer in layers)).clip(10, 180)


@pytest.mark.parametrize("scale", [0.7, 0.75, 0.9, 1.5, 2])
def test_a_resized_mosaic_is_refused_unless_the_user_insists(tmp_path, scale):
    cv2.imwrite(str(tmp_path / "a.png"), cv2.resize(mosaic(), None, fx=scale, fy=scale))
    with pytest.raises(FileError, match=r"a\.png: looks resized.*--kind mosaic"):
        open_inputs([tmp_path], ReadOptions())[0]
    assert open_inputs([tmp_path], ReadOptions(kind="mosaic"))[0].data.shape[0] == 600 * scale


@pytest.mark.parametrize("noise", [0, 2])
@pytest.mark.parametrize(
    "scene",
    [
        {},
        {"dolp": 0},
        {"aop": (X + Y) / 50},
        {"aop": (X + Y) / 10},
        {"aop": np.arctan2(Y - 300, X - 400)},
        {"s0": 100 + 30 * np.sin(X) + 30 * np.sin(Y)},
        {"s0": 100 + 30 * np.sin(X), "dolp": 0},
        {"s0": 50 + 100 * ((X // 20 + Y // 20) % 2), "dolp": 0},
        {"s0": (X + Y) % 200 + 20, "dolp": 0},
    ],
)
def test_raw_mosaics_pass(scene, noise):
    assert verdict(mosaic(**scene, noise=noise)) == "raw"


def test_plain_frames_of_any_size_and_type_pass(caplog):
    random = np.random.default_rng(0)
    for shape in [(2, 2), (3, 40), (32, 32), (33, 47), (256, 256), (512, 612)]:
        frames = [np.zeros(shape, "u1"), np.full(shape, 255, "u1"), np.full(shape, np.nan)]
        frames += [random.integers(0, top, shape).astype("u2") for top in (2, 256, 4096)]
        frames += [random.normal(50, noise, shape).round() for noise in (0.3, 0.6, 1, 5)]
        frames += [random.random(shape, "f4"), random.random(shape) * 1e150]
        assert {verdict(frame) for frame in frames} == {"raw"}, shape
    assert not caplog.messages


def test_charts_on_the_grid_of_jpeg_blocks_pass():
    random = np.random.default_rng(0)
    for side in (2, 4, 8, 16, 32):
        for noise in (0, 0.3, 0.5, 2):
            s0, aop = random.integers(1, 4, (2, 300, 400))[:, Y // side, X // side]
            assert verdict(mosaic(40 * s0, 0.8, aop, noise)[:200]) == "raw", (side, noise)


@pytest.mark.parametrize("quality", [30, 75, 100])
def test_a_jpeg_that_was_saved_again_is_refused(tmp_path, quality):
    raw = mosaic(landscape(), aop=X / 90)[:400, :400]
    lossy = jpeg(raw, quality)
    assert verdict(raw) == "raw"
    for copy in (lossy[3:, 6:], lossy[::-1], lossy * np.uint16(257), lossy / np.float32(255)):
        assert verdict(copy) == "jpeg"
    for name, pixels in (("a.png", raw), ("b.png", lossy)):
        cv2.imwrite(str(tmp_path / name), pixels)
    with pytest.raises(FileError, match=r"b\.png: was a JPEG once.*--kind mosaic"):
        list(open_inputs([tmp_path], ReadOptions()))


def test_a_halved_frame_is_refused_where_its_size_tells_and_else_noted(caplog):
    s0 = landscape((2048, 2448))
    light = s0 * np.tile([[0.8, 1.1], [0.9, 1.2]], (1024, 1224))
    raw = np.random.default_rng(0).normal(light, 2).round().astype(np.uint8)
    assert verdict(raw[:1024, :1224]) == "raw"
    assert verdict(raw[::2, ::2]) == verdict(cv2.resize(raw, (1224, 1024))) == "resized"
    assert not caplog.messages
    # An ideal sensor gives the same for unpolarized light.
    assert verdict(s0) == verdict(cv2.resize(raw[:800, :800], (400, 400))) == "raw"
    assert ["no trace of a sensor's polarizers" in line for line in caplog.messages] == [True] * 2


def test_a_simulation_of_unpolarized_light_is_told_how_to_go_on(tmp_path):
    np.save(path := tmp_path / "a.npy", landscape((512, 612)))
    with pytest.raises(FileError, match=r"unpolarized light looks the same.*`kind: mosaic`"):
        FileSettings(type="files", path=[path]).open().inputs[0]
    assert FileSettings(type="files", path=[path], kind="mosaic").open().info.shape == (512, 612)


@pytest.mark.parametrize("filters", [[[0.5, 1], [1, 0.6]], [[0.4, 0.7], [0.7, 1]]])
def test_a_colour_sensor_in_unpolarized_light_passes(filters, caplog):
    s0 = landscape() * np.array(filters)[Y // 2 % 2, X // 2 % 2]
    for frame in (s0, mosaic(s0, dolp=0)):
        assert verdict(frame) == verdict(frame[:512, :612]) == "raw"
    assert not caplog.messages


def test_a_halved_colour_mosaic_is_refused():
    filters = np.array([[0.5, 1], [1, 0.7]])[Y // 2 % 2, X // 2 % 2]
    raw = mosaic(landscape() * filters)
    for halved in (raw[::2, ::2], raw[2::2, ::2], cv2.resize(raw, (400, 300))):
        with pytest.raises(FileError, match="colour mosaic that was halved"):
            check_raw("a", halved, first=True)


@pytest.mark.parametrize("aop", np.radians([0, 22.5, 45, 157.5]))
def test_no_layout_or_overexposure_is_taken_for_bayer_filters(aop):
    for layout in ([[90, 45], [135, 0]], [[0, 90], [45, 135]], [[0, 45], [90, 135]]):
        light = landscape() * (1 + np.cos(2 * (aop - np.radians(layout)[Y % 2, X % 2])))
        for exposure in (0.6, 2):
            noisy = np.random.default_rng(0).normal(exposure * light, 2)
            assert verdict(noisy.clip(0, 255).astype("u1")) == "raw", (layout, exposure)


def test_a_polarizer_before_a_sensor_with_uneven_gains_passes():
    gains = np.array([[1, 1.05], [1.05, 1]])[Y % 2, X % 2]
    assert verdict(mosaic(landscape() * 0.6 * gains, dolp=0.95, aop=0)) == "raw"


def test_a_frame_that_was_shrunk_to_a_third_is_told_by_its_size():
    light = landscape((2048, 2448)) * np.tile([[0.8, 1.1], [0.9, 1.2]], (1024, 1224))
    raw = np.random.default_rng(0).normal(light, 2).round().astype(np.uint8)
    for third in (raw[1::3, 1::3], cv2.resize(raw, (816, 683), interpolation=cv2.INTER_AREA)):
        assert verdict(third) == "resized"
    for height, width in ((2047, 2447), (1023, 1223), (513, 613), (682, 816), (683, 901)):
        assert verdict(raw[:height, :width]) == "raw", (height, width)


def test_repeated_pixels_are_refused():
    assert verdict(mosaic(landscape()).repeat(2, 0).repeat(2, 1)) == "resized"


@pytest.mark.parametrize("colour", [None, "RGGB"])
@pytest.mark.parametrize("noise", [False, True])
def test_simulated_frames_pass(colour, noise, caplog):
    source = SimulatedDofpSettings(width=612, height=512, colour=colour, noise=noise).open()
    frame = np.empty(source.info.shape, source.info.dtype)
    for _ in ("its own scene", "an unpolarized lamp"):
        assert source.read(frame, 10)
        assert verdict(frame) == "raw"
        source.insert(np.eye(4) / 2)
    assert not caplog.messages


def test_real_mosaics(data, caplog):
    for path in sorted((data / "mosaics").glob("*.png")):
        pixels = read_image(path).pixels
        for part in (pixels, pixels[1:513, :612], pixels[-300:, -300:], pixels[200:264, 200:264]):
            assert verdict(part) == "raw", path
        assert not caplog.messages
        assert verdict(cv2.resize(pixels, None, fx=0.75, fy=0.75)) == "resized", path
        assert {verdict(jpeg(pixels, quality)) for quality in (20, 75, 100)} == {"jpeg"}, path
        for scale in (1 / 2, 1 / 3, 0.4, 0.6) if path.name.startswith("mono") else (1 / 2,):
            assert verdict(cv2.resize(pixels, None, fx=scale, fy=scale)) == "resized", path


def test_mosaics_sampled_from_real_scenes_pass(data):
    folders = sorted((data / "scenes" / "test").iterdir())
    for folder in folders:
        views = [cv2.imread(str(folder / f"{angle}.png"), 2) for angle in (90, 45, 135, 0)]
        y, x = np.indices(views[0].shape)
        assert verdict(np.choose(y % 2 * 2 + x % 2, views)) == "raw", folder
    assert folders
