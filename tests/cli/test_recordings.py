import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import h5py
import numpy as np
import pytest
import scipy.io
import tifffile

import malus
from malus.errors import FileError, InputError
from malus.pipeline.batch import process_files
from malus.pipeline.config import Config, load_config
from malus.pipeline.jobs import Plan
from malus.pipeline.live import Pipeline
from malus.storage.inputs import ReadOptions
from tests.support import oracle
from tests.support.calibrating import run
from tests.support.running import (
    ANY_PORT,
    MALUS,
    assert_refused,
    command,
    serving,
    simulated_frames,
    write_config,
)

DOFP = {"type": "simulated_dofp", "width": 128, "height": 96, "fps": 200}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A recording of 200 mosaics, and their maps."""
    folder = tmp_path_factory.mktemp("recorded")
    mosaics = np.random.default_rng(0).integers(1, 250, (200, 32, 48), np.uint8)
    np.savez(folder / "in.npz", mosaic=mosaics)
    config = write_config(folder, source={"type": "files", "path": "in.npz", "axes": "tyx"})
    with Pipeline(load_config(config), folder / "run.h5") as pipeline:
        assert pipeline.wait(30)
    each = [malus.demosaic(mosaic) for mosaic in mosaics]
    return folder / "run.h5", mosaics, {n: np.stack([maps[n] for maps in each]) for n in each[0]}


def assert_holds(path, maps):
    with np.load(path) as file:
        assert file.files == list(maps)
        for name, expected in maps.items():
            np.testing.assert_array_equal(file[name], expected, strict=True)


def test_a_raw_export_claims_no_count_of_saturated_pixels(recorded, tmp_path):
    export = partial(run, "export", recorded[0], "--frames", "0", "-o")
    assert "; 0 pixels saturated" in export(tmp_path / "maps.npz")
    assert "saturated" not in export(tmp_path / "raw.npz", "--raw")


def test_a_run_records_from_its_first_frame_and_overwrites_nothing(tmp_path):
    config = write_config(tmp_path, source=DOFP | {"fps": 5})
    arguments = ("--headless", "--seconds", 1, "--record", "a.h5")
    result = command("run", config, *arguments, "--record-maps", "aop", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    count = len(malus.open_recording(tmp_path / "a.h5"))
    assert f"{count} frames acquired" in result.stdout
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["processed/sequence"][0] == file["processed/raw_index"][0] == 0
    facts = " ".join(command("info", "a.h5", cwd=tmp_path).stdout.split())
    assert f"status: complete frames: {count} lost: 0 " in facts
    refused = command("demo", "mueller", *arguments, "--bind", ANY_PORT, cwd=tmp_path)
    assert_refused(refused, "a.h5", "--overwrite")


@posix
def test_a_full_disk_shows_at_once_in_the_status_and_in_info(tmp_path):
    import resource

    arguments = ["run", write_config(tmp_path, source=DOFP), "--record", "a.h5"]
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
    with serving(*arguments, preexec_fn=limit, cwd=tmp_path) as (run, endpoint):
        assert "what was written is kept" in next(x for x in run.stderr if "too large" in x)
        with malus.Subscriber(endpoint, timeout=10) as frames:
            assert next(iter(frames))["s0"].shape == (96, 128)
        run.terminate()
        assert "write_failed" in run.communicate()[1].splitlines()[-1]
    assert run.returncode == 1
    recording = malus.open_recording(tmp_path / "a.h5")
    assert len(recording) > 100
    assert recording[-1].raw.std() > 0
    facts = command("info", "a.h5", cwd=tmp_path).stdout
    assert "failed: can't be written: File too large" in facts
    assert f"{recording.lost['write_failed']} write_failed" in facts


@posix
@pytest.mark.parametrize(("whole_group", "after_s"), [(True, 0), (True, 1.33), (False, 0.41)])
def test_a_kill_loses_less_than_a_second(tmp_path, whole_group, after_s):
    config = write_config(tmp_path, source=DOFP)
    arguments = [*MALUS, "run", config, "--headless", "--record", tmp_path / "a.h5"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True) as run:
        run.stdout.readline()
        time.sleep(after_s)
        (os.killpg if whole_group else os.kill)(run.pid, signal.SIGKILL)
        killed_ns = time.time_ns()
    recording = malus.open_recording(tmp_path / "a.h5")
    assert "interrupted" in recording.flaws
    frames = simulated_frames(load_config(config))
    for frame in recording:
        np.testing.assert_array_equal(frame.raw, frames[frame.frame_id % len(frames)])
    assert after_s < 1 or killed_ns - recording[-1].arrival_ns < 1e9


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
@pytest.mark.parametrize(
    "words",
    [("run", "--headless", "--record", "a.h5"), ("capture", "--name", "a", "--average", "9999")],
)
def test_ctrl_c_while_the_writer_starts_is_quiet_and_leaves_no_file(tmp_path, words):
    def writer_is_importing():
        for pid in Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split():
            with suppress(OSError):
                process = Path("/proc", pid)
                if "pipeline.writer" in (process / "cmdline").read_text():
                    return "numpy" in (process / "maps").read_text()
        return False

    config = write_config(tmp_path, source=DOFP)
    options = {"stderr": subprocess.PIPE, "text": True, "cwd": tmp_path, "start_new_session": True}
    with subprocess.Popen([*MALUS, *words, config], **options) as run:
        while run.poll() is None and not writer_is_importing():
            time.sleep(0.002)
        os.killpg(run.pid, signal.SIGINT)
        assert "Traceback" not in run.stderr.read()
    assert not list(tmp_path.rglob("*.h5"))


@posix
def test_a_capture_on_a_full_disk_says_only_that_nothing_was_saved(tmp_path):
    import resource

    arguments = ["capture", write_config(tmp_path, source=DOFP), "--name", "a", "--average", "99"]
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (600_000, 600_000))
    result = subprocess.run([*MALUS, *arguments], preexec_fn=limit, capture_output=True, text=True)
    (said,) = result.stderr.splitlines()
    assert said.endswith("capture-0001.h5: can't be written: File too large. Nothing was saved.")
    assert not list(tmp_path.rglob("*.h5"))


def test_every_bar_of_a_job_fills(recorded, tmp_path):
    left = {}

    def progress(what, total):
        left[what] = total
        return nullcontext(lambda: left.update({what: left[what] - 1}))

    outs = [tmp_path / f"a.{ending}" for ending in ("npz", "mat", "ome.tif")]
    plan = Plan(Config(device="cpu"), [recorded[0]], ReadOptions())
    process_files(plan, outs, frames=":7", progress=progress)
    with progress("capturing", 3) as step:
        malus.capture(write_config(tmp_path, source=DOFP), "a", 3, step=step)
    assert left == {"processing": 0, "writing": 0, "capturing": 0}


def test_captures_are_numbered_and_processed_as_a_folder(tmp_path):
    config = write_config(tmp_path, source=DOFP, recording={"folder": "day/1"})
    result = command("capture", config, "--name", "a/1", "--average", 4, "--meta", "site=x=1")
    assert result.stdout == f"{tmp_path / 'day/1/capture-0001.h5'}: a/1, 4 frames\n"
    assert "meta site: x=1" in " ".join(
        command("info", tmp_path / "day/1/capture-0001.h5").stdout.split()
    )
    second = malus.open_recording(malus.capture(config, "b", 2).path)
    result = command("process", "day/1", "--outputs", "s1", "-o", "day/1/a.npz", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    with np.load(tmp_path / "day/1/a.npz") as file:
        assert len(file["s1"]) == 2
        expected = oracle.demosaic(np.mean([frame.raw - frame.black_level for frame in second], 0))[
            "s1"
        ]
        np.testing.assert_allclose(file["s1"][1], expected, atol=1e-3)
    assert_refused(command("capture", config, "--name", "a", "--meta", "site"), "KEY=VALUE")


def test_export_writes_every_format(recorded, tmp_path):
    path, mosaics, maps = recorded
    outs = [word for end in ("npz", "mat", "ome.tif", "mp4") for word in ("-o", f"a.{end}")]
    result = command("export", path, *outs, "--frames", "10:50:2", "--fps", 5, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    maps = {name: array[10:50:2] for name, array in maps.items()}
    assert_holds(tmp_path / "a.npz", maps)
    np.testing.assert_array_equal(scipy.io.loadmat(tmp_path / "a.mat")["aop"], maps["aop"])
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.ome.tif")[:, 1], maps["dolp"])
    film = cv2.VideoCapture(str(tmp_path / "a.mp4"))
    assert (film.get(cv2.CAP_PROP_FRAME_COUNT), film.get(cv2.CAP_PROP_FPS)) == (20, 5)
    film.release()
    assert command("export", path, "--raw", "-o", "raw.npz", cwd=tmp_path).returncode == 0
    assert_holds(tmp_path / "raw.npz", {"raw": mosaics})
    assert len(list(tmp_path.iterdir())) == 5


def test_raw_frames_in_a_tiff_keep_their_type_and_so_their_clipping(tmp_path):
    mosaic = np.full((32, 48), 1000, np.uint16)
    mosaic[10, 20] = 4095
    np.save(tmp_path / "frame.npy", mosaic)
    config = write_config(tmp_path, source={"type": "files", "path": "frame.npy"})
    run("run", config, "--headless", "--record", tmp_path / "run.h5")
    run("export", tmp_path / "run.h5", "--raw", "-o", tmp_path / "raw.tif")
    run("process", tmp_path / "raw.tif", "--kind", "mosaic", "-o", tmp_path / "maps.npz")
    with np.load(tmp_path / "maps.npz") as maps:
        assert np.isnan(maps["dolp"][10, 20]) and maps["dolp"][0, 0] == 0


@pytest.mark.parametrize("name", ["raw.npz", "raw.mat", "raw.tif"])
def test_raw_frames_are_not_processed_without_their_black_level(tmp_path, name):
    run("run", write_config(tmp_path, source=DOFP), "--headless", "--seconds", 0.3,
        "--record", tmp_path / "run.h5")  # fmt: skip
    frame = malus.open_recording(tmp_path / "run.h5")[0]
    run("export", tmp_path / "run.h5", "--raw", "--frames", "0", "-o", tmp_path / name)
    refused = command("process", name, "-o", "maps.npz", cwd=tmp_path)
    assert refused.returncode and f"{name} (raw): raw frames lack the dark" in refused.stderr
    assert frame.black_level > 0
    settings = ("--kind", "mosaic", "--dark", frame.black_level, "--saturation", frame.saturation)
    run("process", tmp_path / name, *settings, "-o", tmp_path / "maps.npz")
    with np.load(tmp_path / "maps.npz") as maps:
        np.testing.assert_array_equal(maps["s0"].squeeze(), frame["s0"])


@pytest.mark.parametrize("frames", ["200", "5:5", "::0", "::-1", "a", ""])
def test_frames_that_are_not_there_are_refused(recorded, tmp_path, frames):
    with pytest.raises(InputError, match="--frames"):
        process_files(
            Plan(Config(), [recorded[0]], ReadOptions()), [tmp_path / "a.npz"], frames=frames
        )


def test_a_film_alone_takes_no_room_for_its_maps(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    plan = Plan(Config(device="cpu"), [recorded[0]], ReadOptions())
    with pytest.raises(FileError, match="Make room"):
        process_files(plan, [tmp_path / "a.npz"])
    assert process_files(plan, [tmp_path / "a.mp4"], frames="-6:").frames == 6
    assert list(tmp_path.iterdir()) == [tmp_path / "a.mp4"]


def counting(steps, at=None, then=None):
    """A progress bar that counts, and does something at one of its steps."""

    def step():
        steps.append(None)
        if len(steps) == at:
            then()

    return lambda what, _: nullcontext(step if what == "processing" else lambda: None)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("meanwhile", "left"), [("nothing", 130), ("power cut", 150), ("edit", 200)]
)
def test_an_interrupted_job_goes_on_if_it_is_still_the_same(recorded, tmp_path, meanwhile, left):
    _, mosaics, maps = recorded
    source, out = tmp_path / "in.npz", tmp_path / "out.npz"
    np.savez(source, mosaic=mosaics[:: -1 if meanwhile == "edit" else 1])
    plan = Plan(Config(device="cpu"), [source], ReadOptions(axes="tyx"))
    with pytest.raises(KeyboardInterrupt):
        process_files(plan, [out], progress=counting([], 70, interrupt))
    assert not out.exists()
    if meanwhile == "edit":
        np.savez(source, mosaic=mosaics)
    if meanwhile == "power cut":
        with next(tmp_path.glob(".*/dolp")).open("r+b") as file:
            file.seek(50 * 32 * 48 * 4 + 512)
            file.write(bytes(512))
    process_files(plan, [out], progress=counting(steps := []))
    assert len(steps) == left
    assert_holds(out, maps)
    assert sorted(tmp_path.iterdir()) == [source, out]


def test_a_cluster_gives_the_same_maps_though_a_worker_is_killed(recorded, tmp_path):
    path, _, maps = recorded
    dask = [MALUS[0], "-m", "distributed.cli.dask_scheduler"]
    quiet = {"stderr": subprocess.DEVNULL, "cwd": tmp_path}
    found = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
    found += ["--dashboard-address", "127.0.0.1:0"]
    worker = [MALUS[0], "-m", "distributed.cli.dask_worker", *found, "--no-nanny", "--nthreads=1"]
    cluster = [subprocess.Popen([*dask, *found, "--port", "0"], **quiet)]
    cluster += [subprocess.Popen([*worker, "--local-directory", "."], **quiet) for _ in range(2)]
    (tmp_path / "job.py").write_text(CLUSTER_JOB)
    try:
        run = subprocess.run(
            [MALUS[0], "job.py", path, str(cluster[1].pid)], cwd=tmp_path, capture_output=True
        )
        assert run.returncode == 0, run.stderr.decode()
        assert cluster[1].wait(5) != 0
        address = run.stdout.decode().strip()
        folder = ("in.npz", "--axes", "tyx", "-o", tmp_path / "files.npz", "--device", "cpu")
        result = command("process", *folder, "--scheduler", address, cwd=path.parent)
        assert result.returncode == 0, result.stderr
    finally:
        for process in cluster:
            process.kill()
            process.wait()
    assert_holds(tmp_path / "out.npz", maps)
    assert_holds(tmp_path / "files.npz", maps)


# In a process of its own, since Dask's client leaves threads behind.
CLUSTER_JOB = """
import contextlib, itertools, os, pathlib, signal, sys
from distributed import Client
from malus.pipeline.batch import process_files
from malus.pipeline.config import Config
from malus.pipeline.jobs import Plan

with Client(scheduler_file="scheduler.json") as client:
    client.wait_for_workers(2)
    print(address := client.scheduler.address)
count = itertools.count()
kill = lambda: next(count) == 20 and os.kill(int(sys.argv[2]), getattr(signal, "SIGKILL", 9))
config = Config(device="cpu")
plan = Plan(config, [pathlib.Path(sys.argv[1])], config.read_options())
progress = lambda *_: contextlib.nullcontext(kill)
process_files(plan, [pathlib.Path("out.npz")], scheduler=address, progress=progress)
"""
