import numpy as np
import pytest

import malus
from malus.acquisition.genicam import formats
from malus.acquisition.genicam.settings import CameraSettings
from malus.errors import DeviceError
from tests.support.gentl import SERIAL, cached, pack, read
from tests.support.gentl_description import Feature

SONY = np.array([[90, 45], [135, 0]])


def mosaic(shape, s0, dolp, aop, origin=(0, 0)):
    """Malus's law behind each polarizer of a Sony sensor."""
    rows, columns = np.indices(shape)
    angle = SONY[(rows + origin[0]) % 2, (columns + origin[1]) % 2]
    return np.rint(s0 / 2 * (1 + dolp * np.cos(2 * np.radians(angle - aop))))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("Mono12p", [0xABC, 0x123], "bc3a12"),
        ("Mono12Packed", [0xABC, 0x123], "ab3c12"),
        ("Mono10Packed", [0x3FD, 0x006], "ff2101"),
        ("Mono10p", [0x3FF, 0, 0x001, 0x200], "ff03100080"),
        ("Mono16", [0x1234], "3412"),
    ],
)
def test_the_rig_packs_as_the_standards_do(name, values, expected):
    assert pack([values], name).tobytes().hex() == expected


@pytest.mark.parametrize(
    ("name", "bits", "packing", "saturation"),
    [
        ("PolarizeMono8", 8, None, 255),
        ("Mono10", 10, None, 1023),
        ("Polarized10p", 10, "10p", 1023),
        ("Mono10Packed", 10, "10packed", 1023),
        ("Pol1Mono12", 12, None, 4095),
        ("PolarizedMono12p", 12, "12p", 4095),
        ("PolarizeMono12Packed", 12, "12packed", 4095),
        ("Mono14", 14, None, 16383),
        ("Mono14p", 14, "14p", 16383),
        ("Polarized16", 16, None, 65472),
    ],
)
def test_a_scene_in_each_format_keeps_its_polarization(camera_rig, name, bits, packing, saturation):
    halves = [(0.6, 30), (0.25, 115)]
    scene = np.hstack([mosaic((16, 20), 2**bits, dolp, aop) for dolp, aop in halves])
    camera_rig.padding = 5
    camera_rig.show(scene, name)
    camera = camera_rig.open()
    raw, capture = read(camera)
    assert (camera.info.packing, capture.saturation) == (packing, saturation)
    np.testing.assert_array_equal(raw.view(np.uint8), pack(scene, name))
    maps = malus.demosaic(raw, packing=camera.info.packing, outputs=("s0", "dolp", "aop"))
    for (dolp, aop), columns in zip(halves, (slice(0, 16), slice(24, 40)), strict=True):
        np.testing.assert_allclose(maps["s0"][:, columns], 2**bits, atol=1)
        np.testing.assert_allclose(maps["dolp"][:, columns], dolp, atol=2 / 2**bits)
        np.testing.assert_allclose(maps["aop"][:, columns], aop, atol=180 / 2**bits)


@pytest.mark.parametrize(
    ("names", "colour"),
    [
        ("PolarizeMono8 PolarizeMono12p PolarizeMono12Packed PolarizeMono12 PolarizeMono16", None),
        ("Polarized8 Polarized10p Polarized12p Polarized16", None),
        ("PolarizedMono8 PolarizedMono12p PolarizedMono16 Pol1Mono8 Pol1Mono10p Mono14", None),
        ("BayerRGPolarized8 BayerRGPolarized10p BayerRGPolarized12p BayerRGPolarized16", "RGGB"),
        ("Pol1BayerRG12p BayerRG8 BayerRG12Packed", "RGGB"),
        ("PolarizedBayerBG8 PolarizedBayerBG12Packed", "BGGR"),
    ],
)
def test_knows_each_makers_names(names, colour):
    for name in names.split():
        parsed = formats.parse(name)
        assert parsed.colour == colour
        assert name.lower().endswith(parsed.packing or str(parsed.bits))
        assert parsed.shape(2, 8)[1] * parsed.dtype.itemsize == pack(np.ones((2, 8)), name).shape[1]


@pytest.mark.parametrize(
    "name",
    [
        "PolarizedAngles_0d_45d_90d_135d_Mono8",
        "PolarizedStokes_S0_S1_S2_Mono16",
        "PolarizedDolp_Mono8",
        "PolarizedAolp_Mono12p",
        "PolarizedADIMono8",
        "Pol1MonoX8",
        "Pol1MonoC8",
        "Pol1BayerRGXY12",
        "RGB8",
        "Mono8Signed",
        "Mono14Packed",
        "Mono4p",
        "8",
    ],
)
def test_other_formats_are_not_taken_for_mosaics(name):
    assert formats.parse(name) is None


@pytest.mark.parametrize(
    ("name", "others", "advice"),
    [
        ("PolarizedDolp_Mono8", ["PolarizeMono12p", "PolarizeMono8"], "PolarizeMono8, Polar.*12p$"),
        ("Mono8", ["Polarized8"], "one of: Polarized8$"),
        ("Mono8", ["BayerRG8"], "one of: BayerRG8$"),
        ("RGB8", [], "offers none"),
    ],
)
def test_what_is_not_a_mosaic_is_refused_naming_what_is(camera_rig, name, others, advice):
    camera_rig.show(np.zeros((8, 8)), name, others)
    with pytest.raises(DeviceError, match=f"pixel format {name} doesn't give .*{advice}"):
        camera_rig.open(pixel_format=name)


