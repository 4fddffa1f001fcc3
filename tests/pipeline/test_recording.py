import dataclasses
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import h5py
import numpy as np
import pytest
import xarray

import malus
from malus.acquisition.source import Capture
from malus.errors import ConfigError, DeviceError, FileError, InputError
from malus.pipeline import recorder
from malus.pipeline.batch import process_files
from malus.pipeline.config import Config, load_config
from malus.pipeline.darks import record_dark
from malus.pipeline.jobs import Plan
from malus.pipeline.live import Pipeline
from malus.pipeline.setup import Snapshot
from malus.pipeline.sources import open_source
from malus.pipeline.specimen import Request
from malus.storage.inputs import ReadOptions
from malus.storage.recording import FRAME_COLUMNS
from tests.support import oracle
from tests.support.calibrating import calibrate
from tests.support.controllers import ElliptecBus, connect  # noqa: F401
from tests.support.polarimeters import shipped
from tests.support.running import (
    no_overruns,  # noqa: F401
    read_past_change,
    simulated_frames,
    streaming,
    write_config,
)

DOFP = {"type": "simulated_dofp", "width": 64, "height": 48, "fps": 100, "bits": 12}
MUELLER = {"type": "simulated_mueller", "width": 24, "height": 20, "fps": 100, "bits": 16}
pytestmark = pytest.mark.usefixtures("no_overruns")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def same(a, b):
    assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def record_changes(folder, changes, **sections):
    """The frames that were live while each change was made, and their recording, moved away."""
    (folder / "elsewhere").mkdir()
    with streaming(folder, **sections) as (pipeline, subscriber):
        frames = iter(subscriber)
        path = pipeline.start_recording()
        seen = []
        for change in (lambda _: None, *changes):
            change(pipeline)
            seen += read_past_change(frames)
        assert pipeline.stop_recording().error is None
    moved = shutil.move(path, folder / "elsewhere" / "run.h5")
    for file in folder.glob("*.*"):
        file.unlink()
    return {frame.frame_id: frame for frame in seen}, moved


def assert_replays(live, path, average=1):
    """By all three ways of reading a recording."""
    recording = malus.open_recording(path)
    ends = [f for f in recording if len(f.averaged) == average and f.index == f.averaged[-1]]
    process_files(Plan(Config(device="cpu"), [path], ReadOptions()), [path.with_suffix(".npz")])
    with np.load(path.with_suffix(".npz")) as file:
        batch = dict(file)
    with streaming(path.parent, source={"type": "files", "path": path.name}) as (_, subscriber):
        replayed = list(subscriber)
    assert [frame.frame_id for frame in replayed] == [frame.frame_id for frame in ends]
    compared = [(n, live[f.frame_id]) for n, f in enumerate(ends) if f.frame_id in live]
    assert len(compared) >= 3
    assert compared[-1][1].frame_id == max(live)
    for number, frame in compared:
        assert (ends[number].exposure_us, ends[number].rotate) == (
            frame.exposure_us,
            frame.settings["rotate"],
        )
        assert replayed[number].dark_applied == frame.dark_applied
        for name in frame.settings["outputs"].split(","):
            for again in (ends[number][name], batch[name][number], replayed[number][name]):
                same(again, frame[name])
    return [frame for _, frame in compared]


def set_outputs(*names):
    return lambda p: malus.Control(p.publisher.endpoint).set_outputs(list(names))


def test_a_camera_replays_bit_for_bit_through_every_change(camera_rig, tmp_path):
    random = np.random.default_rng(0)
    camera_rig.show(random.integers(0, 9, (32, 32), np.uint16), "PolarizeMono12p")
    source = camera_rig.config(exposure_us=2000, region={"x": 1, "y": 3})
    record_dark(load_config(write_config(tmp_path, source=source)), tmp_path / "dark.h5", 3)
    scene = random.integers(0, 4096, (32, 32), np.uint16)
    camera_rig.show(scene, "PolarizeMono12p")
    changes = [
        lambda p: p.source.adjust(exposure_us=4000),
        lambda p: p.processor.set_transform(rotate=17.3, flip=12.5),
        lambda p: p.source.adjust(exposure_us=2000),
        set_outputs("s1", "aop"),
        lambda p: p.source.adjust(gain_db=3),
    ]
    live, path = record_changes(tmp_path, changes, source=source, processing={"dark": "dark.h5"})
    frames = assert_replays(live, path)
    assert {(f.dark_applied, f.exposure_us) for f in frames} == {
        (True, 2000),
        (False, 4000),
        (False, 2000),
    }
    same(malus.open_recording(path)[0].raw, scene)


