"""The default method invents no polarization, in any unit and at any level of light."""

import itertools

import cv2
import numpy as np
import pytest
from scipy import ndimage
from scipy.special import erf

import malus
from malus.acquisition.source import Capture, SourceInfo
from malus.pipeline.config import ProcessingSettings
from malus.pipeline.processor import Processor
from malus.storage.inputs import ReadOptions
from tests.support import colour as colour_oracle
from tests.support import oracle

CHANNELS = ("i0", "i45", "i90", "i135")
READ_NOISE_ELECTRONS = 2.3
"""An IMX250's."""
Y, X = np.indices((64, 64)) - 32.0

both_sensors = pytest.mark.parametrize("colour", ["mono", "RGGB"])


def compute_dolp_of_mean(channels):
    i0, i45, i90, i135 = channels
    return np.hypot(i0 - i90, i45 - i135) / (i0 + i45 + i90 + i135) * 2


def test_unpolarized_edge_has_little_dolp():
    for angle, shift in itertools.product(np.radians(range(0, 180, 15)), np.arange(0, 2, 0.25)):
        distance = X * np.cos(angle) + Y * np.sin(angle) - shift
        edge = 1 + 49.5 * (1 + erf(distance / 2**0.5))
        assert malus.demosaic(edge)["dolp"][4:-4, 4:-4].max() < 0.1


def test_unpolarized_point_source_has_little_dolp():
    for y, x in itertools.product((0, 0.25, 0.5), repeat=2):
        point = 1 + 100 * np.exp(-((Y - y) ** 2 + (X - x) ** 2) / 2)
        assert malus.demosaic(point)["dolp"].max() < 0.15


@pytest.mark.parametrize("radius", [6, 11.5, 16])
def test_unpolarized_red_disc_has_little_dolp(radius):
    for y, x in itertools.product(np.arange(0, 4, 0.7), repeat=2):
        disc = ndimage.gaussian_filter((np.hypot(Y - y, X - x) < radius) * 1.0, 1.5)
        image = 20 + (np.array([200, 30, 10])[:, None, None] - 20) * disc
        mosaic = colour_oracle.sample(np.array([image] * 4))
        assert malus.demosaic(mosaic, "dolp", colour="RGGB")["dolp"].max() < 0.3


@both_sensors
@pytest.mark.parametrize("electrons", [15, 60])
def test_dolp_of_mean_stokes_vector_is_unbiased_in_low_light(colour, electrons):
    random = np.random.default_rng(electrons)
    for dolp, aop in itertools.product((0, 0.3, 0.6, 0.8, 1), (0, 22.5)):
        light = oracle.sample_mosaic(
            oracle.malus_law(np.full((640, 640), 2 * electrons), dolp, aop)
        )
        mosaic = random.normal(random.poisson(light.clip(0)), READ_NOISE_ELECTRONS)
        # Unlike the true value, the linear filter shares this frame's sampling error.
        found, expected = (
            compute_dolp_of_mean([m.mean((-2, -1), float) for m in maps.values()])
            for maps in (
                malus.demosaic(mosaic, CHANNELS, colour=colour),
                malus.demosaic(mosaic, CHANNELS, "bilinear", colour=colour),
            )
        )
        assert np.abs(found - expected).max() < 0.01
        if colour == "mono":
            assert abs(found - dolp) < 0.01


@pytest.mark.parametrize(
    ("colour", "noise_counts", "max_fraction"),
    [
        *(("mono", noise_counts, 3e-6) for noise_counts in (0.4, 0.6, 100)),
        *(("RGGB", noise_counts, 3e-6) for noise_counts in (1, 100)),
        ("RGGB", 0.4, 2e-5),
    ],
)
def test_capped_lens_stays_below_the_default_min_signal(colour, noise_counts, max_fraction):
    """Noise below one count leaves isolated pixels among zeros, which gives s0 its longest tail."""
    noise = np.rint(np.random.default_rng(1).normal(0, noise_counts, (1500, 1500)))
    info = SourceInfo("capped lens", noise.shape, np.dtype("uint16"))
    processor = Processor(
        ProcessingSettings(colour=colour), ["s0", "dolp"], info, ReadOptions(), np.asarray
    )
    capture, maps = (
        Capture(0, black_level=1000.0, dark_noise=noise.std()),
        processor.empty_maps(np.empty),
    )
    processor.process(capture, np.uint16(noise + 1000), maps, np.zeros(1, np.int32))
    assert abs(maps["s0"].mean()) < 0.15 * noise.std()
    assert np.isfinite(maps["dolp"]).mean() < max_fraction


