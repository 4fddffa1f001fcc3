import sys
import threading
import time
from itertools import cycle, islice, pairwise

import numpy as np
import pytest

import malus
from malus.errors import ConfigError, DeviceError, FileError
from malus.kernels import launch
from malus.pipeline.config import load_config
from malus.pipeline.darks import record_dark
from malus.pipeline.engines import choose_engine
from malus.pipeline.live import Pipeline
from tests.support import oracle
from tests.support.gentl import VIKY
from tests.support.running import streaming, write_config

DOFP = {"type": "simulated_dofp", "width": 240, "height": 200, "fps": 50, "bits": 12}
MUELLER = {"type": "simulated_mueller", "width": 72, "height": 64, "fps": 50, "bits": 16}


def mosaic_files(folder, n):
    frames = np.random.default_rng(0).integers(0, 256, (n, 20, 36), np.uint8)
    for index, frame in enumerate(frames):
        np.save(folder / f"frame{index}.npy", frame)
    return frames, {"type": "files", "path": "frame*.npy"}


def test_every_file_arrives_in_order_however_slow_the_subscriber(backend, tmp_path):
    mosaics, source = mosaic_files(tmp_path, 150)
    with streaming(tmp_path, source=source, device=backend.device) as (pipeline, subscriber):
        time.sleep(0.3)
        frames = list(subscriber)
        assert pipeline.wait(5)
    assert [(f.sequence, f.frame_id) for f in frames] == [(i, i) for i in range(150)]
    for frame, mosaic in zip(frames, mosaics, strict=True):
        expected = oracle.demosaic(mosaic)
        clipped = oracle.dilate_by_default_filter(mosaic == 255)
        expected["dolp"][clipped] = np.nan
        maps = {name: frame[name] for name in ("s0", "dolp")}
        oracle.assert_maps_close(maps, expected, full_scale=255)
        assert (frame.saturated, frame.dropped, frame.dark_applied) == (clipped.sum(), {}, False)
    assert pipeline.engine.name.startswith(backend.device)
    if backend.name == "cuda-on-host":
        assert sys.modules["cupy"].registered == {}


def test_large_frames_stream_from_buffers_that_are_made_after_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("malus.pipeline.live._MAX_PREFAULTED_RAW_BYTES", 0)
    mosaics, source = mosaic_files(tmp_path, 20)
    with streaming(tmp_path, source=source, outputs="s0") as (_, subscriber):
        for frame, mosaic in zip(subscriber, mosaics, strict=True):
            np.testing.assert_array_equal(frame["s0"], malus.demosaic(mosaic)["s0"])


def test_the_simulated_camera_shows_its_truth(backend, tmp_path):
    with streaming(tmp_path, source=DOFP, device=backend.device) as (pipeline, subscriber):
        frame, (s0, s1, s2) = next(iter(subscriber)), pipeline.source.truth
    assert np.median(np.abs(frame["s0"] / s0 - 1)) < 0.01
    assert np.median(np.abs(frame["dolp"] - np.hypot(s1, s2) / s0)) < 0.015
    for angle, (row, column) in {
        0: (21, 21),
        45: (21, 218),
        90: (178, 218),
        135: (178, 21),
    }.items():
        patch = frame["aop"][row - 5 : row + 5, column - 5 : column + 5]
        assert oracle.wrapped(malus.angle_mean(patch) - angle) < 0.3
    assert frame.exposure_us == 5000
    assert frame.settings["min_signal"] > 0


def test_a_live_transform_shows_the_turned_specimen(backend, tmp_path):
    source = MUELLER | {"noise": False, "width": 144, "height": 128}
    sections = {"processing": {"transform": {"rotate": 20}, "average": 2}, "device": backend.device}
    sections["outputs"] = ["intensity", "linear_retardance", "slow_axis"]
    with streaming(tmp_path, source=source, **sections) as (pipeline, subscriber):
        frames = iter(subscriber)
        seen = {20: next(frames)}
        for angle in (90, -47.5, 180):
            pipeline.processor.set_transform(angle)
            compiled = launch._compile.cache_info().misses
            seen[angle] = next(frame for frame in frames if frame.settings["rotate"] == angle)
            assert launch._compile.cache_info().misses == compiled
    for angle, frame in seen.items():
        turned = pipeline.config.source.model_copy(update={"specimen_angle": angle}).open()
        truth = oracle.decompose(turned.truth)
        assert np.nanmedian(oracle.wrapped(frame["slow_axis"] - truth["slow_axis"])) < 0.1
        assert np.nanmedian(np.abs(frame["intensity"] / truth["intensity"] - 1)) < 2e-3
        assert (frame.calibrated, frame.calibration) == (True, pipeline.processor.calibration.hash)