def test_averages_replay_without_the_frames_that_were_dropped(tmp_path):
    def slow_down(pipeline):
        process = pipeline.processor.process
        pipeline.processor.process = lambda *given: (time.sleep(0.02), process(*given))[1]

    A, W = oracle.polarimeter(np.random.default_rng(2), size=(20, 24))
    malus.Calibration(A, W, noise=0.01).save(tmp_path / "cal.h5")
    changes = [
        slow_down,
        lambda p: p.source.adjust(exposure_us=3000),
        lambda p: p.processor.set_transform(rotate=90),
    ]
    processing = {"calibration": "cal.h5", "average": 3, "binning": 2}
    outputs = ["mueller", "fast_axis", "admissible"]
    live, path = record_changes(
        tmp_path, changes, source=MUELLER, processing=processing, outputs=outputs
    )
    assert assert_replays(live, path, 3)[-1].dropped["busy"] > 5
    recording = malus.open_recording(path)
    assert set(np.diff([frame.frame_id for frame in recording])) == {1}
    assert any(np.ptp(frame.averaged) > 2 for frame in recording)
    same(malus.Calibration.load(path / "files" / "calibration.h5").A, malus.Calibration(A, W).A)


@pytest.mark.parametrize("design", ["polarizer", "rotating_pairs"])
def test_a_polarimeter_replays_with_its_nominal_optics(camera_rig, connect, tmp_path, design):  # noqa: F811
    random, source = np.random.default_rng(4), shipped(design)["source"]
    camera_rig.show(lambda _: random.integers(100, 4000, (8, 12), np.uint16), "Mono16")
    source["camera"] = camera_rig.config(**source["camera"])
    mounts = shipped("rotating_pairs")["source"]["devices"]["mounts"]
    mounts |= {"port": connect(ElliptecBus).port, "settle_ms": 1}
    if design == "polarizer":  # A motor in place of the hand.
        mounts["channels"] = {"axis": mounts["channels"]["first"]}
    source["devices"] = {"mounts": mounts}
    with streaming(tmp_path, source=source) as (pipeline, subscriber):
        (frame,) = malus.open_recording(pipeline.capture("a").path)
        live = next(live for live in subscriber if live.frame_id == frame.frame_id)
    for name, again in frame.maps().items():
        same(again, live[name])


def test_files_are_recorded_whole_with_a_foreign_calibration_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_WAITING_BYTES", 0)
    random = np.random.default_rng(3)
    A, W = oracle.polarimeter(random)
    B = random.uniform(50, 99, (60, 4, 4, 18, 20)).astype(np.float32)
    np.savez(tmp_path / "in.npz", B=B)
    np.savez(tmp_path / "cal.npz", A=A, W=W)
    np.save(tmp_path / "dark.npy", B[0, 0, 0] / 10)
    source = {"type": "files", "path": "in.npz", "axes": "tagyx"}
    processing = {"calibration": "cal.npz", "dark": "dark.npy"}
    sections = {"outputs": "mueller,entropy", "recording": {"maps": "mueller"}}
    config = load_config(write_config(tmp_path, source=source, processing=processing, **sections))
    with Pipeline(config, tmp_path / "run.h5") as pipeline:
        (tmp_path / "cal.npz").unlink()
        assert pipeline.wait(20)
    assert pipeline.statistics().recording.frames == 60
    with xarray.open_dataset(tmp_path / "run.h5") as data:
        assert data["raw"].dims == ("frame", "analyser", "generator", "y", "x")
        same(data["raw"].values, B)
    with xarray.open_dataset(tmp_path / "run.h5", group="maps") as data:
        stored = data["mueller"].values
    recording = malus.open_recording(tmp_path / "run.h5")
    same(stored[-1], recording[-1]["mueller"])
    same(stored[-1], recording[-1].maps(["mueller", "entropy"])["mueller"])
    inverses = np.linalg.pinv(A), np.linalg.pinv(W)
    expected = np.einsum("ia,tagyx,gj->tijyx", inverses[0], B - B[0, 0, 0] / 10, inverses[1])
    np.testing.assert_allclose(stored, expected, atol=1e-4 * np.abs(expected).max())

    malus.Calibration(2 * A, W).save(tmp_path / "other.h5")
    other = malus.open_recording(tmp_path / "run.h5", calibration=tmp_path / "other.h5", average=2)
    np.testing.assert_allclose(
        other[3]["mueller"], expected[2:4].mean(0) / 2, atol=1e-4 * np.abs(expected).max()
    )


