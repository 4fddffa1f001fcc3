import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import scipy.io
import tifffile

import malus
from malus.acquisition.simulated.dofp import SimulatedDofpSettings
from malus.acquisition.source import Capture
from malus.kernels.memory import aligned_empty
from malus.optics.elements import polarizer
from malus.pipeline.batch import process_files
from malus.pipeline.config import Config, ProcessingSettings, load_config
from malus.pipeline.jobs import Plan
from malus.pipeline.processor import Processor
from malus.storage.inputs import ReadOptions
from tests.support import colour as oracle
from tests.support.calibrating import DOFP, calibrate
from tests.support.oracle import assert_maps_close, wrapped
from tests.support.running import assert_refused, command, streaming, write_config

SOURCE = {"type": "simulated_dofp", "width": 192, "height": 160, "bits": 12, "colour": "GRBG"}
SOURCE |= {"noise": False, "fps": 200}


@pytest.fixture(scope="module")
def camera():
    source = SimulatedDofpSettings(**SOURCE).open()
    source.read(raw := np.empty(source.info.shape, source.info.dtype), 1)
    return source, raw


def assert_true_to(maps, truth, top=0, left=0):
    """At the centres of the four coloured polarizers, and on the table beside the disc."""
    rows, columns = np.array([[17, 17, 142, 142, 80], [17, 174, 17, 174, 12]])
    s0, s1, s2 = truth[..., rows, columns]
    found = {name: values[:, rows - top, columns - left] for name, values in maps.items()}
    assert np.abs(found["s0"] - s0).max() < 2
    assert np.abs(found["dolp"] - np.hypot(s1, s2) / s0).max() < 0.01
    assert np.abs(wrapped(found["aop"] - np.degrees(np.arctan2(s2, s1)) / 2)).max() < 0.3


def process(inputs, *out, **processing):
    config = Config().with_flags(device="cpu", processing=processing)
    process_files(Plan(config, inputs, ReadOptions()), out, overwrite=True)
    return dict(np.load(out[0]))


def test_a_colour_camera_streams_turns_and_captures(tmp_path, camera):
    with streaming(tmp_path, source=SOURCE, processing={"average": 2}) as (pipeline, frames):
        first = {name: values.copy() for name, values in next(frames).items()}
        pipeline.processor.set_transform(flip="up-down")
        flipped = next(frame for frame in frames if frame.settings["flip"] == "up-down")
        flipped = {name: values[:, ::-1].copy() for name, values in flipped.items()}
    assert list(first) == ["s0", "dolp", "aop", "rgb"]
    assert_true_to(first, camera[0].truth)
    assert np.abs(first["rgb"] - oracle.srgb(first["s0"] / 2 / (4095 - 32))).max() < 1e-4
    assert_maps_close(flipped, first | {"aop": 180 - first["aop"]})

    saved = malus.capture(tmp_path / "config.yaml", "disc", average=2).path
    recording = malus.open_recording(saved)
    assert recording.colour == "GRBG"
    np.testing.assert_equal(dict(recording[1].maps()), first)
    np.testing.assert_equal(process([Path(saved)], tmp_path / "maps.npz"), first)
    with pytest.raises(malus.MalusError, match="is a colour sensor, not mono"):
        malus.open_recording(saved, colour="mono")[0]["s0"]


def test_a_real_producers_packed_colour_frames_reach_a_subscriber(tmp_path, camera_rig):
    dolp, aop = [0.2, 0.5, 0.8], [10, 70, 130]
    scene = oracle.sample(oracle.uniform((20, 48), [3000, 2000, 1000], dolp, aop), "GBRG")
    camera_rig.show(scene.round(), "BayerGB12p")
    source = camera_rig.config(region={"x": 4, "y": 8})
    with streaming(tmp_path, source=source) as (_, frames):
        frame = next(frames)
        assert frame["dolp"].shape == (3, 20, 48)
        assert np.abs(frame["dolp"].T - dolp).max() < 0.002
        assert np.abs(frame["aop"].T - aop).max() < 0.1


def test_a_region_keeps_its_colours_or_is_refused(camera):
    source, raw = camera

    def maps_at(top, left):
        part = raw[top:, left:]
        info = replace(source.info, shape=part.shape, origin=(top, left))
        processor = Processor(ProcessingSettings(), None, info, ReadOptions(), lambda a: a)
        out = processor.empty_maps(aligned_empty)
        processor.process(Capture(0, black_level=32.0), part, out, np.zeros(1, np.int32))
        return out

    for top, left in ((0, 2), (2, 4), (6, 2)):
        assert_true_to(maps_at(top, left), source.truth, top, left)
    with pytest.raises(malus.MalusError, match="even x and y"):
        maps_at(2, 1)