def test_averaging_and_binning_lower_the_noise(tmp_path):
    errors = []
    for processing in ({}, {"average": 4}, {"average": 4, "binning": 2}):
        source = MUELLER | {"width": 400, "height": 400}
        with streaming(tmp_path, source=source, processing=processing, outputs="mueller") as (
            pipeline,
            frames,
        ):
            M, n = next(iter(frames))["mueller"], processing.get("binning", 1)
            truth = pipeline.source.truth.reshape(4, 4, 400 // n, n, 400 // n, n).mean((3, 5))
        errors.append(np.std(M - truth))
    np.testing.assert_allclose(np.array(errors) / errors[0], [1, 1 / 2, 1 / 4], rtol=0.05)


def test_frames_lost_to_slow_processing_are_counted(tmp_path):
    with streaming(tmp_path, source=DOFP | {"fps": 500}) as (pipeline, subscriber):
        process = pipeline.processor.process
        pipeline.processor.process = lambda *arguments: (time.sleep(0.02), process(*arguments))[1]
        frames = list(islice(subscriber, 30))
    final = pipeline.statistics()
    assert final.dropped["busy"] > 50
    assert final.acquired + final.dropped.get("overrun", 0) == final.published + sum(
        final.dropped.values()
    )
    assert 0 < frames[-1].frame_id - frames[-1].sequence <= sum(frames[-1].dropped.values())


@pytest.mark.parametrize("average", [1, 3])
def test_lost_equals_the_gap_in_frame_ids_that_skipped_frames_leave(tmp_path, average):
    sections = {"source": DOFP | {"fps": 500}, "processing": {"average": average}}
    with (
        streaming(tmp_path, **sections) as (pipeline, every_frame),
        malus.Subscriber(pipeline.publisher.endpoint, timeout=20, max_fps=30) as newest,
    ):
        process, read = pipeline.processor.process, pipeline.source.read
        pipeline.processor.process = lambda *given: (time.sleep(0.004), process(*given))[1]
        delays_s = cycle([0] * 20 + [0.04])  # Long enough for the camera's buffers to overrun.
        pipeline.source.read = lambda *given: (time.sleep(next(delays_s)), read(*given))[1]
        received = [[], []]
        for exposure_us in range(1000, 1012):  # Each change discards an incomplete average.
            pipeline.source.adjust(exposure_us=exposure_us)
            received[0] += islice(every_frame, 4)
            received[1].append(next(newest))
    for frames in received:
        for before, frame in pairwise(frames):
            assert frame.frame_id - before.frame_id == average * (frame.skipped + 1) + frame.lost
        assert sum(frame.lost for frame in frames) > 10
    assert {"busy", "overrun"} <= pipeline.statistics().dropped.keys()


@pytest.mark.parametrize("stage", ["source.read", "processor.process", "publisher.publish"])
def test_a_failure_in_any_thread_ends_the_run(tmp_path, stage):
    def fail(*arguments):
        raise DeviceError("the cable melted")

    with Pipeline(load_config(write_config(tmp_path, source=DOFP))) as pipeline:
        part, method = stage.split(".")
        setattr(getattr(pipeline, part), method, fail)
        with pytest.raises(DeviceError, match="melted"):
            pipeline.wait(10)


@pytest.mark.parametrize("stage", ["malus-compute", "malus-acquire"])
def test_ctrl_c_between_the_starts_of_its_threads_does_not_hang(tmp_path, monkeypatch, stage):
    def start(thread, start=threading.Thread.start):
        if thread.name == stage:
            raise KeyboardInterrupt
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        Pipeline(load_config(write_config(tmp_path, source=DOFP)))


def test_a_file_that_goes_bad_ends_the_run_with_its_name(tmp_path):
    _, source = mosaic_files(tmp_path, 5)
    config = write_config(tmp_path, source=source | {"fps": 5})
    with Pipeline(load_config(config)) as pipeline:
        (tmp_path / "frame4.npy").write_bytes(b"")
        with pytest.raises(FileError, match=r"frame4.npy"):
            pipeline.wait(10)


def test_cuda_without_a_gpu_is_an_error_and_auto_is_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert choose_engine("auto").name.startswith("cpu")
    with pytest.raises(DeviceError, match=r"no GPU.*cuda12"):
        choose_engine("cuda")


def test_a_real_producer_streams(tmp_path):
    from malus.acquisition.genicam.discovery import find_cameras

    source = {"type": "camera", "producer": str(VIKY), "serial": find_cameras([VIKY])[0].serial}
    with streaming(tmp_path, source=source, outputs=["s0"]) as (pipeline, subscriber):
        frames = list(islice(subscriber, 3))
    assert frames[0]["s0"].shape == pipeline.source.info.shape
    assert frames[0]["s0"].std() > 0
    assert frames[0].frame_id < frames[1].frame_id < frames[2].frame_id


@pytest.mark.parametrize(
    ("pixel_format", "bits"),
    [
        ("Mono8", 8),
        ("Mono10", 10),
        ("Polarized10p", 10),
        ("Mono10Packed", 10),
        ("PolarizeMono12", 12),
        ("PolarizeMono12p", 12),
        ("PolarizeMono12Packed", 12),
        ("Mono14", 14),
        ("Mono14p", 14),
        ("PolarizedMono16", 16),
    ],
)
def test_a_scene_in_each_pixel_format_reaches_a_subscriber(
    camera_rig, tmp_path, pixel_format, bits
):
    aop = np.linspace(10, 170, 64) + np.zeros((32, 1))
    scene = oracle.sample_mosaic(oracle.malus_law(np.full(aop.shape, 2.0**bits), 0.6, aop))
    camera_rig.show(np.rint(scene).astype(np.uint16), pixel_format)
    with streaming(tmp_path, source=camera_rig.config()) as (_, subscriber):
        frame = next(iter(subscriber))
    inner = np.s_[:, 2:-2]
    assert np.abs(frame["dolp"] - 0.6)[inner].max() < 0.01
    assert oracle.wrapped(frame["aop"] - aop)[inner].max() < 0.5


@pytest.mark.parametrize(("y", "x"), [(0, 1), (1, 0), (3, 5)])
def test_an_odd_offset_leaves_the_angles_alone(camera_rig, tmp_path, y, x):
    sensor = oracle.sample_mosaic(oracle.malus_law(np.full((40, 40), 200.0), 0.5, 20))
    camera_rig.show(np.rint(sensor[y : y + 32, x : x + 32]).astype(np.uint16))
    with streaming(tmp_path, source=camera_rig.config(region={"x": x, "y": y})) as (_, subscriber):
        np.testing.assert_allclose(next(iter(subscriber))["aop"], 20, atol=0.3)


def test_an_unplug_shows_as_a_gap(camera_rig, tmp_path):
    camera_rig.show(np.full((32, 32), 99, np.uint16))
    with streaming(tmp_path, source=camera_rig.config()) as (_, subscriber):
        frames = iter(subscriber)
        before = next(frames)
        camera_rig.unplug()
        time.sleep(0.7)
        camera_rig.plug_in()
        after = next(frame for frame in frames if "disconnected" in frame.dropped)
    assert after.frame_id - before.frame_id > after.sequence - before.sequence
    assert after.lost_total - before.lost_total == (
        after.frame_id - before.frame_id - (after.sequence - before.sequence)
    )
    assert (after["s0"] == 198).all()


def test_a_dark_is_applied_only_while_it_fits(camera_rig, tmp_path):
    pattern = np.random.default_rng(1).integers(0, 9, (32, 32)).astype(np.uint16)
    camera_rig.show(pattern)
    source = camera_rig.config(exposure_us=2000)
    record_dark(load_config(write_config(tmp_path, source=source)), tmp_path / "dark.h5", 3)
    camera_rig.show(pattern + 100)
    with pytest.raises(DeviceError, match="Cover the lens"):
        record_dark(load_config(write_config(tmp_path, source=source)), tmp_path / "lit.h5", 3)
    assert not (tmp_path / "lit.h5").exists()

    with streaming(tmp_path, source=source, processing={"dark": "dark.h5"}) as (
        pipeline,
        subscriber,
    ):
        frames = iter(subscriber)
        fitting = next(frames)
        pipeline.source.adjust(exposure_us=4000)
        other = next(frame for frame in frames if frame.exposure_us == 4000)
    assert (fitting.dark_applied, other.dark_applied) == (True, False)
    assert (fitting["s0"] == 200).all()
    assert other["s0"].mean() > 205

    config = write_config(
        tmp_path, source=source | {"exposure_us": 3000}, processing={"dark": "dark.h5"}
    )
    with (
        Pipeline(load_config(config)) as pipeline,
        pytest.raises(
            ConfigError, match=r"processing.dark: .*exposure_us was 2000.0, and is 3000.0"
        ),
    ):
        pipeline.wait(10)
    assert pipeline.statistics().published == 0


def test_a_recorded_dark_knows_the_noise(tmp_path):
    config = load_config(write_config(tmp_path, source=MUELLER | {"exposure_us": 0, "fps": 1000}))
    dark = record_dark(config, tmp_path / "dark.h5", 8)
    assert dark.mean.mean() == pytest.approx(512, abs=0.1)
    assert dark.noise == pytest.approx(2.5 * 6.5535, rel=0.03)