@pytest.mark.parametrize("average", [1, 2])
def test_a_sensor_calibration_replays_bit_for_bit_and_can_be_left_out(tmp_path, average):
    calibrate("sensor", tmp_path, source := DOFP | {"imperfect": True}, "--frames", 8)
    shutil.rmtree(tmp_path / "cal.steps")
    changes = [
        lambda p: p.source.adjust(exposure_us=3000),
        lambda p: p.processor.set_transform(rotate=20),
    ]
    processing = {"sensor": "cal.h5", "average": average}
    live, path = record_changes(tmp_path, changes, source=source, processing=processing)
    frames = assert_replays(live, path, average)
    assert {frame.dark_applied for frame in frames} == {True, False}
    plain = malus.open_recording(path, sensor=None, transform=None, average=1)[-1]
    expected = oracle.demosaic(plain.raw - plain.black_level)["s0"]
    np.testing.assert_allclose(plain["s0"], expected, atol=0.01)


def test_none_takes_a_recorded_setting_away(tmp_path):
    processing = {"dark": 100, "transform": {"flip": "up-down", "rotate": 180}}
    path = malus.capture(write_config(tmp_path, source=DOFP, processing=processing), "a").path
    frame = malus.open_recording(path)[0]
    s0 = oracle.demosaic(frame.raw - 100.0)["s0"]
    s0_without_dark = oracle.demosaic(frame.raw - float(frame.black_level))["s0"]
    for keywords, expected in [
        ({}, s0[:, ::-1]),
        ({"transform": {"flip": None}}, s0[::-1, ::-1]),
        ({"transform": {"rotate": 0}}, s0[::-1]),
        ({"transform": None, "dark": None}, s0_without_dark),
    ]:
        again = malus.open_recording(path, **keywords)[0]
        np.testing.assert_allclose(again["s0"], expected, atol=0.01)


def test_an_output_is_kept_from_the_moment_that_its_recording_begins_to_start(
    tmp_path, monkeypatch
):
    def start_writer(start=recorder.start_writer):
        with pytest.raises(InputError, match="recording stores dolp"):
            set_outputs("s0")(pipeline)
        return start()

    monkeypatch.setattr(recorder, "start_writer", start_writer)
    with Pipeline(load_config(write_config(tmp_path, source=DOFP))) as pipeline:
        with pytest.raises(FileError):
            pipeline.start_recording(tmp_path / "a.npz", ["dolp", "aop"])
        set_outputs("dolp")(pipeline)
        pipeline.start_recording(maps="dolp")
        assert pipeline.storing == ["dolp"]
    assert pipeline.storing is None


@posix
def test_a_stop_says_when_it_waits_for_the_disk(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "_PATIENCE_S", 0.1)
    with Pipeline(load_config(write_config(tmp_path, source=DOFP)), tmp_path / "a.h5") as pipeline:
        (writer := pipeline._taps._recorder._process).send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            stopped = pool.submit(pipeline.stop_recording)
            try:
                until(lambda: "Waiting for the disk" in caplog.text)
            finally:
                writer.send_signal(signal.SIGCONT)
    assert stopped.result().error is None


def test_every_field_of_a_capture_is_recorded():
    assert {field.name for field in dataclasses.fields(Capture)} == set(FRAME_COLUMNS)


