import re

import numpy as np
import pytest
from pydantic import ValidationError

from malus.acquisition.genicam.settings import CameraSettings
from malus.errors import DeviceError
from tests.support.gentl import read
from tests.support.gentl_description import Feature

AUTO = ("Off", "Once", "Continuous")


def test_sets_everything_from_text_and_reports_what_the_camera_took(camera_rig):
    camera_rig.fit(
        ExposureTime=Feature(5000.0, unit="us", takes=lambda us: us // 14 * 14),
        Fan=Feature(False),
        PacketSize=Feature(1500, step=4),
        Mask=Feature(0),
        Delay=Feature(0.0),
        LineMode=Feature("On", ("Off", "On")),
    )
    features = {"Fan": "true", "PacketSize": "09000", "Mask": "0x1F", "Delay": "1e3"}
    features["LineMode"] = "Off"
    camera = camera_rig.open(exposure_us="1000", gain_db="6.5", fps="30", features=features)
    capture = read(camera)[1]
    assert (capture.exposure_us, capture.gain_db, camera.info.details["fps"]) == (994, 6.5, 30)
    assert [camera_rig.values[name] for name in features] == [True, 9000, 31, 1000.0, "Off"]
    assert camera_rig.values["AcquisitionFrameRateEnable"]


def test_knows_older_names(camera_rig):
    camera_rig.fit(
        **dict.fromkeys(["ExposureTime", "Gain", "BlackLevel"]),
        **dict.fromkeys(["AcquisitionFrameRate", "AcquisitionFrameRateEnable"]),
        ExposureTimeAbs=Feature(100.0),
        GainRaw=Feature(30),
        BlackLevelRaw=Feature(64),
        AcquisitionFrameRateAbs=Feature(10.0),
        AcquisitionFrameRateEnabled=Feature(False),
    )
    with pytest.raises(DeviceError, match="Set GainRaw under `features`"):
        camera_rig.open(gain_db=3)
    camera = camera_rig.open(exposure_us=250, fps=20)
    capture = read(camera)[1]
    assert (capture.exposure_us, capture.gain_db, capture.black_level) == (250, None, 0)
    assert camera.info.details["GainRaw"] == 30
    names = ["BlackLevelRaw", "AcquisitionFrameRateAbs", "AcquisitionFrameRateEnabled"]
    assert [camera_rig.values[name] for name in names] == [0, 20, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"ExposureTim": "1"}}, "no feature 'ExposureTim'. Did you mean 'ExposureTi"),
        ({"features": {"OffsetX": "1.5"}}, "OffsetX must be a whole number, not '1.5'"),
        ({"features": {"Gain": "nan"}}, "Gain must be a number"),
        ({"features": {"AcquisitionFrameRateEnable": "2"}}, "must be true or false"),
        ({"features": {"TriggerSource": "Line9"}}, "Choose from: Software, Line0"),
        ({"features": {"AcquisitionStart": "1"}}, "not a setting"),
        ({"features": {"Temperature": "20"}}, "Temperature is 40.0 and can't be changed to 20"),
        ({"features": {"Stubborn": "1"}}, "Stubborn was set to 1 but reads back as 7"),
        ({"exposure_us": 5}, "ExposureTime must be from 20 to 10000000, not 5"),
        ({"fps": 500}, "AcquisitionFrameRate must be from 1 to 200, not 500"),
        ({"region": {"width": np.int64(21)}}, "Width goes in steps of 4: use 20, not 21"),
        ({"trigger": "Line3"}, "Choose from: off, Software, Line0"),
        ({"features": {"BlackLevel": "4"}}, "BlackLevel is 4, in a unit that differs"),
    ],
)
def test_a_setting_that_does_not_hold_is_refused(camera_rig, settings, message):
    camera_rig.fit(
        Temperature=Feature(40.0, writable=False), Stubborn=Feature(7, takes=lambda _: 7)
    )
    with pytest.raises(DeviceError, match=rf"^TLSimuMono \(serial .*{re.escape(message)}"):
        camera_rig.open(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"exposure_us": "soon"},
        {"exposure_us": "0"},
        {"exposure_us": "inf"},
        {"exposure_us": "auto", "trigger": "software"},
        {"fps": "10", "trigger": "Line0"},
        {"saturation": "10", "black_level": "10"},
    ],
)
def test_settings_that_make_no_sense_give_one_error(settings):
    with pytest.raises(ValidationError) as caught:
        CameraSettings(**settings)
    assert caught.value.error_count() == 1


