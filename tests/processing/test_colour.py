import itertools

import cv2
import numpy as np
import pytest

import malus
from malus.optics.colour import ORDERS
from malus.optics.outputs import COLOUR
from malus.processing.colour_detection import looks_coloured
from tests.processing.test_dofp import pack
from tests.support import colour as oracle
from tests.support.oracle import SONY, assert_maps_close, wrapped

CHANNELS = ("i0", "i45", "i90", "i135")
METHODS = ("ratio", "difference", "bilinear", "bicubic", "superpixel")
S0, DOLP, AOP = np.array([[900.0, 3000, 150], [0.3, 0.05, 0.9], [10, 100, 170]])[..., None, None]
OTHER_LAYOUT = ((0, 135), (45, 90))


def noise(seed, shape, dtype=np.uint16):
    return np.random.default_rng(seed).integers(1000, 4000, shape).astype(dtype)


def uniform(shape):
    return oracle.uniform(shape, S0.ravel(), DOLP.ravel(), AOP.ravel())


def assert_uniform(maps, aop=AOP, fraction=1e-5):
    assert np.abs(maps["s0"] / S0 - 1).max() < fraction
    assert np.abs(maps["dolp"] - DOLP).max() < fraction
    assert np.abs(wrapped(maps["aop"] - aop)).max() < 600 * fraction


@pytest.mark.parametrize(
    ("method", "tolerance"), [("ratio", {"full_scale": 4095}), ("difference", {"fraction": 2e-3})]
)
def test_every_output_matches_the_oracle_to_the_last_pixel(backend, method, tolerance):
    several_tiles = (270, 531) if backend.device == "cpu" else (26, 70)
    for shape in ((4, 4), (5, 7), (9, 17), (23, 35), several_tiles):
        mosaic = noise(shape[1], shape)
        maps = backend(malus.demosaic, mosaic, list(COLOUR), method, colour="GRBG", saturation=4095)
        expected = oracle.maps(oracle.channels(mosaic, method, "GRBG"))
        assert all(values.shape == (3, *shape) for values in maps.values())
        assert not maps.pop("saturated").any()
        assert np.abs(maps.pop("rgb") - oracle.srgb(expected["s0"] / 2 / 4095)).max() < 2e-5
        assert np.abs(maps["dolp"] - expected["dolp"]).max() < 1e-6
        assert_maps_close(maps, expected, where=expected["dolp"] > 1e-3, **tolerance)


@pytest.mark.parametrize("method", ["difference", "bilinear", "superpixel"])
def test_other_methods_match_the_oracle(backend, method):
    mosaic = noise(1, (22, 71))
    maps = backend(malus.demosaic, mosaic, CHANNELS, method, colour="BGGR", layout=OTHER_LAYOUT)
    expected = oracle.channels(mosaic, method, "BGGR", OTHER_LAYOUT)
    np.testing.assert_allclose(
        list(maps.values()), expected, rtol=1e-6, atol=1e-3 * (method == "difference")
    )


@pytest.mark.parametrize("order", ORDERS)
def test_ratio_matches_the_oracle_and_keeps_every_sample_in_any_order(order):
    mosaic = noise(9, (22, 39), np.float32) - 1300
    maps = malus.demosaic(mosaic, CHANNELS, colour=order, layout=OTHER_LAYOUT)
    found = np.array(list(maps.values()))
    np.testing.assert_allclose(
        found, oracle.channels(mosaic, "ratio", order, OTHER_LAYOUT), atol=0.01
    )
    np.testing.assert_allclose(oracle.sample(found, order, OTHER_LAYOUT), mosaic, atol=0.01)


def test_bicubic_matches_the_oracle():
    mosaic = noise(2, (21, 38))
    maps = malus.demosaic(mosaic, CHANNELS, "bicubic", colour="RGGB")
    np.testing.assert_allclose(list(maps.values()), oracle.channels(mosaic, "bicubic"), atol=2e-3)


@pytest.mark.parametrize(
    ("order", "method", "layout"),
    list(zip(itertools.cycle(ORDERS), METHODS, itertools.cycle([SONY, OTHER_LAYOUT]))),
)
def test_a_uniform_scene_is_exact_at_any_size(order, method, layout):
    for shape in itertools.product((8, 9, 10, 11), (64, 65, 66, 67, 259)):
        mosaic = oracle.sample(uniform(shape), order, layout)
        maps = malus.demosaic(mosaic, ("s0", "dolp", "aop"), method, colour=order, layout=layout)
        assert_uniform(maps)