def test_recording_refuses_what_it_cannot_do(tmp_path):
    (tmp_path / "old.h5").write_bytes(b"precious")
    with Pipeline(load_config(write_config(tmp_path, source=DOFP))) as pipeline:
        with pytest.raises(FileError, match="exists already"):
            pipeline.start_recording(tmp_path / "old.h5")
        with pytest.raises(InputError, match="s1 can't be stored"):
            pipeline.start_recording(maps=["s1"])
        with pytest.raises(InputError, match="nothing is being recorded"):
            pipeline.stop_recording()
        assert pipeline.start_recording() == tmp_path / "recordings" / "recording-0001.h5"
        with pytest.raises(InputError, match="Stop that first"):
            pipeline.start_recording()
    assert (tmp_path / "old.h5").read_bytes() == b"precious"
    assert not malus.open_recording(pipeline.statistics().recording.path).flaws


@posix
@pytest.mark.parametrize("fault", ["slow_disk", "write_failed"])
def test_a_stalled_or_dead_writer_is_counted_and_spares_the_stream(
    tmp_path, monkeypatch, caplog, fault
):
    monkeypatch.setattr(recorder, "_WAITING_BYTES", 20 * 64 * 48 * 2)
    config = load_config(write_config(tmp_path, source=DOFP))
    with Pipeline(config, tmp_path / "run.h5") as pipeline:
        until(lambda: pipeline.statistics().recording.frames > 10)
        writer, before = pipeline._taps._recorder._process, pipeline.statistics().published
        writer.send_signal(signal.SIGSTOP if fault == "slow_disk" else signal.SIGKILL)
        until(lambda: pipeline.statistics().recording.lost.get(fault, 0) > 30)
        assert "run.h5" in caplog.text
        assert pipeline.statistics().published > before + 20
        writer.send_signal(signal.SIGCONT)
        time.sleep(0.2)
    final, recording = pipeline.statistics(), malus.open_recording(tmp_path / "run.h5")
    assert (len(recording), recording.lost) == (final.recording.frames, final.recording.lost)
    assert len(recording) + recording.lost[fault] == final.acquired
    with pytest.raises(FileError, match=fault):
        final.recording.check()


def test_frames_go_through_the_pipe_where_memory_cannot_be_shared(tmp_path, monkeypatch):
    def private(nbytes, make=recorder.memory.Segment):
        (segment := make(nbytes)).address["token"] = "0" * 32
        return segment

    with Pipeline(load_config(write_config(tmp_path, source=DOFP))) as pipeline:
        monkeypatch.setattr(recorder.memory, "Segment", private)
        path = pipeline.start_recording(maps=["s0"])
        until(lambda: pipeline.statistics().recording.frames > 3)
    frames = simulated_frames(pipeline.config)
    for frame in malus.open_recording(path):
        same(frame.raw, frames[frame.frame_id % len(frames)])
        same(frame["s0"], frame.maps()["s0"])


def test_a_script_with_no_main_guard_runs_once_and_loaders_spawn(tmp_path):
    write_config(tmp_path, source=DOFP)
    (tmp_path / "once.py").write_text(
        "import malus\nprint('ran')\nmalus.capture('config.yaml', 'a', average=4)\n"
    )
    (tmp_path / "load.py").write_text(
        "import multiprocessing, operator, malus\n"
        "if __name__ == '__main__':\n"
        "    frames = malus.open_recording('recordings/capture-0001.h5', average=1)\n"
        "    here = [frame['s2'].tobytes() for frame in frames]\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        there = pool.map(operator.itemgetter('s2'), frames)\n"
        "    print(len(set(here)), here == [array.tobytes() for array in there])\n"
    )
    for script, said in (("once.py", "ran\n"), ("load.py", "4 True\n")):
        run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
        assert (run.stdout, run.stderr) == (said, "")


