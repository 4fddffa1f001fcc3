"""What one command or function gives to the next keeps its meaning, or is refused."""

import numpy as np
import pytest

import malus
from malus.acquisition.simulated.mueller import instrument
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from tests.support.calibrating import run
from tests.support.running import assert_refused, command, streaming, write_config

SMALL = {"width": 32, "height": 32, "fps": 100, "bits": 12}
MUELLER, DOFP = ({"type": f"simulated_{name}"} | SMALL for name in ("mueller", "dofp"))


@pytest.fixture
def calibration(tmp_path):
    known = {"noise": 0.02, "metadata": {"validated": True}}
    malus.Calibration(*instrument((32, 32), 0), **known).save(tmp_path / "cal.h5")
    return {"calibration": "cal.h5"}


def test_a_calibration_makes_no_export_pass_for_intensities(tmp_path, calibration):
    config = write_config(tmp_path, source=MUELLER, processing=calibration)
    path = malus.capture(config, "a").path
    run("export", path, "--outputs", "mueller", "-o", tmp_path / "m.npz")
    run("export", path, "--raw", "-o", tmp_path / "raw.tif")
    run("export", path, "--outputs", "mueller_filtered", "-o", tmp_path / "filtered.mat")
    np.ones((128, 128, 16), "<f4").tofile(tmp_path / "550_MM.cod")
    causes = dict.fromkeys(("m.npz", "filtered.mat"), "doesn't apply to Mueller")
    for name, cause in (causes | {"550_MM.cod": "--kind", "raw.tif": "lack the dark"}).items():
        result = command("process", name, "--config", config, "-o", "a.npz", cwd=tmp_path)
        assert_refused(result, cause)
    replay = write_config(
        tmp_path, source={"type": "files", "path": "m.npz"}, processing=calibration
    )
    assert_refused(command("run", replay, "--headless"), "doesn't apply to Mueller")
    assert "saturated" not in run("process", tmp_path / "m.npz", "-o", tmp_path / "a.npz")


def test_a_cameras_region_and_levels_are_not_dropped_for_files(tmp_path):
    angles = np.tile([[90, 45], [135, 0]], (8, 9))[:, 1:17]
    np.save(tmp_path / "a.npy", 200 + 1000 * (1 + 0.6 * np.cos(np.radians(2 * (angles - 25)))))
    region = {"x": 1, "y": 0, "width": 16, "height": 16}
    camera = {"type": "camera", "region": region, "black_level": 200, "saturation": 3000}
    config = write_config(tmp_path, source=camera, processing={"saturation": 4095})
    words = ["process", tmp_path / "a.npy", "--config", config, "-o", tmp_path / "maps.npz"]
    for key, flag, value in (
        ("black_level", "--dark", 200),
        ("saturation", "--saturation", 3000),
        ("region", "--layout", "45,90,0,135"),
    ):
        assert_refused(command(*words), "config.yaml:", f"source.{key}", flag)
        words += [flag, value]
    run(*words)
    with np.load(tmp_path / "maps.npz") as maps:
        np.testing.assert_allclose([maps["dolp"].mean(), maps["aop"].mean()], [0.6, 25], 1e-4)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("source", "names"), [(DOFP, ["s0", "s1", "s2", "dolp"]), (MUELLER, ["mueller", "polarizance"])]
)
def test_a_recordings_dark_pixels_stay_unmeasured_when_flipped(tmp_path, source, names, stored):
    outputs = {"outputs": names} if stored else {}
    config = write_config(tmp_path, source=source | {"exposure_us": 0}, **outputs)
    maps = malus.open_recording(malus.capture(config, "dark").path)[0].maps(names)
    assert np.isnan(malus.flip(maps, "left-right")[names[-1]]).all()
    assert np.isfinite(malus.flip(dict(maps), "left-right")[names[-1]]).any()


def test_a_fill_is_never_transformed_as_a_measurement(tmp_path):
    mosaic, sections = np.full((8, 8), 255, np.uint8), {"source": DOFP, "processing": {"fill": 0}}
    with streaming(tmp_path, **sections) as (_, frames):
        filled = [next(iter(frames)), malus.demosaic(mosaic, fill=-1)]
    filled += [malus.rotate(malus.demosaic(mosaic, colour=c), 5, fill=0) for c in ("mono", "RGGB")]
    filled += [malus.open_recording(malus.capture(tmp_path / "config.yaml", "a").path)[0].maps()]
    for maps in filled:
        with pytest.raises(malus.MalusError, match="in place of NaN"):
            malus.rotate(maps, 180)
    assert np.isnan(malus.rotate(malus.demosaic(mosaic, fill=np.nan), 180)["dolp"]).all()


def test_a_frame_states_its_tolerance(tmp_path, calibration):
    with streaming(tmp_path, source=MUELLER, processing=calibration) as (_, frames):
        assert next(iter(frames)).settings["tolerance"] == pytest.approx(0.06)


def test_a_recorded_flip_reaches_a_capture_and_can_be_taken_off(tmp_path):
    with Pipeline(load_config(write_config(tmp_path, source=DOFP))) as pipeline:
        control = malus.Control(pipeline.publisher.endpoint)
        control.set_transform(flip="up-down")
        path = control.capture("a")["path"]
    original = malus.open_recording(path)[0]
    replay = write_config(tmp_path, source={"type": "files", "path": str(path)})
    again = malus.open_recording(malus.capture(replay, "b").path)[0]
    assert again.flip == "up-down"
    np.testing.assert_array_equal(again["aop"], original["aop"])
    run("process", path, "--flip", "none", "-o", tmp_path / "maps.npz")
    with np.load(tmp_path / "maps.npz") as maps:
        np.testing.assert_allclose(maps["s0"], original["s0"][::-1], 1e-6)


@pytest.mark.parametrize("per_pixel", [False, True])
def test_a_linear_analyser_comes_in_a_file(tmp_path, per_pixel):
    turns = np.radians([0, 90, 180, 270])
    A = np.stack([np.ones(4), np.cos(turns), np.sin(turns)], 1) / 2
    W = np.array([[1, 1, 1, 1], [1, -1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    M, pixels = np.diag([1, 0.5, -0.25, 0.1]), np.ones((20, 24))
    B = (A @ M[:3] @ W)[..., None, None] * pixels
    np.savez(tmp_path / "a.npz", B=B, A=pixels[..., None, None] * A if per_pixel else A, W=W)
    run("process", tmp_path / "a.npz", "--outputs", "mueller", "-o", tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as maps:
        np.testing.assert_allclose(maps["mueller"][:3, :, 5, 6], M[:3], atol=1e-6)