def test_the_command_refuses_a_colour_file_until_it_is_told_the_order(tmp_path, camera):
    cv2.imwrite(str(tmp_path / "frame.png"), camera[1])
    arguments = "process", "frame.png", "-o", "maps.npz", "--dark", 32
    assert_refused(command(*arguments, cwd=tmp_path), "frame.png", "--colour RGGB")
    done = command(*arguments, "--colour", "GRBG", "--white", "900,2000,1500", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    maps = dict(np.load(tmp_path / "maps.npz"))
    assert_true_to(maps, camera[0].truth)
    white = np.array([900, 2000, 1500])[:, None, None]
    assert np.abs(maps["rgb"] - oracle.srgb(maps["s0"] / 2 / white)).max() < 1e-4


def test_every_file_is_checked_unless_it_is_said_to_be_mono(tmp_path, camera):
    np.save(mono := tmp_path / "a.npy", np.full_like(camera[1], 100))
    np.save(colour := tmp_path / "b.npy", camera[1])
    with pytest.raises(malus.MalusError, match=r"b\.npy: looks like a colour"):
        process([mono, colour], tmp_path / "maps.npz")
    assert process([mono, colour], tmp_path / "maps.npz", colour="mono")["s0"].shape == (
        2,
        160,
        192,
    )
    with (
        pytest.raises(malus.MalusError, match="looks like a colour"),
        streaming(tmp_path, source={"type": "files", "path": "b.npy"}) as (pipeline, _),
    ):
        pipeline.wait(10)


def test_a_colour_sensor_is_calibrated_and_keeps_its_colours(tmp_path):
    source = DOFP | {"colour": "BGGR"}
    calibrate("sensor", tmp_path, source)
    sensor = malus.SensorCalibration.load(tmp_path / "cal.h5")
    camera = SimulatedDofpSettings(**source, noise=False).open()
    camera.insert(polarizer(70) * 0.6 + np.eye(4) * 0.2)
    camera.read(raw := np.empty(camera.info.shape, camera.info.dtype), 1)
    assert np.abs(malus.demosaic(raw, colour="BGGR", dark=32)["dolp"] - 0.6).max() > 0.03
    maps = malus.demosaic(raw, colour="BGGR", sensor=sensor)
    assert np.abs(maps["dolp"] - 0.6).max() < 0.01
    assert np.abs(maps["aop"] - 70).max() < 0.5
    assert np.abs(maps["s0"] / maps["s0"][1] - [[[0.7]], [[1]], [[0.6]]]).max() < 0.01


def test_each_writer_keeps_the_colours(tmp_path, camera):
    np.save(tmp_path / "frame.npy", camera[1])
    paths = [tmp_path / f"maps.{ending}" for ending in ("npz", "mat", "ome.tif", "png", "mp4")]
    settings = {"colour": "GRBG", "dark": 32, "white": [1400, 2000, 1200]}
    maps = process([tmp_path / "frame.npy"], *paths, **settings)
    np.testing.assert_equal(scipy.io.loadmat(paths[1])["aop"], maps["aop"])
    with tifffile.TiffFile(paths[2]) as tiff:
        names = re.findall('Channel [^>]*Name="(.*?)"', tiff.ome_metadata)
        np.testing.assert_equal(tiff.asarray()[names.index("aop[B] (deg)")], maps["aop"][2])
    (film := cv2.VideoCapture(str(paths[4]))).grab()
    red = 255 * maps["rgb"][::-1, 17, 17]
    assert red[2] > 2 * red[0]
    for picture in (cv2.imread(str(paths[3])), film.retrieve()[1]):
        # The picture is at the top right, with the red polarizer in its top left corner.
        height, width = picture.shape[:2]
        corner = picture[: height // 8, 3 * width // 4 : 13 * width // 16]
        assert (np.abs(corner - red).max(-1) < 12).sum() > 500
    film.release()


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"processing": {"colour": "RGB"}}, "RGGB"),
        ({"processing": {"white": [1, 2]}}, "three for red"),
        ({"processing": {"colour": "RGGB"}, "source": {"type": "simulated_mueller"}}, "apply"),
    ],
)
def test_mistakes_in_a_config_are_refused(tmp_path, sections, words):
    with pytest.raises(malus.MalusError, match=words):
        load_config(write_config(tmp_path, **sections))
