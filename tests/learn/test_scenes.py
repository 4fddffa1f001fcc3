"""From the files that people have to the scores and times that they are told."""

from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

import malus
from malus.learn import evaluation
from malus.learn.scenes import find_scenes, read_scene
from tests.support.controllers import ElliptecBus, connect  # noqa: F401
from tests.support.polarimeters import shipped
from tests.support.running import command, write_config

ANGLES = (0, 45, 90, 135)
BYTES = np.random.default_rng(0).integers(0, 256, (4, 80, 83), np.uint8)


def saved(folder, images, ending="tif", write=tifffile.imwrite, **options):
    folder.mkdir(exist_ok=True)
    for angle, image in zip(ANGLES, images, strict=True):
        write(folder / f"{angle}.{ending}", image, **options)
    return folder


@pytest.mark.parametrize(("bits", "dtype"), [(8, "u1"), (10, "u2"), (12, "u2"), (12, "i8")])
def test_the_type_that_holds_a_scene_does_not_raise_its_score(tmp_path, bits, dtype):
    truth = 0.8 * BYTES / 255
    saved(tmp_path / "floats", truth, "npy", np.save)
    saved(tmp_path / "counts", (truth * (2**bits - 1)).round().astype(dtype), "npy", np.save)
    first, second = (
        evaluation.evaluate([path], {"": "bilinear"}, list)[""].scores.s0_db
        for path in find_scenes(tmp_path)
    )
    assert first == pytest.approx(second, abs=0.05)


def test_a_palette_is_looked_up(tmp_path):
    palette = np.tile(257 * np.arange(256, dtype=np.uint16)[::-1], (3, 1))
    scene = read_scene(saved(tmp_path, ~BYTES, colormap=palette))
    np.testing.assert_allclose(scene, BYTES / 255, atol=1e-6)


def test_stacks_and_complex_numbers_are_refused(tmp_path):
    with pytest.raises(malus.MalusError, match=r"\(5, 80, 83\), but must be single"):
        read_scene(saved(tmp_path / "stacks", BYTES[:, None].repeat(5, 1)))
    with pytest.raises(malus.MalusError, match=r"0\.npy: holds complex"):
        read_scene(saved(tmp_path / "complex", BYTES + 1j, "npy", np.save))


def test_no_kernel_is_built_while_the_clock_runs(tmp_path, monkeypatch):
    calls = []

    def demosaic(mosaic, **keywords):
        calls.append((mosaic.shape, mosaic.strides))
        return malus.demosaic(mosaic, **keywords)

    def clock():
        """A second passes for each kind of frame that is new."""
        return len(set(calls))

    monkeypatch.setattr(evaluation, "demosaic", demosaic)
    monkeypatch.setattr(evaluation, "time", SimpleNamespace(perf_counter=clock))
    paths = [saved(tmp_path / str(width), BYTES[..., :width]) for width in (80, 83)]
    assert evaluation.evaluate(paths, {"": "bilinear"}, list)[""].ms_per_megapixel == 0


def test_a_capture_that_was_exported_is_a_scene(camera_rig, connect, tmp_path):  # noqa: F811
    truth, bus = BYTES[..., :80].astype(np.uint16) * 16, connect(ElliptecBus)
    camera_rig.show(lambda _: truth[round(bus.degrees("0") / 45) % 4], "Mono16")
    config, channels = shipped("polarizer"), {"axis": {"address": 0}}
    mount = {"type": "elliptec", "port": bus.port, "channels": channels, "settle_ms": 1}
    config["source"] |= {"camera": camera_rig.config(exposure_us=5000), "devices": {"m": mount}}
    recording = malus.capture(write_config(tmp_path, **config), "cup").path
    result = command("export", recording, "-o", tmp_path / "cup.npz")
    assert result.returncode == 0, result.stderr
    [path] = find_scenes(tmp_path / "cup.npz")
    np.testing.assert_allclose(read_scene(path), truth / truth.max(), atol=1e-6)