@pytest.mark.parametrize(
    ("colour", "electrons", "max_loss"),
    [("mono", 2, 0.04), ("mono", 15, 0.005), ("RGGB", 2, 0.06), ("RGGB", 15, 0.006)],
)
def test_mean_s0_is_little_too_low_in_low_light(colour, electrons, max_loss):
    random = np.random.default_rng(5)
    mosaic = random.normal(random.poisson(electrons, (800, 800)), READ_NOISE_ELECTRONS)
    s0 = malus.demosaic(mosaic, "s0", colour=colour)["s0"]
    assert s0.mean(dtype=float) == pytest.approx(2 * mosaic.mean(), rel=max_loss)


@pytest.mark.parametrize(("colour", "max_loss"), [("mono", 0.015), ("RGGB", 0.15)])
def test_point_source_keeps_most_of_its_flux(colour, max_loss):
    for y, x in itertools.product((0, 0.5, 1.5), repeat=2):
        point = 100 * np.exp(-((Y - y) ** 2 + (X - x) ** 2) / 2)
        s0 = malus.demosaic(1 + point, "s0", colour=colour)["s0"]
        assert s0.mean(dtype=float) / 2 - 1 == pytest.approx(point.mean(), rel=max_loss)


@both_sensors
def test_result_is_proportional_to_the_unit(backend, colour):
    counts = np.random.default_rng(2).integers(0, 4095, (24, 40), np.uint16)
    counts[:9, :9] = 0
    names = ("s0", "dolp", "aop")
    expected = backend(malus.demosaic, counts, names, colour=colour, dark=0)
    for frame, dark in ((counts << 4, 0), (counts / 4096, 0), (counts + np.float32(100), 100)):
        maps = backend(malus.demosaic, frame, names, colour=colour, dark=dark)
        scale = (float(frame.max()) - dark) / counts.max()
        np.testing.assert_equal(dict(maps), expected | {"s0": expected["s0"] * scale})


@both_sensors
def test_pixel_does_not_depend_on_the_rest_of_the_frame(colour):
    mosaic = np.random.default_rng(3).uniform(0, 10, (40, 64))
    mosaic[:, 48:] *= 1e4
    whole, part = (malus.demosaic(m, "s1", colour=colour)["s1"] for m in (mosaic, mosaic[:, :48]))
    np.testing.assert_equal(whole[..., :40], part[..., :40])


@both_sensors
def test_isolated_pixels_in_the_dark_give_bounded_intensities(backend, colour):
    random = np.random.default_rng(4)
    mosaic = np.float32(random.choice([0, 1, -1, 1e-12], (64, 96), p=[0.94, 0.02, 0.02, 0.02]))
    maps = backend(malus.demosaic, mosaic, CHANNELS, colour=colour)
    assert np.abs(list(maps.values())).max() < 4


@both_sensors
def test_black_frame_has_zero_intensity_and_no_polarization(backend, colour):
    maps = backend(malus.demosaic, np.zeros((16, 40), np.uint8), ("s0", "dolp"), colour=colour)
    assert (maps["s0"] == 0).all()
    assert np.isnan(maps["dolp"]).all()


def test_colour_quality_on_real_scenes(data):
    scores = []
    for scene in (data / "scenes" / "test").iterdir():
        paths = (scene / f"{angle}.png" for angle in colour_oracle.ANGLES)
        images = np.array([cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in paths])
        if images.ndim == 4:
            truth = np.moveaxis(images[..., 2::-1], -1, 1) / np.iinfo(images.dtype).max
            maps = malus.demosaic(colour_oracle.sample(truth), colour="RGGB", fill=0)
            expected = colour_oracle.maps(truth)
            errors = [(maps[n] - np.nan_to_num(expected[n]))[:, 8:-8, 8:-8] for n in ("s0", "dolp")]
            scores.append(-10 * np.log10(np.mean(np.square(errors), (1, 2, 3)) / (4, 1)))
    s0_db, dolp_db = np.mean(scores, 0)
    assert s0_db > 37.5
    assert dolp_db > 30.3