def test_finds_the_mosaic_by_itself(camera_rig):
    camera_rig.show(np.zeros((8, 8)), "Mono8", ["RGB8", "BayerRGPolarized16", "BayerRGPolarized8"])
    camera_rig.fit(
        ComponentSelector=Feature("Intensity", ("Intensity", "PolarizedRaw", "AOP")),
        ComponentEnable=Feature(True, selector="ComponentSelector"),
    )
    with pytest.raises(DeviceError, match="multiples of 4"):
        camera_rig.open(region={"x": 2})
    info = camera_rig.open().info
    assert (info.details["pixel_format"], info.colour) == ("BayerRGPolarized8", "RGGB")
    assert info.layout == ((135, 0), (90, 45))
    assert camera_rig.values["ComponentSelector"] == "PolarizedRaw"
    assert camera_rig.values["ComponentEnable"] == [False, True, False]


@pytest.mark.parametrize(
    ("name", "width", "group"),
    [("Mono10p", 10, 4), ("Mono14p", 10, 4), ("Mono12p", 9, 2), ("Mono10Packed", 9, 2)],
)
def test_a_row_must_hold_whole_groups(name, width, group):
    with pytest.raises(DeviceError, match=f"multiple of {group}"):
        formats.parse(name).shape(8, width)


@pytest.mark.parametrize(
    ("features", "settings", "saturation"),
    [
        ({"AdcBitDepth": Feature("Bit12", ("Bit10", "Bit12"))}, {}, 65520),
        ({"PixelDynamicRangeMax": Feature(4095, writable=False)}, {}, 4095),
        ({}, {"saturation": "60000"}, 60000),
    ],
)
def test_saturation_follows_depth_and_alignment(camera_rig, features, settings, saturation):
    camera_rig.show(np.zeros((8, 8)), "Mono16")
    camera_rig.fit(**features)
    assert read(camera_rig.open(**settings))[1].saturation == saturation


def test_a_shallow_converter_clips_below_the_formats_top():
    assert formats.parse("Mono12p").saturation(10) == 1023 * 4
    assert formats.parse("Mono8").saturation(12) == 255


def test_an_odd_offset_is_reported_so_that_angles_hold(camera_rig):
    camera_rig.show(lambda now: mosaic((8, 8), 200, 0.5, 20, (now["OffsetY"], now["OffsetX"])))
    camera = camera_rig.open(region={"x": "3", "y": "6"})
    assert (camera.info.origin, camera.info.layout) == ((6, 3), None)
    cell = np.roll(read(camera)[0], camera.info.origin, axis=(0, 1))
    np.testing.assert_array_equal(cell, mosaic((8, 8), 200, 0.5, 20))


def test_a_producer_that_sends_another_format_is_an_error():
    settings = CameraSettings(producer=cached("TLSimu.cti"), serial=SERIAL, pixel_format="Mono12")
    camera = settings.open()
    try:
        with pytest.raises(DeviceError, match="set to Mono12 but sends pixel format 0x01080001"):
            read(camera)
    finally:
        camera.close()


@pytest.mark.parametrize(
    ("name", "stated", "real"),
    [
        ("Mono8", 255, 254),
        ("Mono12", 4095, 4094),
        ("Mono12p", 4095, 4080),
        ("Mono16", 65472, 65408),
    ],
)
def test_a_camera_that_clips_short_of_its_format_is_found_out(camera_rig, name, stated, real):
    noise = np.random.default_rng(0).normal(1, 0.03, (64, 96))
    lamp = np.rint(noise * mosaic(noise.shape, np.linspace(0.3, 2, 96) * stated, 0.5, 30))
    camera_rig.show(lamp // 2, name)
    camera = camera_rig.open(trigger="software")

    def level(scene):
        camera_rig.show(np.minimum(scene, real), name)
        assert camera.trigger()
        return read(camera)[1].saturation

    glint = lamp // 2
    glint[5, 5] = real
    assert [level(glint), level(lamp), level(glint)] == [stated, real, real]


def test_a_colour_sensor_that_was_left_mirrored_and_shifted_keeps_its_pattern(camera_rig):
    camera_rig.show(np.zeros((8, 8)), "BayerRGPolarized8")
    camera_rig.fit(ReverseX=Feature(True), ReverseY=Feature(True), OffsetX=Feature(2))
    info = camera_rig.open(region={"x": 4, "y": 8}).info
    assert (info.colour, info.origin) == ("RGGB", (8, 4))
    assert not (camera_rig.values["ReverseX"] or camera_rig.values["ReverseY"])


def test_a_producer_may_give_only_the_lower_half_of_a_formats_code(camera_rig):
    camera_rig.show(np.zeros((8, 8)), "Mono8")
    camera_rig.fit(PixelFormat=Feature("Mono8", {"Mono8": 0x01080001, "Mono12": 0x01100005}))
    camera_rig.faults += [{"PIXELFORMAT": 0x0001}, {"PIXELFORMAT": 0x0005}]
    read(camera := camera_rig.open())
    with pytest.raises(DeviceError, match="sends pixel format 0x00000005"):
        read(camera)
