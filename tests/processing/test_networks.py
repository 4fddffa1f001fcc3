import itertools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy import ndimage

import malus
from malus.processing import models, network
from tests.support import oracle
from tests.support.networks import needs_runtime, runtime, scene, scores  # noqa: F401
from tests.support.running import assert_refused, command, streaming

pytestmark = needs_runtime
both = pytest.mark.parametrize("method", models.SHIPPED)
LAYOUTS = [(a[:2], a[2:]) for a in itertools.permutations((0, 45, 90, 135))]
FOUR = ("i0", "i45", "i90", "i135")


def uniform(s0, dolp, aop, shape, layout=oracle.SONY):
    return oracle.sample_mosaic(oracle.malus_law(np.full(shape, float(s0)), dolp, aop), layout)


def assert_measures(maps, s0, dolp, aop):
    assert np.abs(maps["s0"] / s0 - 1).max() < 1e-4
    assert np.abs(maps["dolp"] - dolp).max() < 1e-4
    assert dolp < 0.05 or np.abs(oracle.wrapped(maps["aop"] - aop)).max() < 0.01


@both
def test_uniform_scenes_are_exact_at_any_angle_exposure_and_size(method):
    random = np.random.default_rng(0)
    sizes = [(2, 2), (3, 2), (2, 19), (5, 7), *random.integers(2, 40, (40, 2))]
    for size, dolp in zip(sizes, itertools.cycle((0, 0.05, 0.3, 0.7, 1)), strict=False):
        truth = 10 ** random.uniform(-6, 7), dolp, random.uniform(0, 180)
        assert_measures(malus.demosaic(uniform(*truth, size), method=method), *truth)


@both
@pytest.mark.parametrize(("bits", "dtype"), [(4, np.uint8), (8, np.uint8), (16, np.uint16)])
def test_uniform_whole_numbers_give_the_cell_s_own_values(method, bits, dtype):
    mosaic = uniform(2**bits * 0.9, 0.45, 112, (21, 30)).round().astype(dtype)
    expected = oracle.demosaic(mosaic)
    maps = malus.demosaic(mosaic, (*FOUR, "dolp", "aop"), method)
    oracle.assert_maps_close(maps, expected, degrees=0.01, fraction=1e-5 * 2**bits)


@both
def test_noise_does_not_bias_a_uniform_scene(method):
    random = np.random.default_rng(1)
    for dolp, aop, electrons in ((0.06, 20, 8000), (0.3, 100, 2000), (0.9, 152, 4000)):
        mosaic = random.poisson(uniform(electrons, dolp, aop, (160, 160)))
        maps = malus.demosaic(mosaic.astype(np.uint16), ("s0", "s1", "s2"), method)
        s0, s1, s2 = (values.mean() for values in maps.values())
        assert abs(s0 / electrons - 1) < 0.002
        assert abs(np.hypot(s1, s2) / s0 - dolp) < 0.005
        assert abs(oracle.wrapped(np.degrees(np.arctan2(s2, s1)) / 2 - aop)) < 0.5


@both
def test_every_layout_is_a_trained_one_relabelled(method):
    mosaic = oracle.sample_mosaic(scene(5, (31, 37)))

    def by_place(mosaic, layout):
        maps = malus.demosaic(mosaic, FOUR, method, layout=layout)
        return np.array([[maps[f"i{angle}"] for angle in row] for row in layout])

    expected = {
        (1, 1): by_place(mosaic, oracle.SONY),
        (0, 1): by_place(mosaic, ((0, 90), (45, 135))),
        (1, 0): by_place(mosaic.T, ((0, 90), (45, 135))).transpose(1, 0, 3, 2),
    }
    for layout in LAYOUTS:
        flat = uniform(700, 0.6, 33, (7, 9), layout)
        assert_measures(malus.demosaic(flat, method=method, layout=layout), 700, 0.6, 33)
        (crossed,) = np.argwhere(np.array(layout) == (layout[0][0] + 90) % 180)
        np.testing.assert_array_equal(by_place(mosaic, layout), expected[tuple(crossed)])


@both
def test_every_layout_beats_bilinear_on_a_real_scene(data, method):
    folder = data / "scenes" / "test" / "zhang_building1"
    images = {
        a: cv2.imread(str(folder / f"{a}.png"), 0)[:161, :161] / 255 for a in (0, 45, 90, 135)
    }
    for layout in LAYOUTS:
        mosaic = oracle.sample_mosaic(images, layout)
        found = scores(malus.demosaic(mosaic, method=method, layout=layout), images)
        plain = scores(oracle.demosaic(mosaic, "bilinear", layout), images)
        assert found[0] > plain[0] and found[1] > plain[1] and found[2] < plain[2], layout