def test_unpolarized_colours_have_no_angle_and_dark_ones_no_polarization():
    mosaic = oracle.sample(oracle.uniform((16, 20), [130_000, 14, 602], 0, 0)).astype(np.uint16)
    maps = malus.demosaic(mosaic, colour="RGGB", dark=1, min_signal=20)
    assert np.isnan(maps["aop"]).all()
    np.testing.assert_equal(maps["dolp"][:, 0, -1], [0, np.nan, 0])
    filled = malus.demosaic(mosaic, colour="RGGB", dark=1, min_signal=20, fill=-1)
    np.testing.assert_equal(filled["dolp"], np.nan_to_num(maps["dolp"], nan=-1))


@pytest.mark.parametrize("method", METHODS)
def test_saturated_marks_what_a_clipped_pixel_goes_into(method):
    mosaic, count = noise(3, (40, 68)), np.zeros(1, np.int32)
    for place in ((20, 20), (38, 41), (1, 66)):
        mosaic[place] = 4095
    names = (*CHANNELS, "dolp", "saturated")
    maps = malus.demosaic(mosaic, names, method, colour="RGGB", saturation=4095, count=count)
    changed = np.abs(oracle.channels(mosaic == 4095, method)).max(0) > 1e-12
    if method in ("ratio", "difference"):  # A guide carries every pixel into all colours.
        changed = cv2.dilate((mosaic == 4095).astype("u1"), np.ones((15, 15), "u1")) > changed * 0
        before, after = (oracle.channels(m, method) for m in (mosaic, mosaic % 4095))
        assert not np.abs(after - before).max(0)[~changed].any()
    np.testing.assert_equal(maps["saturated"], changed)
    np.testing.assert_equal(np.isnan(maps["dolp"]), changed)
    assert np.isfinite([maps[name] for name in CHANNELS]).all()
    assert count[0] == changed.any(0).sum()


def test_nan_spreads_no_further_than_the_filter():
    mosaic = noise(4, (40, 64), np.float64)
    mosaic[20, 30] = np.inf
    s0 = malus.demosaic(mosaic, colour="RGGB")["s0"]
    assert np.isnan(s0[:, 20, 30]).all()
    s0[:, 13:28, 23:38] = 0
    assert np.isfinite(s0).all()


@pytest.mark.parametrize(
    ("packing", "method"),
    [("12p", "ratio"), *((p, "superpixel") for p in ("10p", "12p", "12packed"))],
)
def test_packed_rows_give_the_bits_of_unpacked_ones(packing, method):
    full = 2 ** int(packing[:2]) - 1
    for width in (8, 68 if packing == "10p" else 70):
        values = np.random.default_rng(width).integers(0, full, (13, width), np.uint16)
        values[5, 2] = full
        expected = malus.demosaic(values, "s1", method, colour="RGGB", saturation=full)
        maps = malus.demosaic(pack(values, packing), "s1", method, colour="RGGB", packing=packing)
        np.testing.assert_equal(maps, expected)


def test_dark_frames_strides_and_out():
    mosaic, dark = noise(5, (18, 33)), noise(6, (18, 33)) // 10
    expected = malus.demosaic(mosaic - dark, "s1", colour="RGGB")["s1"]
    out = {"s1": np.moveaxis(np.empty((18, 33, 3), np.float32), -1, 0)}
    assert malus.demosaic(np.asfortranarray(mosaic), out=out, colour="RGGB", dark=dark) is out
    np.testing.assert_equal(out["s1"], expected)


def test_white_sets_the_balance_of_the_picture():
    mosaic = oracle.sample(uniform((8, 64)))
    balanced = malus.demosaic(mosaic, colour="RGGB", white=S0.ravel())["rgb"]
    assert np.abs(balanced - oracle.srgb(0.5)).max() < 2e-5
    assert (
        np.abs(
            malus.demosaic(mosaic, colour="RGGB", white=1e5)["rgb"] - oracle.srgb(S0 / 2e5)
        ).max()
        < 2e-5
    )
    assert malus.demosaic(mosaic, colour="RGGB")["rgb"].min() > 0.9999