def test_a_capture_holds_fresh_frames_and_their_average(tmp_path):
    with Pipeline(load_config(write_config(tmp_path, source=DOFP, outputs="i0,s0"))) as pipeline:
        pipeline.processor.set_transform(rotate=180)
        asked_ns = time.time_ns()
        first = pipeline.capture("../a/é {0}", 5, {"depth": 2.5, "note": "x\0y"})
        second = pipeline.capture("b")
    folder = tmp_path / "recordings"
    assert [first.path, second.path] == sorted(map(str, folder.iterdir()))
    recording = pickle.loads(pickle.dumps(malus.open_recording(first.path)))
    assert (recording.name, recording.meta) == ("../a/é {0}", {"depth": 2.5, "note": "x\0y"})
    assert (len(recording), recording.flaws) == (5, "")
    assert recording[0].arrival_ns - 5e6 > asked_ns
    mean = np.mean([frame.raw for frame in recording], 0) - recording[0].black_level
    with h5py.File(first.path) as file:
        stored = file["maps/s0"][()]
    np.testing.assert_allclose(stored, [oracle.demosaic(mean)["s0"][::-1, ::-1]], atol=0.01)
    same(recording[2].maps(["s0", "s1"])["s0"], stored[0])


@pytest.mark.parametrize(
    ("details", "changes_at", "expected"),
    [
        ({}, None, [2, 3]),
        ({}, 3, [4, 5]),
        ({"sliding": True, "order": "[0, 1, 2]"}, None, [4, 7]),
    ],
)
def test_a_capture_takes_whole_new_cycles_of_one_exposure(tmp_path, details, changes_at, expected):
    """B number 0 came before the request, so number 1 was under way."""
    config = load_config(write_config(tmp_path, source=MUELLER))
    source, setup = open_source(config)
    request, now = Request(config, "a", 2, {}, None), time.time_ns()
    request.aim(dataclasses.replace(source.info, details=details), running=True)
    cycles = (
        Capture(n, now + (2 * n - 1) * 10**10, exposure_us=1.0 + (n >= (changes_at or 0)))
        for n in range(20)
    )

    def offer():
        request.offer(np.ones(source.info.shape, source.info.dtype), next(cycles))
        return True

    saved = request.fulfil(Snapshot(setup, config), setup.processor(np.asarray), offer)
    assert [frame.frame_id for frame in malus.open_recording(saved.path)] == expected


def test_a_capture_that_cannot_get_its_frames_leaves_nothing(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((8, 8), np.uint8))
    with pytest.raises(DeviceError, match="1 of 2 frames before it ended"):
        malus.capture(write_config(tmp_path, source={"type": "files", "path": "a.npy"}), "a", 2)
    with pytest.raises(DeviceError, match="in the time allowed"):
        malus.capture(write_config(tmp_path, source=DOFP | {"fps": 0.1}), "a", 2, timeout_s=0.5)
    dark = load_config(write_config(tmp_path, source=DOFP | {"exposure_us": 0}))
    record_dark(dark, tmp_path / "dark.h5", 2)
    with pytest.raises(ConfigError, match="exposure_us was 0"):
        malus.capture(write_config(tmp_path, source=DOFP, processing={"dark": "dark.h5"}), "a")
    assert not list((tmp_path / "recordings").iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ("",),
        ("a\nb",),
        ("a" * 257,),
        ("a", 0),
        ("a", 1.5),
        ("a", 1, {"k": [1]}),
        ("a", 1, {"k": float("nan")}),
        ("a", 1, {"k": "\ud800"}),
        ("a", 1, {"k": "v" * 20_000}),
        ("a", 1, {}, -1),
    ],
)
def test_a_capture_checks_its_arguments_before_the_instrument(arguments):
    with pytest.raises(InputError):
        malus.capture(Config(source={"type": "camera", "producer": "absent.cti"}), *arguments)


def test_a_recording_loops_and_reads_no_file_outside_itself(tmp_path):
    path = malus.capture(write_config(tmp_path, source=DOFP), "a", 3).path
    source = {"type": "files", "path": "recordings", "loop": True}
    with streaming(tmp_path, source=source, processing={"average": 1}) as (_, subscriber):
        frames = list(islice(subscriber, 7))
    assert np.diff([frame.frame_id for frame in frames]).min() > 0
    same(frames[6]["s0"], frames[0]["s0"])
    with pytest.raises(FileError, match="is an input"):
        Pipeline(load_config(tmp_path / "config.yaml"), path, overwrite=True)
    with h5py.File(path, "r+") as file:
        file.attrs["processing"] = '{"dark": "../../dark.h5"}'
    with pytest.raises(FileError, match="outside itself"):
        malus.open_recording(path)
