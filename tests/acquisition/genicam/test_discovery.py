import dataclasses
import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
from genicam import gentl

from malus.acquisition.genicam.discovery import (
    PATH_VARIABLE,
    CameraInfo,
    choose,
    find_cameras,
    no_camera_advice,
)
from malus.acquisition.genicam.settings import CameraSettings
from malus.errors import DeviceError
from tests.support.gentl import VIKY, cached, read


def test_lists_cameras_as_plain_text():
    cameras = [dataclasses.asdict(camera) for camera in find_cameras([VIKY])]
    assert [(c["model"], c["serial"], c["status"]) for c in cameras] == [
        ("Viky", serial, "available") for serial in "012"
    ]
    assert all(type(value) is str for camera in cameras for value in camera.values())
    assert json.loads(json.dumps(cameras))[0]["producer"] == str(VIKY.resolve())


def test_finds_producers_on_the_standard_path_past_a_broken_one(monkeypatch, tmp_path, caplog):
    (tmp_path / "broken.cti").write_text("not a library")
    folders = [tmp_path, "", tmp_path / "absent", VIKY.parent, VIKY.parent]
    monkeypatch.setenv(PATH_VARIABLE, os.pathsep.join(map(str, folders)))
    assert len(find_cameras()) == 3
    assert "broken.cti" in caplog.text
    monkeypatch.setenv(PATH_VARIABLE, str(tmp_path))
    with pytest.raises(DeviceError, match=r"broken\.cti: can't be loaded"):
        find_cameras()


def test_says_what_to_install_or_set(monkeypatch, tmp_path):
    monkeypatch.delenv(PATH_VARIABLE, raising=False)
    assert find_cameras() == []
    with pytest.raises(DeviceError, match=f"{PATH_VARIABLE} is not set. Install"):
        CameraSettings().open()
    monkeypatch.setenv(PATH_VARIABLE, str(tmp_path))
    assert f"no .cti file in its folders ({tmp_path})" in no_camera_advice()


def test_says_what_to_check_when_a_producer_sees_nothing(camera_rig):
    camera_rig.unplug()
    with pytest.raises(DeviceError, match=r"No camera was found by .*shim\.cti. Check its cable"):
        camera_rig.open()


def test_a_named_producer_that_is_none_is_an_error(tmp_path):
    with pytest.raises(DeviceError, match=r"absent\.cti: no such file"):
        find_cameras([VIKY, tmp_path / "absent.cti"])
    (tmp_path / "text.cti").write_text("not a library")
    with pytest.raises(DeviceError, match=r"text\.cti: can't be loaded"):
        find_cameras([tmp_path / "text.cti"])


def test_another_kind_of_library_does_not_crash_the_process():
    with pytest.raises(DeviceError, match=r"libVirtualFG\.so: this library is not a GenTL"):
        find_cameras([cached("libVirtualFG.so")])


def test_a_producer_that_does_not_start_is_an_error(camera_rig):
    camera_rig.open()  # The shim has TLSimu in use.
    with pytest.raises(DeviceError, match=r"TLSimu\.cti: the GenTL producer didn't start"):
        find_cameras([cached("TLSimu.cti")])


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({}, r"several cameras fit: Viky \(serial 0\), Viky \(serial 1\).*`serial`"),
        ({"serial": "7"}, r"no camera has serial '7'. Found: Viky \(serial 0\)"),
        ({"serial": "1", "model": "Triton"}, "no camera has serial '1' and model 'Triton'"),
    ],
)
def test_never_guesses_which_camera_is_meant(wanted, message):
    with pytest.raises(DeviceError, match=message):
        CameraSettings(producer=VIKY, **wanted).open()


def test_picks_by_model_and_prefers_the_makers_producer():
    own = CameraInfo("Lucid Vision", "TRI050S-P", "1", "a", "GEV", "available", "a.cti", "LUCID")
    foreign = dataclasses.replace(own, producer="b.cti", producer_vendor="Other")
    other = dataclasses.replace(own, model="PHX050S", serial="2")
    assert choose([foreign, other, own], None, "tri050") is own
    assert choose([own, foreign], None, None) is own


def test_scanning_and_other_cameras_leave_an_open_one_running():
    with closing(CameraSettings(producer=VIKY, serial="0", fps=100).open()) as first:
        assert len(find_cameras([VIKY])) == 3
        with closing(CameraSettings(producer=VIKY, serial="1", fps=100).open()) as second:
            read(second)
        with pytest.raises(DeviceError, match=r"serial 0\) can't be opened.*Close any program"):
            CameraSettings(producer=VIKY, serial="0").open()
        read(first)
        assert "disconnected" not in first.lost
    assert len(find_cameras([VIKY])) == 3


def test_imports_are_light_and_leave_the_warning_filters_alone():
    script = """
import sys, warnings
import malus.acquisition.genicam.settings
assert not {"harvesters", "genicam"} & set(sys.modules)
import numpy
before = list(warnings.filters)
import malus.acquisition.genicam.camera
assert warnings.filters == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_search_that_fails_is_not_taken_for_one_that_found_nothing(monkeypatch):
    def fail(*_):
        raise gentl.IoException("no driver")

    monkeypatch.setattr(gentl.Interface, "update_device_info_list", fail)
    with pytest.raises(DeviceError, match=r"viky\.cti: the GenTL producer failed while it looked"):
        find_cameras([VIKY])
