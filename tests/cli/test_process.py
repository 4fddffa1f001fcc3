import json

import cv2
import numpy as np
import pytest

import malus
from malus.errors import FileError
from malus.pipeline.batch import process_files
from malus.pipeline.config import Config
from malus.pipeline.jobs import Plan
from malus.storage.inputs import ReadOptions
from tests.support import oracle, specimen
from tests.support.calibrating import run
from tests.support.running import assert_refused, command, write_config


def processed(folder, *arguments):
    result = command("process", *arguments, "-o", "maps.npz", "--overwrite", cwd=folder)
    assert result.returncode == 0, result.stderr
    with np.load(folder / "maps.npz") as file:
        return dict(file)


def test_a_lone_image_is_a_sony_mosaic_clipped_at_its_full_scale(tmp_path):
    mosaic = np.random.default_rng(0).integers(100, 4000, (30, 40), np.uint16)
    mosaic[10, 10] = 4095
    cv2.imwrite(str(tmp_path / "frame.png"), mosaic)
    maps, expected = processed(tmp_path, "frame.png"), oracle.demosaic(mosaic)
    assert list(maps) == ["s0", "dolp", "aop"]
    clipped = oracle.dilate_by_default_filter(mosaic == 4095)
    expected["dolp"][clipped] = expected["aop"][clipped] = np.nan
    oracle.assert_maps_close(maps, expected, full_scale=4095)
    assert np.isfinite(processed(tmp_path, "frame.png", "--saturation", 65535)["dolp"]).all()


def test_a_config_and_flags_set_the_processing(tmp_path):
    frames, layout = np.random.default_rng(1).uniform(50, 99, (5, 12, 20)), [[0, 135], [45, 90]]
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate(frames[:4]):
        np.save(tmp_path / "frames" / f"{index}.npy", frame)
    np.save(tmp_path / "dark.npy", frames[4] / 10)
    processing = {"layout": layout, "method": "bicubic", "dark": "dark.npy"}
    config = write_config(tmp_path, processing=processing, outputs=["s1"])
    maps = processed(
        tmp_path, "frames", "--config", config, "--method", "superpixel", "--average", 2
    )
    means = frames[:4].reshape(2, 2, 12, 20).mean(1) - frames[4] / 10
    expected = [oracle.demosaic(mean, "superpixel", layout)["s1"] for mean in means]
    np.testing.assert_allclose(maps["s1"], expected, atol=1e-4)


def test_intensities_and_mueller_images(tmp_path):
    M, (A, W) = (
        specimen.mueller((40, 50)),
        oracle.polarimeter(np.random.default_rng(2), size=(40, 50)),
    )
    np.save(tmp_path / "b.npy", oracle.intensities(A, M, W))
    np.save(tmp_path / "m.npy", oracle.stack(M))
    malus.Calibration(A, W).save(tmp_path / "cal.h5")
    turned = oracle.decompose(specimen.mueller((40, 50), 30, 90))
    flags = ("--flip", "left-right", "--rotate", 30, "--outputs", "fast_axis,entropy")
    for arguments in (("b.npy", "--calibration", "cal.h5"), ("m.npy", "--kind", "mueller")):
        maps = processed(tmp_path, *arguments, *flags)
        oracle.assert_maps_close(
            maps, turned, np.isfinite(maps["entropy"]), degrees=0.1, fraction=3e-3
        )
        assert np.isfinite(maps["entropy"]).mean() > 0.7
    assert_refused(command("process", "m.npy", "-o", "x.npz", cwd=tmp_path), "m.npy", "--kind")
    assert_refused(
        command("process", "b.npy", "--kind", "intensities", "-o", "x.npz", cwd=tmp_path),
        "calibration",
    )


def test_files_on_each_back_end(backend, tmp_path):
    M = np.stack([specimen.mueller((20, 30), angle) for angle in (0, 50, 100, 150)])
    np.savez(tmp_path / "in.npz", mueller=M)
    config = Config(device=backend.device, outputs=["fast_axis", "eigenvalues"])
    process_files(Plan(config, [tmp_path / "in.npz"], ReadOptions()), [tmp_path / "out.npz"])
    with np.load(tmp_path / "out.npz") as file:
        for index, matrices in enumerate(M):
            oracle.assert_maps_close(
                {name: file[name][index] for name in file}, oracle.decompose(matrices)
            )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["0.png", "cut.png", "-o", "maps.npz", "-o", "maps.mat"], ["cut.png"]),
        (["absent.png", "-o", "maps.npz"], ["absent.png"]),
        (["0.png", "-o", "cut.png"], ["exists", "--overwrite"]),
        (["0.png", "-o", "0.png", "--overwrite"], ["0.png", "input"]),
        (["0.png", "-o", "maps.xls"], [".npz"]),
        (["0.png", "-o", "maps.npz", "--average", 2], ["groups of 2"]),
        (["0.png", "-o", "maps.npz", "--method", "cubic"], ["--method", "'bicubic'"]),
        (["0.png", "-o", "maps.npz", "--binning", 2], ["binning", "mosaics"]),
    ],
)
def test_mistakes_are_short_and_leave_nothing(tmp_path, arguments, words):
    cv2.imwrite(
        str(tmp_path / "0.png"), np.random.default_rng(3).integers(0, 99, (64, 64), np.uint8)
    )
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:-500])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert_refused(command("process", *arguments, cwd=tmp_path), *words)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_dark_or_a_calibration_is_never_overwritten_but_its_neighbour_is(tmp_path):
    A, W = oracle.polarimeter(np.random.default_rng(2))
    np.savez(tmp_path / "aw.npz", A=A, W=W)
    (tmp_path / "aw.json").write_text(json.dumps({"A": A.tolist(), "W": W.tolist()}))
    np.savez(tmp_path / "b.npz", B=np.full((4, 4, 20, 30), 100.0))
    np.savez(tmp_path / "dark.npz", dark=np.ones((20, 30)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def process(calibration, out):
        flags = ["--calibration", calibration, "--dark", tmp_path / "dark.npz", "--overwrite"]
        run("process", tmp_path / "b.npz", *flags, "-o", tmp_path / out)

    for name in ("aw.npz", "dark.npz"):
        with pytest.raises(FileError, match=f"{name}: is an input"):
            process(tmp_path / "aw.npz", name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    process(tmp_path, "aw.npz")
    with np.load(tmp_path / "aw.npz") as maps:
        assert "intensity" in maps


def test_one_command_turns_a_labs_scan_into_maps_and_a_picture(data, tmp_path):
    scan = data / "mueller" / "horao_scan"
    maps = processed(tmp_path, scan, "-o", "maps.png")
    with np.load(scan / "libmpMuelMat_output.npz") as lab:
        assert (np.abs(maps["linear_retardance"] - lab["linR"]) < 0.05).mean() >= 0.995
    assert cv2.imread(str(tmp_path / "maps.png")).std() > 30