@both
def test_tiles_leave_no_seams(runtime, monkeypatch, method):  # noqa: F811
    """Against one run of the whole frame, mirrored further than the network can see."""
    mosaic = oracle.sample_mosaic(scene(1, (91, 101))).astype(np.float32)
    cells = models.find_model(method, oracle.SONY).cells(
        np.pad(mosaic, [(30, 31), (30, 31)], "reflect")
    )
    whole = cells.transpose(0, 3, 1, 4, 2).reshape(4, 152, 162)[:, 30:-31, 30:-31]
    monkeypatch.setattr(network, "_choose_tile_side", lambda *_: 60)
    maps = runtime(malus.demosaic, mosaic, FOUR, method)
    assert np.abs(np.array(list(maps.values())) - whole).max() < 1e-5


@both
def test_an_unmeasured_pixel_spoils_no_more_than_with_difference(method):
    clean = oracle.sample_mosaic(scene(2))
    mosaic, count = clean.copy(), np.zeros(1, np.int32)
    mosaic[30, 31], mosaic[70, 80], mosaic[0, 111] = 5, np.nan, np.inf
    outputs = ("s0", "dolp", "aop", "saturated")
    maps = malus.demosaic(mosaic, outputs, method, saturation=5, count=count)
    plain, unspoilt = (
        malus.demosaic(mosaic, outputs, "difference", saturation=5),
        malus.demosaic(clean, outputs, method),
    )
    near = ndimage.maximum_filter(mosaic != clean, 25, mode="mirror")
    assert count[0] == plain["saturated"].sum() > 0 and np.isnan(maps["dolp"][70, 80])
    for name in outputs:
        np.testing.assert_array_equal(maps[name], np.where(near, plain[name], unspoilt[name]))


@both
def test_dark_sensor_calibration_and_packing_come_first(runtime, method):  # noqa: F811
    random, shape = np.random.default_rng(3), (41, 46)
    ideal = np.tile(oracle.SONY, (21, 23))[:41]
    offset, gain = random.normal(60, 5, shape), random.normal(1, 0.02, shape)
    angle, contrast = ideal + random.normal(0, 1, shape), random.uniform(0.98, 0.995, shape)
    sensor = malus.SensorCalibration(offset, gain, contrast, angle)
    light = 1500 * gain * (1 + 0.5 * contrast * np.cos(2 * np.radians(angle - 70)))
    words = (offset + light).round().astype(np.uint16)
    words[20, 20] = 4095
    even, odd = words[:, ::2], words[:, 1::2]
    packed = np.stack([even & 255, even >> 8 | (odd & 15) << 4, odd >> 4], -1).astype(np.uint8)
    maps = runtime(
        malus.demosaic, packed.reshape(41, -1), None, method, sensor=sensor, packing="12p"
    )
    assert np.isnan(maps["dolp"]).sum() == 49
    assert np.nanmax(abs(maps["dolp"] - 0.5)) < 0.002
    assert np.nanmax(abs(maps["aop"] - 70)) < 0.1


def test_black_is_not_measured_and_threads_agree():
    for method in models.SHIPPED:
        maps = malus.demosaic(np.zeros((8, 8), np.uint8), method=method)
        assert not maps["s0"].any() and np.isnan(maps["dolp"]).all()
    mosaic = oracle.sample_mosaic(scene(4, (400, 380)))
    with ThreadPoolExecutor(3) as pool:
        first, *rest = pool.map(lambda _: malus.demosaic(mosaic, method="learned"), range(3))
    np.testing.assert_equal(rest, [first] * 2)


def test_the_shipped_networks_score_as_the_manual_says(data):
    found = {"learned": [], "forknet": []}
    for folder in (data / "scenes" / "test").iterdir():
        images = {a: cv2.imread(str(folder / f"{a}.png"), -1) for a in (0, 45, 90, 135)}
        images = {
            a: (image[..., 1] if image.ndim == 3 else image) / np.iinfo(image.dtype).max
            for a, image in images.items()
        }
        for method, each in found.items():
            each.append(scores(malus.demosaic(oracle.sample_mosaic(images), method=method), images))
    manual = (Path(__file__).parents[2] / "docs" / "networks.md").read_text(encoding="utf-8")
    for method, each in found.items():
        row = next(line for line in manual.splitlines() if line.startswith(f"| `{method}` |"))
        stated = [float(cell) for cell in row.split("|")[2:5]]
        np.testing.assert_allclose(np.mean(each, 0), stated, atol=0.011)


