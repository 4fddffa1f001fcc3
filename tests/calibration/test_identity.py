import json
from contextlib import closing

import numpy as np
import pytest

import malus
from malus.calibration.identity import dark_facts, fitted, identity
from malus.errors import InputError
from tests.support import oracle
from tests.support.gentl_description import Feature

DRIVE = {"type": "nidaq", "frequency_hz": 2000, "max_volts": 10}
THEN = {
    "camera": "polarimeter with X (serial 1)",
    "origin": [10, 20],
    "sensor": "dofp",
    "wavelength_nm": 550.0,
    "order": "[[0, 0], [1, 0]]",
    "generator_states": '{"lc": [1.3, 2.3]}',
    "drive.daq": json.dumps(DRIVE),
    "settle_ms.daq": 40.0,
    "exposure_us": 100.0,
}
A, W = oracle.polarimeter(np.random.default_rng(0), size=(6, 8))
CALIBRATION = malus.Calibration(A, W, noise=0.01, metadata=THEN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"camera": "polarimeter with X (serial 2)"}, "camera was"),
        ({"wavelength_nm": 633.0}, "wavelength_nm was 550.0, and is 633.0"),
        ({"order": "[[1, 0], [0, 0]]"}, "order was"),
        ({"generator_states": '{"lc": [1.3, 2.4]}'}, "generator_states was"),
        ({"drive.daq": json.dumps(DRIVE | {"frequency_hz": 1000})}, "frequency_hz was 2000"),
        ({"drive.other": '{"type": "serial"}'}, "drive.other.type was not set"),
        ({"settle_ms.daq": 20.0}, "settle_ms.daq was 40"),
        ({"origin": [8, 20]}, "covers 16x12 pixels at x=20, y=10"),
        ({"origin": [10, 30]}, "the region is 8x8 pixels at x=30"),
        ({"origin": [11, 20]}, "cuts through"),
    ],
)
def test_another_instrument_is_refused(change, words):
    with pytest.raises(InputError, match=words):
        fitted(CALIBRATION, THEN | change, (4, 4, 4, 4))


def test_what_cannot_change_the_states_is_accepted():
    drive = json.dumps(DRIVE | {"max_volts": 5})
    now = THEN | {"settle_ms.daq": 80.0, "exposure_us": 50.0, "drive.daq": drive}
    assert fitted(CALIBRATION, now, (4, 4, 6, 8)) is CALIBRATION


@pytest.mark.parametrize(("sensor", "top", "left"), [("dofp", 1, 2), ("ordinary", 2, 4)])
def test_a_region_is_cropped(sensor, top, left):
    then = THEN | {"sensor": sensor}
    whole = malus.Calibration(A, W, noise=0.01, metadata=then)
    part = fitted(whole, then | {"origin": [12, 24]}, (4, 4, 3, 4))
    np.testing.assert_array_equal(part.A, A[..., top : top + 3, left : left + 4])
    np.testing.assert_array_equal(part.W, W[..., top : top + 3, left : left + 4])
    assert part.noise == 0.01


@pytest.mark.parametrize(("then", "now"), [(THEN, {}), ({}, THEN)])
def test_nothing_is_cropped_unless_both_regions_are_known(then, now):
    with pytest.raises(InputError, match=r"the calibration has \(6, 8\)"):
        fitted(malus.Calibration(A, W, metadata=then), now, (4, 4, 3, 4))


@pytest.mark.parametrize("feature", ["BinningVertical", "DecimationHorizontal"])
def test_a_cameras_own_binning_has_to_be_the_same(camera_rig, feature):
    def facts(factor):
        with closing(camera_rig.open(mosaic=False, features={feature: factor})) as camera:
            return identity(camera.info)

    camera_rig.fit(**{feature: Feature(1)})
    camera_rig.show(np.zeros((16, 24)))
    calibration = malus.Calibration(A, W, metadata=facts(2))
    assert fitted(calibration, facts(2), (4, 4, 3, 4)).size == (3, 4)
    assert dark_facts(facts(2)) != dark_facts(facts(1))
    for factor, now in (1, "not set"), (4, f"{feature} 4"):
        with pytest.raises(InputError, match=f"binning was {feature} 2, and is {now}"):
            fitted(calibration, facts(factor), (4, 4, 3, 4))
