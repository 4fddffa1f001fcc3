import itertools

import cv2
import numpy as np
import pytest
from scipy import ndimage

import malus
from tests.support import oracle

METHODS = ["ratio", "difference", "bilinear", "bicubic", "superpixel"]
NUMBERS = ("i0", "i45", "i90", "i135", "s0", "s1", "s2", "dolp", "aop")


def noise(seed, shape, dtype=np.uint8):
    return np.random.default_rng(seed).uniform(20, 120, shape).astype(dtype)


def assert_right(maps, expected, scale=255):
    for name, values in maps.items():
        assert values.dtype == np.float32
        defined = expected["dolp"] > 2e-3 if name == "aop" else True
        limit = 2e-6 if name == "dolp" else 1e-6 * scale
        oracle.assert_maps_close({name: values}, expected, defined, degrees=0.005, fraction=limit)


@pytest.mark.parametrize("method", METHODS)
def test_every_output_at_any_size(backend, method):
    random = np.random.default_rng(1)
    sizes = [
        (2, 2),
        (3, 2),
        (2, 19),
        (5, 7),
        (9, 15),
        (4, 16),
        (7, 17),
        (131, 33),
        (6, 513),
        (5, 1043),
    ]
    for size in sizes + random.integers(2, 70, (10, 2)).tolist():
        mosaic = noise(2, size)
        maps = backend(malus.demosaic, mosaic, NUMBERS, method)
        assert_right(maps, oracle.demosaic(mosaic, method))


def test_tiles_and_threads_leave_no_seams(backend):
    for size in [(531, 1100), (1200, 1536)]:  # The second is written past the cache.
        mosaic, count = noise(3, size), np.zeros(1, np.int32)
        mosaic[::97, ::101] = 255
        sent = backend.send(count)
        maps = backend(malus.demosaic, mosaic, ("s0", "i0", "i45", "saturated"), count=sent)
        saturated = oracle.dilate_by_default_filter(mosaic == 255)
        np.testing.assert_array_equal(maps.pop("saturated"), saturated)
        assert backend.fetch(sent)[0] == saturated.sum()
        assert_right(maps, oracle.demosaic(mosaic))


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", "u2", "i2", ">u2", "u4", "i4", "i8", "f2", "f4", "f8"]
)
def test_any_dtype(backend, dtype):
    if dtype == ">u2" and backend.device == "cuda":
        dtype = "<u2"  # CuPy has no other byte order.
    mosaic = noise(4, (12, 37), dtype)
    assert_right(backend(malus.demosaic, mosaic), oracle.demosaic(mosaic))