@both
def test_shipped_weights_are_small_and_name_no_path(method):
    content = models.model_path(method).read_bytes()
    assert len(content) < 2_000_000
    assert b"site-packages" not in content and b".py" not in content


def test_running_needs_no_torch_and_leaves_no_telemetry(tmp_path):
    program = (
        "import sys, numpy, malus; malus.demosaic(numpy.ones((8, 8)), method='learned');"
        "assert 'torch' not in sys.modules"
    )
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    kept = {key: value for key, value in os.environ.items() if not key.startswith("ORT_")}
    subprocess.run([sys.executable, "-c", program], env=kept | home, check=True)
    assert not list(tmp_path.iterdir())


def test_mistakes(tmp_path, monkeypatch):
    mosaic, path = np.ones((8, 8)), tmp_path / "mine.onnx"
    with pytest.raises(malus.MalusError, match="Did you mean 'learned'"):
        malus.demosaic(mosaic, method="learnt")
    with pytest.raises(malus.MalusError, match="for mono sensors"):
        malus.demosaic(mosaic, method="learned", colour="RGGB")
    with pytest.raises(malus.MalusError, match=r"mine\.onnx: can't be read"):
        malus.demosaic(mosaic, method=path)
    whole = models.model_path("learned").read_bytes()
    for content, cause in (
        (b"", "empty"),
        (whole[:5000], "cut short"),
        (whole.replace(b'"version": 1', b'"version": 2'), "newer Malus"),
        (bytes((64 << 20) + 1), "limit"),
    ):
        path.write_bytes(content)
        with pytest.raises(malus.MalusError, match=rf"mine\.onnx: .*{cause}"):
            malus.demosaic(mosaic, method=str(path))
    (sony := tmp_path / "sony.onnx").write_bytes(whole)
    with pytest.raises(malus.MalusError, match=r"sony\.onnx was trained for the layout"):
        malus.demosaic(mosaic, method=sony, layout=[[0, 45], [90, 135]])
    path.write_bytes(whole)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(malus.MalusError, match="learned extra"):
        malus.demosaic(mosaic, method=path)


def test_a_live_run_keeps_its_model_in_the_recording(runtime, tmp_path):  # noqa: F811
    mosaic = (oracle.sample_mosaic(scene(6)) * 4000).astype(np.uint16)
    np.save(tmp_path / "frame.npy", mosaic)
    model = shutil.copy(models.model_path("learned"), tmp_path / "mine.onnx")
    source = {"type": "files", "path": "frame.npy", "fps": 50, "loop": True}
    settings = {"source": source, "processing": {"method": "mine.onnx"}, "device": runtime.device}
    with streaming(tmp_path, **settings) as (pipeline, frames):
        model.unlink()
        live = {name: values.copy() for name, values in next(frames).items()}
        frames.close()
        saved = pipeline.capture("a").path
    expected = malus.demosaic(mosaic, method="learned")
    oracle.assert_maps_close(live, expected, degrees=0.01, fraction=0.01)
    np.testing.assert_equal(live, dict(runtime(malus.demosaic, mosaic, method="learned")))
    np.testing.assert_equal(dict(malus.open_recording(saved)[0].maps()), live)


def test_the_command(tmp_path):
    np.save(frame := tmp_path / "frame.npy", mosaic := oracle.sample_mosaic(scene(7)))
    result = command("process", frame, "-o", tmp_path / "maps.npz", "--method", "forknet")
    assert result.returncode == 0, result.stderr
    expected = malus.demosaic(mosaic, method="forknet")
    np.testing.assert_equal(dict(np.load(tmp_path / "maps.npz")), expected)
    refused = command("process", frame, "-o", tmp_path / "b.npz", "--method", "gone.onnx")
    assert_refused(refused, "gone.onnx")


@pytest.mark.parametrize("average", [1, 3])
def test_a_stop_abandons_the_frame_under_way_and_counts_it(tmp_path, monkeypatch, average):
    source = {"type": "simulated_dofp", "width": 128, "height": 128, "fps": 50}
    processing, tiles, real = {"method": "learned", "average": average}, [], models.Model.cells

    def slow(*given):
        tiles.append(time.sleep(0.05))
        return real(*given)

    with streaming(tmp_path, source=source, processing=processing) as (pipeline, frames):
        next(frames)
        monkeypatch.setattr(network, "_CPU_TILE", 4)
        monkeypatch.setattr(models.Model, "cells", slow)
        while len(tiles) < 20:
            time.sleep(0.01)
    final = pipeline.statistics()
    pipeline.wait(0)
    own = sum(final.dropped.get(cause, 0) for cause in ("busy", "stopped", "averaging"))
    assert len(tiles) < 32 * 32 and final.acquired == final.published * average + own