def test_puts_the_camera_in_a_linear_state(camera_rig):
    left_on = {
        "ExposureAuto": (Feature("Continuous", AUTO), "Off"),
        "GainAuto": (Feature("Once", AUTO), "Off"),
        "Gamma": (Feature(0.45), 1.0),
        "LUTSelector": (Feature("Red", ("Luminance", "Red")), "Red"),
        "LUTEnable": (Feature(True, selector="LUTSelector"), [False, False]),
        "SharpeningEnable": (Feature(True), False),
        "DefectPixelCorrection": (Feature("On", ("Off", "On")), "Off"),
        "TestPattern": (Feature("Ramp", ("Off", "Ramp")), "Off"),
        "ReverseX": (Feature(True), False),
        "ReverseY": (Feature(True), False),
        "BinningSelector": (Feature("Sensor", ("Sensor", "Region0")), "Sensor"),
        "BinningVertical": (Feature(2, selector="BinningSelector"), [1, 1]),
        "DecimationHorizontal": (Feature(2), 1),
        "BlackLevel": (Feature(5.0), 0),
        "AcquisitionFrameRateEnable": (Feature(True), False),
    }
    camera_rig.fit(**{name: feature for name, (feature, _) in left_on.items()})
    assert read(camera_rig.open())[1].black_level == 0
    assert {name: camera_rig.values[name] for name in left_on} == {
        name: value for name, (_, value) in left_on.items()
    }


@pytest.mark.parametrize(
    ("name", "feature", "asked", "why"),
    [
        ("ReverseX", Feature(False), "true", "mirrored"),
        ("ReverseY", Feature(True, writable=False), None, "mirrored"),
        ("BinningHorizontal", Feature(1), "2", "different polarizers"),
        ("DecimationVertical", Feature(1), "2", "different polarizers"),
        ("Gamma", Feature(1.0), "0.7", "proportional"),
        ("GammaEnable", Feature(True, takes=lambda _: True), None, "proportional"),
        ("ExposureAuto", Feature("Off", AUTO), "Continuous", "exposure_us: auto"),
    ],
)
def test_what_would_falsify_the_numbers_is_refused(camera_rig, name, feature, asked, why):
    camera_rig.fit(**{name: feature})
    with pytest.raises(DeviceError, match=f"{name} .*{why}"):
        camera_rig.open(features={name: asked} if asked else {})


def test_an_ordinary_camera_may_bin_but_not_mirror(camera_rig):
    camera_rig.fit(
        BinningHorizontal=Feature(1),
        ReverseX=Feature(False),
        GammaEnable=Feature(False),
        Gamma=Feature(0.8, writable=False),
        BlackLevel=Feature(4.0),
    )
    with pytest.raises(DeviceError, match="ReverseX"):
        camera_rig.open(mosaic=False, features={"ReverseX": True})
    camera = camera_rig.open(mosaic=False, features={"BinningHorizontal": 2}, black_level=10)
    assert read(camera)[1].black_level == 10
    assert camera_rig.values["BinningHorizontal"] == 2


def test_a_trigger_delay_that_was_left_in_the_camera_is_taken_out(camera_rig):
    camera_rig.fit(TriggerDelay=Feature(30_000.0, limits=(9, 65_000)))
    camera_rig.open(trigger="software")
    assert camera_rig.values["TriggerDelay"] == 9


def test_a_description_that_harvesters_cannot_fetch_is_explained(camera_rig):
    camera_rig.describe_at("http:camera.xml")
    with pytest.raises(DeviceError, match=r"can't set the camera up.*http:camera\.xml"):
        camera_rig.open()