@pytest.mark.parametrize("method", ["ratio", "superpixel"])
def test_a_sensor_calibration_makes_an_imperfect_sensor_ideal(method):
    shape, random = (22, 66), np.random.default_rng(7)
    colours, angles = oracle.filters(shape)
    offset, gain, diattenuation = (
        random.uniform(*ends, shape) for ends in ((5, 9), (0.9, 1.1), (0.8, 1))
    )
    angle = 45 * angles + random.uniform(-4, 4, shape)
    s0, dolp, aop = (values.ravel()[colours] for values in (S0, DOLP, AOP))
    light = s0 / 2 * (1 + diattenuation * dolp * np.cos(2 * np.radians(angle - aop)))
    sensor = malus.SensorCalibration(offset, gain, diattenuation, angle)
    names = ("s0", "dolp", "aop")
    maps = malus.demosaic(offset + gain * light, names, method, colour="RGGB", sensor=sensor)
    assert_uniform(maps, fraction=2e-3)
    with pytest.raises(malus.MalusError, match="even height"):
        malus.demosaic(light[:21], colour="RGGB", sensor=sensor.cropped(0, 0, 21, 66))


def test_turning_and_flipping_move_each_colour_and_its_polarization():
    maps = malus.demosaic(oracle.sample(uniform((24, 64))), colour="RGGB", white=2000)
    turned = malus.rotate(maps, 30)
    assert_uniform({k: v[:, 10:14, 28:36] for k, v in turned.items()}, AOP + 30)
    np.testing.assert_allclose(turned["rgb"][:, 12, 32], maps["rgb"][:, 12, 32], atol=1e-6)
    assert all(np.isnan(values[:, 0, 0]).all() for values in turned.values())

    maps = malus.demosaic(noise(8, (24, 64)), colour="RGGB")
    expected = {name: values[..., ::-1].copy() for name, values in maps.items()}
    expected["aop"] = 180 - expected["aop"]
    assert malus.flip(maps, "left-right", out=maps) is maps
    assert_maps_close(maps, expected, fraction=1e-3)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"colour": "RGBG"}, "RGGB"),
        ({"colour": True}, "RGGB"),
        ({"outputs": "rgb"}, "needs a colour sensor"),
        ({"white": 1}, "needs a colour sensor"),
        ({"colour": "RGGB", "white": (1, 2)}, "three"),
        ({"colour": "RGGB", "white": 0}, "positive"),
        ({"colour": "RGGB", "mosaic": np.ones((3, 8))}, "4x4"),
    ],
)
def test_mistakes_are_refused(keywords, words):
    with pytest.raises(malus.MalusError, match=words):
        malus.demosaic(**{"mosaic": np.ones((8, 8))} | keywords)


def test_a_colour_mosaic_is_not_taken_for_mono(backend):
    mosaic = oracle.sample(uniform((40, 48))).astype(np.uint16)
    for frame, packing in ((mosaic, None), (mosaic[1:, 3:], None), (pack(mosaic, "12p"), "12p")):
        with pytest.raises(malus.MalusError, match='colour="RGGB"'):
            backend(malus.demosaic, frame, packing=packing)
    assert backend(malus.demosaic, mosaic, colour="mono")["s0"].shape == (40, 48)


def test_mono_patterns_raise_no_alarm():
    y, x = np.indices((64, 64))
    scenes = [x // 2 % 2, y // 2 % 2, x + y, (x + y) % 2, 100 + (x // 2 + y // 2) % 2, 0 * x]
    scenes += [noise(seed, (64, 64)) % 3 for seed in range(200)]
    assert not any(map(looks_coloured, scenes))


def test_real_mosaics_are_told_apart(data):
    for path in sorted((data / "mosaics").glob("*.png")):
        mosaic = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        assert looks_coloured(mosaic) == path.name.startswith("colour"), path
    for path in sorted((data / "scenes" / "test").glob("*/0.png")):
        assert not looks_coloured(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)), path


@pytest.mark.parametrize("limit", [4, 256, 65535])
def test_uniform_scene_of_whole_numbers_is_exact_to_the_bit(limit):
    generator = np.random.default_rng(limit)
    for _ in range(100):
        # Each colour is absent from a third of the scenes.
        channels = generator.integers(0, limit, (4, 3, 1, 1)) * (generator.random((3, 1, 1)) > 0.33)
        scene = np.broadcast_to(channels, (4, 3, 12, 20))
        mosaic = oracle.sample(scene).astype(np.uint16)
        maps = malus.demosaic(mosaic, (*CHANNELS, "dolp"), colour="RGGB")
        np.testing.assert_array_equal([maps[name] for name in CHANNELS], scene)
        np.testing.assert_array_equal(np.isnan(maps["dolp"]), ~scene.any(axis=0))