@pytest.mark.parametrize("method", ["ratio", "superpixel"])
@pytest.mark.parametrize(
    "view",
    [np.transpose, np.flip, lambda a: a[3:, 1:-2], lambda a: a[::2, ::2], lambda a: a[:, ::-3]],
)
def test_any_strides(backend, method, view):
    whole = noise(5, (90, 140), np.uint16)
    sent = backend.send(whole)
    strided = (
        sent.T if view is np.transpose else sent[::-1, ::-1] if view is np.flip else view(sent)
    )
    assert_right(
        backend(malus.demosaic, strided, method=method), oracle.demosaic(view(whole), method)
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_uniform_scene_is_exact_to_the_last_pixel_in_every_layout(method):
    for turn, (a, b, c, d) in enumerate(itertools.permutations((0, 45, 90, 135))):
        layout, aop = [[a, b], [c, d]], 7.5 * turn
        mosaic = oracle.sample_mosaic(oracle.malus_law(np.full((7, 21), 900.0), 0.4, aop), layout)
        maps = malus.demosaic(mosaic, method=method, layout=layout)
        oracle.assert_maps_close(
            maps, {"s0": 900, "dolp": 0.4, "aop": aop}, degrees=1e-3, fraction=2e-4
        )
        assert ((maps["aop"] >= 0) & (maps["aop"] < 180)).all()


@pytest.mark.parametrize("method", METHODS)
def test_clipped_and_unmeasured_pixels_reach_as_far_as_the_filter(backend, method):
    mosaic = noise(6, (21, 40), np.float32)
    spots = [(0, 0), (10, 17), (19, 39)]
    marked = mosaic.copy()
    marked[*np.transpose(spots)] = 4000
    before, after = oracle.demosaic(mosaic, method), oracle.demosaic(marked, method)
    reach = np.any([np.abs(before[n] - after[n]) > 1e-6 for n in NUMBERS[:4]], axis=0)

    maps = backend(malus.demosaic, marked, (*NUMBERS, "saturated"), method, saturation=4000)
    np.testing.assert_array_equal(maps.pop("saturated"), reach)
    polarization = {n: np.where(reach, np.nan, after[n]) for n in ("s1", "s2", "dolp", "aop")}
    assert_right(maps, after | polarization, scale=4000)

    marked[*np.transpose(spots)] = np.nan, np.inf, -np.inf
    for name, values in backend(malus.demosaic, marked, method=method).items():
        np.testing.assert_array_equal(np.isnan(values), reach, name)


def test_the_saturation_level_follows_the_integer_type():
    def saturated(value, dtype, **keywords):
        return malus.demosaic(np.full((4, 4), value, dtype), "saturated", **keywords)[
            "saturated"
        ].all()

    assert saturated(255, "u1")
    assert saturated(65535, ">u2")
    assert saturated(4095, "u2", saturation=4095)
    assert not saturated(254, "u1")
    assert not saturated(4095, "u2")
    assert not saturated(1e9, "f4")
    assert not saturated(255, "u1", saturation=np.inf)


@pytest.mark.parametrize("method", ["ratio", "superpixel"])
def test_dark_is_subtracted_after_saturation_is_judged(backend, method):
    mosaic, frame = noise(7, (14, 50)), noise(8, (14, 50), np.float32) / 10
    for dark in (7, frame):
        expected = oracle.demosaic(mosaic.astype(float) - dark, method)
        assert_right(backend(malus.demosaic, mosaic, method=method, dark=dark), expected)
    bright = np.full((14, 50), 255, np.uint8)
    assert np.isnan(backend(malus.demosaic, bright, method=method, dark=frame)["dolp"]).all()


def test_dark_and_unpolarized_pixels_have_no_polarization(backend):
    for level, min_signal, has_dolp in [
        (0, 0, False),
        (-3, 0, False),
        (2, 5, False),
        (3.3, 5, True),
    ]:
        maps = backend(malus.demosaic, np.full((6, 20), level, np.float32), min_signal=min_signal)
        np.testing.assert_allclose(maps["s0"], 2 * level, rtol=1e-6)
        np.testing.assert_allclose(maps["dolp"], 0 if has_dolp else np.nan, atol=1e-6)
        assert np.isnan(maps["aop"]).all()
    filled = backend(malus.demosaic, np.zeros((6, 20), np.float32), ("aop", "saturated"), fill=-1)
    assert (filled["aop"] == -1).all()
    assert not filled["saturated"].any()


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_unit_of_intensity_does_not_matter(scale):
    mosaic = noise(9, (8, 30), float) * scale
    assert_right(malus.demosaic(mosaic, ("dolp", "aop")), oracle.demosaic(mosaic))


def test_masked_pixels_are_not_measured():
    mosaic = np.ma.masked_array(noise(10, (12, 20)))
    mosaic[6, 6], mosaic[2, 17] = np.ma.masked, 255
    assert np.isnan(malus.demosaic(mosaic)["dolp"]).sum() == 45 + 35


def pack(values, packing):
    if packing.endswith("p"):
        bits = (values[..., None] >> np.arange(int(packing[:2])) & 1).astype(np.uint8)
        return np.packbits(bits.reshape(len(values), -1), axis=1, bitorder="little")
    high, low = np.divmod(values, 1 << (int(packing[:2]) - 8))
    three = [high[:, ::2], low[:, ::2] | low[:, 1::2] << 4, high[:, 1::2]]
    return np.stack(three, -1).reshape(len(values), -1).astype(np.uint8)


@pytest.mark.parametrize("method", ["ratio", "superpixel"])
@pytest.mark.parametrize("packing", ["10p", "12p", "14p", "10packed", "12packed"])
def test_packed_rows_give_the_bits_of_unpacked_ones(backend, method, packing):
    full = 2 ** int(packing[:2]) - 1
    for width in (4, 12, 44, 540):
        values = np.random.default_rng(width).integers(0, full, (9, width), np.uint16)
        values[5, -1] = full
        expected = malus.demosaic(values, method=method, saturation=full)
        maps = backend(malus.demosaic, pack(values, packing), method=method, packing=packing)
        np.testing.assert_equal(maps, expected)


def test_out_is_reused_whatever_its_strides(backend):
    first, second = noise(11, (10, 40), np.float32), noise(12, (10, 40), np.float32)
    maps = malus.demosaic(backend.send(first), ("s0", "s1"))
    arrays = list(maps.values())
    assert malus.demosaic(backend.send(second), out=maps) is maps
    assert all(a is b for a, b in zip(arrays, maps.values(), strict=True))
    assert_right(backend.fetch(maps), oracle.demosaic(second))

    mosaic = backend.send(first.copy())
    awkward = {"s0": mosaic, "s1": backend.send(np.zeros((40, 10), np.float32)).T}
    assert_right(backend(malus.demosaic, mosaic, out=awkward), oracle.demosaic(first))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outputs": ["aolp"]}, "Did you mean 'aop'|Did you mean 'dolp'"),
        ({"outputs": []}, "empty"),
        ({"method": "bilinaer"}, "Did you mean 'bilinear'"),
        ({"layout": [[0, 45], [90, 90]]}, "once each"),
        ({"dark": np.zeros((3, 3))}, r"shape \(8, 8\)"),
        ({"dark": np.nan}, "finite"),
        ({"min_signal": -1}, "at least 0"),
        ({"packing": "12p"}, "multiple of 3 bytes"),
        ({"out": {"s0": np.zeros((8, 8))}}, "must be float32"),
        ({"out": {"s0": np.broadcast_to(np.float32(0), (8, 8))}}, "read-only"),
        ({"outputs": "aop", "out": {"s0": np.zeros((8, 8), "f4")}}, "no array for 'aop'"),
        ({"mosaic": np.zeros((8, 8, 3))}, r"mosaic\[..., 0\]"),
        ({"mosaic": np.zeros((1, 8))}, "at least 2x2"),
        ({"mosaic": np.zeros((8, 8), complex)}, "real numbers"),
        ({"mosaic": "frame.png"}, "real numbers"),
        ({"mosaic": np.broadcast_to(np.uint8(0), (10**5, 10**5))}, "limit"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(malus.MalusError, match=message):
        malus.demosaic(**{"mosaic": noise(0, (8, 8))} | keywords)


def test_the_discs_of_a_real_polarizer_frame(data):
    mosaic = cv2.imread(str(data / "mosaics" / "mono_polarizer.png"), cv2.IMREAD_UNCHANGED)
    maps = malus.demosaic(mosaic, method="difference", saturation=np.inf)
    assert_right(maps, oracle.demosaic(mosaic, "difference"))
    # The roots and quotients of the default method round where `difference` is exact.
    maps, expected = malus.demosaic(mosaic, saturation=np.inf), oracle.demosaic(mosaic)
    oracle.assert_maps_close(maps, expected, expected["dolp"] > 4e-3, 0.005, 2e-6, full_scale=255)
    discs, _ = ndimage.label(ndimage.minimum_filter(maps["dolp"], 31) > 0.2)
    largest = np.argsort(np.bincount(discs.ravel())[1:])[-4:] + 1
    angles = sorted(malus.angle_mean(maps["aop"][discs == k]) for k in largest)
    np.testing.assert_allclose(angles, [44, 84, 135, 175], atol=2)


@pytest.mark.parametrize(
    ("method", "scores"),
    [
        ("bilinear", (43.06, 32.57, 7.09)),
        ("bicubic", (44.20, 33.18, 6.58)),
        ("difference", (46.05, 35.05, 5.34)),
        ("ratio", (47.07, 35.81, 4.79)),
    ],
)
def test_quality_on_real_scenes(data, method, scores):
    found = []
    for scene in (data / "scenes" / "test").iterdir():
        read = {
            a: cv2.imread(str(scene / f"{a}.png"), cv2.IMREAD_UNCHANGED) for a in (0, 45, 90, 135)
        }
        i = {a: (p[..., 1] if p.ndim == 3 else p) / np.iinfo(p.dtype).max for a, p in read.items()}
        maps = {
            n: m[8:-8, 8:-8]
            for n, m in malus.demosaic(oracle.sample_mosaic(i), method=method, fill=0).items()
        }
        s0, s1, s2 = (v[8:-8, 8:-8] for v in (sum(i.values()) / 2, i[0] - i[90], i[45] - i[135]))
        dolp = (np.hypot(s1, s2) / s0.clip(1e-12)).clip(0, 1)
        angle = oracle.wrapped(maps["aop"] - np.degrees(np.arctan2(s2, s1)) / 2)[dolp > 0.1].mean()
        errors = np.mean((maps["s0"] - s0) ** 2) / 4, np.mean((maps["dolp"] - dolp) ** 2)
        found.append([*(-10 * np.log10(errors)), angle])
    np.testing.assert_allclose(np.mean(found, axis=0), scores, atol=0.02)


def test_stokes_from_a_turning_polarizer(backend):
    random, angles = np.random.default_rng(13), np.array([0, 30, 45, 100, 170.0])
    s0, dolp, aop = (random.uniform(*limits, (6, 21)) for limits in ((50, 90), (0.1, 1), (0, 180)))
    frames = s0 / 2 * (1 + dolp * np.cos(2 * np.radians(aop - angles[:, None, None]))) + 5
    expected = {f"i{a}": i for a, i in oracle.malus_law(s0, dolp, aop).items()}
    expected |= {"s0": s0, "dolp": dolp, "aop": aop}
    oracle.assert_maps_close(
        backend(malus.measure_stokes, frames, angles, list(expected), dark=5), expected
    )
    unsigned = backend(malus.measure_stokes, frames, angles.astype(np.uint8), "aop", dark=5)
    oracle.assert_maps_close(unsigned, expected)
    with pytest.raises(malus.MalusError, match="three different angles"):
        malus.measure_stokes(frames[:3], [0, 90, 180])
