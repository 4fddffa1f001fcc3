import time

import numpy as np
import pytest

from malus.acquisition.simulated.dofp import SimulatedDofpSettings
from malus.acquisition.simulated.mueller import SimulatedMuellerSettings
from malus.errors import DeviceError
from tests.support import oracle


def frames(source, n):
    stack = np.empty((n, *source.info.shape), source.info.dtype)
    return stack.astype(float) if all(source.read(frame, 5) for frame in stack) else None


def test_the_camera_has_shot_and_read_noise_round_its_truth():
    source = SimulatedDofpSettings(width=300, height=200, bits=16, fps=1000).open()
    s0, s1, s2 = source.truth
    assert (np.hypot(s1, s2) <= s0).all()
    signal = oracle.sample_mosaic({0: s0 + s1, 45: s0 + s2, 90: s0 - s1, 135: s0 - s2}) / 2
    per_electron = 65535 / 10_000
    scores = (frames(source, 8) - source.black_level - signal) / per_electron
    scores /= np.sqrt(signal / per_electron + 2.5**2)
    for part in (signal < 500, signal > 20_000):
        assert scores[:, part].mean() == pytest.approx(0, abs=0.05)
        assert scores[:, part].std() == pytest.approx(1, abs=0.05)


def test_the_polarimeter_sees_an_admissible_specimen_through_its_matrices():
    source = SimulatedMuellerSettings(width=50, height=40, noise=False).open()
    A, W = source.info.matrices
    expected = oracle.intensities(A, source.truth, W) + source.black_level
    np.testing.assert_allclose(frames(source, 1)[0], expected, atol=0.501)
    assert oracle.decompose(source.truth)["admissible"].all()


def test_frames_that_nobody_fetches_are_counted():
    source = SimulatedDofpSettings(width=8, height=8, fps=1000).open()
    frame = np.empty((8, 8), np.uint8)
    source.read(frame, 1)
    time.sleep(0.05)
    assert source.read(frame, 1).frame_id == source.lost["overrun"] + 1 > 30


def test_gain_scales_the_noise_and_a_refused_change_changes_nothing():
    source = SimulatedDofpSettings(width=300, height=200, bits=16, fps=1000).open()
    source.adjust(exposure_us=0)
    source.adjust(gain_db=20)
    with pytest.raises(DeviceError, match="gain_db runs from 0 to 48"):
        source.adjust(exposure_us=100, gain_db=99)
    capture = source.read(frame := np.empty(source.info.shape, source.info.dtype), 5)
    assert (capture.exposure_us, capture.gain_db) == (0, 20)
    assert frame.std() == pytest.approx(capture.dark_noise, rel=0.02)
    assert capture.dark_noise == pytest.approx(10 * 2.5 * 65535 / 10_000, rel=1e-3)
