import numpy as np
import pytest

from malus.acquisition.exposure import SAMPLED_PIXELS, exposure_factor, sample_rows


@pytest.mark.parametrize("bright", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("start_us", [1, 100, 1e6])
def test_settles_with_no_channel_clipped(bright, start_us):
    per_us = np.random.default_rng(0).uniform(0.1, 0.2, (200, 200))
    per_us[bright[0] :: 2, bright[1] :: 2] *= 20

    def expose(us):
        return np.minimum(per_us * us + 60, 4095).astype(np.uint16)

    exposure_us = start_us
    for _ in range(8):
        exposure_us *= exposure_factor(expose(exposure_us), 4095, 60)
    assert exposure_factor(expose(exposure_us), 4095, 60) == 1
    assert 2200 < expose(exposure_us).max() < 4095


def test_a_hot_pixel_does_not_darken_the_scene():
    mosaic = np.full((200, 200), 180, np.uint8)
    mosaic[7, 9] = 255
    assert exposure_factor(mosaic, 255) == 1


def test_the_sample_is_small_and_keeps_the_mosaics_phase():
    rows = sample_rows(np.broadcast_to(np.arange(2047)[:, None], (2047, 2448)))
    assert rows.size < 1.1 * SAMPLED_PIXELS
    np.testing.assert_array_equal(rows[:, 0] % 2, np.arange(len(rows)) % 2)
    assert rows[-1, 0] > 2000


@pytest.mark.parametrize("pair", [0, 1])
def test_every_colour_of_a_colour_sensor_is_metered(pair):
    mosaic = np.full((2048, 2448), 180, np.uint8)
    mosaic[2 * pair :: 4, 2 * pair :: 4] = 255
    assert exposure_factor(sample_rows(mosaic), 255) < 1
